// SPDX-License-Identifier: MIT
// Mode `auto` on the patched kernel: what gains stays in ring 0, and the rest runs natively.
#include <poll.h>

#include "support.hpp"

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

}  // namespace
