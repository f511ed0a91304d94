// SPDX-License-Identifier: MIT
// The price model, on machines that are made up.
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>

#include <cfenv>
#include <fstream>

#include "../../base/batch_prices.hpp"

namespace privbox::base {
namespace {

constexpr Host kRecent{.null_call_ns = 215, .mhz = 2600};
constexpr Host kWithPti{.null_call_ns = 1000, .mhz = 2600};
constexpr Host kWithSafeRet{.null_call_ns = 680, .mhz = 2600, .safe_ret = true};

TEST(Prices, TheGateDoesNotPayForACrossing) {
  EXPECT_EQ(Prices::on(kRecent).gate_ns, 122);
  EXPECT_EQ(Prices::on(kWithPti).gate_ns, 122);
  EXPECT_EQ(Prices::on(kWithPti).saving_ns(), 878);
}

TEST(Prices, TheGateStillPaysTheReturnThunks) {
  EXPECT_EQ(Prices::on(kWithSafeRet).gate_ns, 122 + 170);
}

TEST(Prices, AFastCpuSavesAPartOfItsNullCall) {
  for (const bool safe_ret : {false, true}) {
    const Prices prices = Prices::on({.null_call_ns = 60, .mhz = 2600, .safe_ret = safe_ret});
    EXPECT_GT(prices.saving_ns(), 0);
    EXPECT_LT(prices.saving_ns(), 30);
  }
}

TEST(Prices, RunEntersTheBoxWhereTheProjectionGains) {
  for (const Host& host : {kRecent, kWithPti, kWithSafeRet}) {
    const Prices prices = Prices::on(host);
    const auto speedup = [&](double gap_ns) {
      const Work work{gap_ns + 2000, 1};
      return Projection{prices}.speedup(work, work.boxed(gap_ns));
    };
    EXPECT_GT(speedup(0.99 * prices.break_even_gap_ns()), 1);
    EXPECT_LT(speedup(1.01 * prices.break_even_gap_ns()), 1);
  }
}

TEST(Prices, TheTypicalServerGainsWhatTheManualSays) {
  const LoopWork request = LoopWork::typical_request(kRecent);
  const Work boxed = request.work.boxed(request.user_ns);
  const Projection slow{Prices::on(kRecent), kSlowNullCallNs};
  EXPECT_NEAR(Projection{Prices::on(kRecent)}.speedup(request.work, boxed), 1.02, 0.005);
  EXPECT_NEAR(slow.speedup(request.work, boxed), 1.25, 0.01);
}

TEST(Host, ReadsEachOfLinuxsWordsForSafeRet) {
  for (const char* state : {"Mitigation: Safe RET\n", "Mitigation: safe RET, no microcode",
                            "Vulnerable: Safe RET, no microcode"}) {
    EXPECT_TRUE(names_safe_ret(state)) << state;
  }
  for (const char* state :
       {"Vulnerable: Microcode, no safe RET", "Mitigation: IBPB", "Not affected", ""}) {
    EXPECT_FALSE(names_safe_ret(state)) << state;
  }
}

TEST(Host, ReadsEachOfLinuxsWordsForThunks) {
  for (const char* state :
       {"Mitigation: Retpolines; IBPB: conditional",
        "Mitigation: Enhanced / Automatic IBRS + LFENCE",
        "Mitigation: untrained return thunk; SMT disabled", "Mitigation: Stuffing",
        "Mitigation: Aligned branch/return thunks", "Mitigation: Safe RET"}) {
    EXPECT_TRUE(names_thunks(state)) << state;
  }
  for (const char* state : {"Mitigation: Enhanced / Automatic IBRS; IBPB: conditional",
                            "Mitigation: IBRS", "Vulnerable; IBPB: disabled", "Not affected"}) {
    EXPECT_FALSE(names_thunks(state)) << state;
  }
}

TEST(Prices, TheGatePaysForPredictorsThatAreKeptApart) {
  Host host = kRecent;
  host.thunks = true;
  EXPECT_EQ(Prices::on(host).gate_ns, Prices::on(kRecent).gate_ns + 37);
}

TEST(Prices, AQuickCallPaysLittleForAFilterAndMoreForAudit) {
  Host host = kWithPti;
  host.filtered = true;
  EXPECT_EQ(Prices::on(host).gate_ns, 136);
  host.audited = true;
  EXPECT_EQ(Prices::on(host).gate_ns, 183);
  EXPECT_GT(Prices::on({.null_call_ns = 100, .mhz = 2600, .filtered = true}).saving_ns(), 0);
}

TEST(Prices, WithFullCallsOnlyADearCrossingIsWorthSaving) {
  const auto saving_ns = [](Host host) {
    host.filtered = host.full_calls = true;
    return Prices::on(host).saving_ns();
  };
  EXPECT_EQ(saving_ns(kRecent), 0);
  EXPECT_EQ(saving_ns(kWithPti), 745);
}

TEST(Prices, LegacyIbrsCostsABoxItsPredictions) {
  Host host = kRecent;
  host.legacy_ibrs = names_legacy_ibrs("Mitigation: IBRS; IBPB: conditional");
  EXPECT_EQ(Prices::on(host).saving_ns(), 0);
  EXPECT_FALSE(names_legacy_ibrs("Mitigation: Enhanced / Automatic IBRS; IBPB: conditional"));
  EXPECT_FALSE(names_legacy_ibrs("Mitigation: Retpolines; IBPB: conditional; IBRS_FW"));
}

TEST(Host, SeesASeccompFilter) {
  EXPECT_EQ(HostProbe().measure().filtered, prctl(PR_GET_SECCOMP) != 0);
  const auto measure_under_filter = [] {
    sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    const sock_fprog program{1, &allow};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
    _exit(HostProbe().measure().filtered ? 0 : 1);
  };
  EXPECT_EXIT(measure_under_filter(), testing::ExitedWithCode(0), "");
}

TEST(Host, IsMeasuredWithoutTouchingTheProgramsState) {
  std::string state;
  std::getline(std::ifstream("/sys/devices/system/cpu/vulnerabilities/spec_rstack_overflow"),
               state);
  std::feclearexcept(FE_ALL_EXCEPT);
  errno = EDOM;
  const Host host = HostProbe().measure();
  const i64 gap_ns = Prices::on(host).break_even_gap_ns();
  EXPECT_EQ(std::fetestexcept(FE_ALL_EXCEPT), 0);
  EXPECT_EQ(errno, EDOM);
  EXPECT_TRUE(gap_ns > 0 || host.full_calls || host.legacy_ibrs);
  EXPECT_EQ(host.safe_ret, names_safe_ret(state));
}

TEST(Host, AClockThatStandsStillDividesNothingByZero) {
  const Host host = HostProbe{.clock_ns = [](clockid_t) { return i64{1}; }}.measure();
  EXPECT_GE(Prices::on(host).saving_ns(), 0);
}

BatchSpeedups batched(const Host& host, const LoopWork& loop) {
  return project_batching(host, loop, host.null_call_ns);
}

TEST(Batching, CallsGiveTheRegroupingAndTheOthersMore) {
  for (const Host& host : {kRecent, kWithPti, kWithSafeRet}) {
    const BatchSpeedups speedups = batched(host, LoopWork::typical_request(host));
    EXPECT_NEAR(speedups.calls, kRegroupingSpeedup, 1e-9);
    EXPECT_GT(speedups.uring, speedups.calls);
    EXPECT_GT(speedups.boxed_calls, speedups.calls);
  }
}

TEST(Batching, GrowsWithTheGroupFromNothing) {
  LoopWork loop = LoopWork::typical_request(kRecent);
  const double typical = batched(kRecent, loop).uring;
  loop.ready_per_wait = 2;
  EXPECT_GT(batched(kRecent, loop).uring, 1);
  EXPECT_LT(batched(kRecent, loop).uring, typical);
  loop.ready_per_wait = 1;
  EXPECT_EQ(batched(kRecent, loop).uring, 1);
  EXPECT_EQ(batched(kRecent, loop).calls, 1);
}

TEST(Batching, SavesNothingOfComputing) {
  LoopWork loop = LoopWork::typical_request(kRecent);
  loop.user_ns += 1e6;
  loop.work.cpu_ns += 1e6;
  EXPECT_NEAR(batched(kRecent, loop).uring, 1, 0.002);
  EXPECT_LT(batched(kRecent, loop).boxed_calls, 1);
}

TEST(Batching, RegroupingSavesNoMoreThanTheKernelsWork) {
  const LoopWork loop{{.cpu_ns = 530, .calls = 2}, 100, 2, 50};
  EXPECT_EQ(batched(kRecent, loop).calls, 1);
}

TEST(Batching, ADearCrossingFavoursWhatAvoidsIt) {
  const LoopWork loop = LoopWork::typical_request(kRecent);
  const BatchSpeedups here = batched(kRecent, loop);
  const BatchSpeedups slow = project_batching(kRecent, loop, kSlowNullCallNs);
  EXPECT_GT(slow.uring, here.uring);
  EXPECT_GT(slow.boxed_calls, here.boxed_calls);
  EXPECT_LT(slow.calls, here.calls);
}

}  // namespace
}  // namespace privbox::base
