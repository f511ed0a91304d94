// SPDX-License-Identifier: MIT
#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "../../benchmarks/servers/statistics.hpp"

namespace bench {
namespace {

TEST(Statistics, WhatDisturbsAWholeRoundCancels) {
  const Estimate ratio = ratio_of({{11, 55, 22, 110}}, {{10, 50, 20, 100}});
  EXPECT_DOUBLE_EQ(ratio.value, 1.1);
  EXPECT_NEAR(ratio.error, 0, 1e-12);
}

TEST(Statistics, OneDisturbedSliceDoesNotMoveTheFigure) {
  EXPECT_DOUBLE_EQ(median_of({{2, 2, 900, 2, 2}}).value, 2);
}

TEST(Statistics, OneSliceIsEnough) { EXPECT_DOUBLE_EQ(median_of({{3}}).value, 3); }

TEST(Statistics, TheErrorIsThatOfAMedian) {
  constexpr size_t count = 40'000;
  std::mt19937 random;
  std::normal_distribution<double> normal(1, 0.1);
  std::vector<double> values(count);
  for (double& value : values) value = normal(random);
  const double expected = std::sqrt(M_PI / 2) * 0.1 / std::sqrt(count);
  EXPECT_NEAR(median_of({values}).error, expected, expected / 4);
}

TEST(Statistics, TheErrorCoversWhatDiffersBetweenStarts) {
  const auto steady = [](double value) { return std::vector<double>(100, value); };
  const Estimate estimate = median_of({steady(0.9), steady(1), steady(1.1)});
  EXPECT_DOUBLE_EQ(estimate.value, 1);
  EXPECT_NEAR(estimate.error, 0.1 / std::sqrt(3), 1e-9);
}

}  // namespace
}  // namespace bench
