// SPDX-License-Identifier: MIT
#pragma once

#include <algorithm>
#include <vector>

#include "client.hpp"

namespace bench {

template <typename Value>
Value quantile(std::vector<Value> values, double share) {
  const auto rank = static_cast<long>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, values.begin() + rank);
  return values[rank];
}

double quantile_us(const Latencies& latencies, double share);

// A figure of each slice, for each start of the servers.
using Samples = std::vector<std::vector<double>>;

struct Estimate {
  double value = 0;
  double error = 0;  // one standard error
};

// The median of all slices. Where a process lands in memory shifts all its slices alike, so the
// error is the larger of what the slices show and what the starts show.
Estimate median_of(const Samples& samples);

// Slice by slice, so that what disturbs a whole round cancels.
Estimate ratio_of(Samples numerators, const Samples& denominators);

}  // namespace bench
