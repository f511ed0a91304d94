// SPDX-License-Identifier: MIT
// Mode `auto` on the patched kernel: what gains stays in ring 0, and the rest runs natively.
#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/syscall.h>

#include "support.hpp"

// What _FORTIFY_SOURCE calls in place of poll.
extern "C" int __poll_chk(pollfd* fds, nfds_t count, int timeout, std::size_t room);

namespace {

bool time_stands_still;
int faked_readings;

}  // namespace

// As libfaketime does.
extern "C" int clock_gettime(clockid_t clock, timespec* now) noexcept {
  if (!time_stands_still) return static_cast<int>(syscall(SYS_clock_gettime, clock, now));
  ++faked_readings;
  *now = {1, 0};
  return 0;
}

namespace {

[[gnu::noinline]] long step(long value) { return hidden(value * 3 + 1); }

void compute(long steps) {
  for (long value = 0; steps != 0; --steps) value = step(value);
}

void call(int times) {
  while (times-- != 0) getppid();
}

constexpr long kLong = 20'000'000;

TEST(Auto, ALoopOfSystemCallsStaysInRing0) {
  EXPECT_EQ(privbox::invoke([] { return call(300000), ring(); }), 0);
}

TEST(Auto, ALoopThatComputesStartsInRing0AndGoesOnNatively) {
  const auto [first, last] = privbox::invoke([] {
    const int before = ring();
    compute(kLong);
    return std::pair(before, is_native());
  });
  EXPECT_EQ(first, 0);
  EXPECT_TRUE(last);
}

TEST(Auto, EachFunctionHasItsOwnAccount) {
  int idle_in_ring_0 = 0;
  int busy_in_ring_0 = 0;
  for (int round = 0; round < 5000; ++round) {
    idle_in_ring_0 += privbox::invoke([] { return ring() == 0; }) ? 1 : 0;
    busy_in_ring_0 += privbox::invoke([] { return call(20), ring() == 0; }) ? 1 : 0;
  }
  EXPECT_GT(idle_in_ring_0, 0);
  EXPECT_LT(idle_in_ring_0, 5000);
  EXPECT_EQ(busy_in_ring_0, 5000);
}

TEST(Auto, AnEventLoopComesBackAfterALongComputation) {
  privbox::invoke([] {
    compute(kLong);
    EXPECT_TRUE(is_native());
    usleep(300'000);
    poll(nullptr, 0, 0);
    EXPECT_EQ(ring(), 0);
  });
  EXPECT_TRUE(is_native());
  poll(nullptr, 0, 0);
  EXPECT_TRUE(is_native());
}

TEST(Auto, DoesNotAskTheProgramsClock) {
  privbox::invoke([] {
    time_stands_still = true;
    compute(kLong);
    EXPECT_TRUE(is_native());
    usleep(300'000);
    poll(nullptr, 0, 0);
    EXPECT_EQ(ring(), 0);
    time_stands_still = false;
  });
  EXPECT_EQ(faked_readings, 0);
}

TEST(Auto, EachWayToWaitBringsItBack) {
  static timespec none{};
  static timeval no_time{};
  static epoll_event event;
  static const int events = epoll_create1(0);
  int (*const waits[])() = {
      [] { return epoll_wait(events, &event, 1, 0); },
      [] { return epoll_pwait2(events, &event, 1, &none, nullptr); },
      [] { return __poll_chk(nullptr, 0, 0, 0); },
      [] { return ppoll(nullptr, 0, &none, nullptr); },
      [] { return select(0, nullptr, nullptr, nullptr, &no_time); },
      [] { return pselect(0, nullptr, nullptr, nullptr, &none, nullptr); },
  };
  privbox::invoke([&] {
    for (const auto wait : waits) {
      compute(kLong);
      EXPECT_TRUE(is_native());
      usleep(300'000);
      EXPECT_EQ(wait(), 0);
      EXPECT_EQ(ring(), 0);
    }
  });
}

TEST(Auto, WhatMustRunNativelyStaysOutWhenItWaits) {
  static bool handled_natively = false;
  const auto old = signal(SIGUSR1, [](int) {
    poll(nullptr, 0, 0);
    handled_natively = is_native();
  });
  privbox::invoke([] {
    compute(kLong);
    usleep(300'000);
    raise(SIGUSR1);
    EXPECT_TRUE(privbox::outside([] { return poll(nullptr, 0, 0), is_native(); }));
  });
  EXPECT_TRUE(handled_natively);
  signal(SIGUSR1, old);
}

TEST(Auto, ALoopOfSideExitsGoesOnNatively) {
  EXPECT_EQ(0, status_of([] {
              return privbox::invoke([] {
                if (ring() != 0) return 1;
                // With a gain in each turn, which is all that the function's own account sees.
                for (int turn = 0; turn < 50000 && ring() == 0; ++turn) {
                  getppid();
                  asm volatile("mov $0, %%eax; cpuid" ::: "rax", "rbx", "rcx", "rdx");
                }
                return is_native() ? 0 : 2;
              });
            }));
}

TEST(Auto, AChildPaysForNoBoxUntilItAsksForOne) {
  privbox::invoke([] {
    EXPECT_EQ(0, status_of([] {
                if (!is_native() || privbox::stats().translated_bytes != 0) return 1;
                poll(nullptr, 0, 0);
                if (!is_native()) return 2;
                return privbox::invoke([] { return ring(); });
              }));
    EXPECT_EQ(ring(), 0);
  });
}

TEST(Auto, AFunctionDoesNotPayForOneThatItCalledFromOutside) {
  privbox::invoke([] {
    privbox::outside([] { privbox::invoke([] { compute(kLong); }); });
    EXPECT_EQ(ring(), 0);
  });
}

}  // namespace
