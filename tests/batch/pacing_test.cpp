// SPDX-License-Identifier: MIT
// When a thread stops holding its replies, on a clock of the test's own.
#include "../../batch/pacing.hpp"

#include <gtest/gtest.h>

namespace {

using privbox::batch::core::Pacing;

constexpr int kTurns = 1600;

// Each turn would hold `writes` for `age`. Returns how many turns were allowed to.
int turns_that_hold(int writes, std::uint64_t age) {
  Pacing pacing;
  int holding = 0;
  for (int turn = 0; turn < kTurns; ++turn) {
    pacing.begin_turn();
    if (!pacing.may_hold()) continue;
    ++holding;
    pacing.begin_group(0);
    for (int write = 0; write < writes; ++write) pacing.count_write();
    EXPECT_EQ(pacing.is_due(age), age >= Pacing::kOverdue);
  }
  return holding;
}

TEST(Pacing, ShortTurnsAlwaysHold) { EXPECT_EQ(turns_that_hold(2, Pacing::kOverdue - 1), kTurns); }

TEST(Pacing, ALongTurnFullOfWritesIsNoDelay) {
  EXPECT_EQ(turns_that_hold(40, Pacing::kOverdue), kTurns);
}

TEST(Pacing, AThreadThatComputesBetweenWritesSeldomHolds) {
  EXPECT_NEAR(turns_that_hold(2, Pacing::kOverdue), kTurns / 16.0, 8);
}

TEST(Pacing, AThreadThatBlocksAfterManyWritesSeldomHolds) {
  EXPECT_NEAR(turns_that_hold(40, 5 * Pacing::kOverdue), kTurns / 16.0, 8);
}

}  // namespace
