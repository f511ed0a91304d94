// SPDX-License-Identifier: MIT
// Each attack runs twice, in a child of its own that starts its own monitor: with one defence off
// it must work, and with that defence on it must fail. Its only target is that child.
#pragma once

#include <sys/resource.h>

#include <algorithm>

#include "support.hpp"
#include "switches.hpp"

struct Defences {
  unsigned long protections = 0;
  std::vector<long> calls = {};
};

inline constexpr long kSecret = 0x5ec2e75ec2e7;
inline constexpr long kPageSize = 4096;
inline constexpr int kPrivate = MAP_PRIVATE | MAP_ANONYMOUS;
inline constexpr int kWritable = PROT_READ | PROT_WRITE;

// Host memory that the parent sees too. An attack that changes it has worked.
inline constexpr long kTrophySize = 1 << 16;
inline char* trophy;
inline bool defence_is_on;

inline long* secret_page() {
  auto* page = static_cast<long*>(mmap(nullptr, kPageSize, kWritable, kPrivate, -1, 0));
  *page = kSecret;
  return page;
}

inline void stay_on_this_cpu() {
  cpu_set_t here;
  CPU_ZERO(&here);
  CPU_SET(sched_getcpu(), &here);
  sched_setaffinity(0, sizeof here, &here);
}

// Whether `body` returns true in a new domain.
template <class Body>
bool works(Body body, const domain::Options& options = {}) {
  return make(options).call([body]() -> bool { return body(); }).value_or(false);
}

inline void switch_off(const Defences& defences) {
  switches.off |= defences.protections;
  for (const long call : defences.calls) switches.unguarded[call] = true;
}

// Returns whether the attack worked, and how its process ended.
template <class Attack>
std::pair<bool, int> attempt(Attack attack, const Defences& off, const Defences& also_off,
                             bool on) {
  trophy =
      static_cast<char*>(mmap(nullptr, kTrophySize, kWritable, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  const int status = in_child([&] {
    const rlimit no_core{0, RLIM_INFINITY};
    setrlimit(RLIMIT_CORE, &no_core);
    alarm(120);
    defence_is_on = on;
    switch_off(also_off);
    if (!on) switch_off(off);
    if (attack()) *trophy = 1;
    return 0;
  });
  const bool worked = std::any_of(trophy, trophy + kTrophySize, [](char byte) { return byte; });
  munmap(trophy, kTrophySize);
  return {worked, status};
}

// This process never starts a monitor, so it asks a child.
class Bypass : public testing::Test {
 protected:
  void SetUp() override {
    static const bool unsupported = in_child([] {
      const char* why = why_no_domains();
      return why != nullptr && std::fprintf(stderr, "%s\n", why) > 0;
    });
    if (unsupported) GTEST_SKIP() << "this machine cannot have domains";
  }

  // `also_off` is what else stands in the way, and is off in both runs.
  template <class Attack>
  static void check(const Defences& off, Attack attack, const Defences& also_off = {}) {
    const auto [got_through, status] = attempt(attack, off, also_off, true);
    EXPECT_FALSE(got_through) << "the attack works with the defence on";
    EXPECT_EQ(status, 0) << "the host did not survive";
    if (attempt(attack, off, also_off, false).first) return;
    // The guest has every facility, and its runs name their way to intercept.
    if (std::getenv("PRIVBOX_INTERCEPT") == nullptr) GTEST_SKIP() << "this kernel stops it anyway";
    ADD_FAILURE() << "the attack fails even with the defence off";
  }
};

inline Defences rule(long call) { return {0, {call}}; }
