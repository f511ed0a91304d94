// SPDX-License-Identifier: MIT
#include "statistics.hpp"

#include <cmath>
#include <functional>
#include <numeric>

namespace bench {
namespace {

// Between neighbours, so that a few values give neither a biased median nor an error of zero.
double interpolated(const std::vector<double>& sorted, double share) {
  const double rank = share * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(rank);
  const size_t above = std::min(below + 1, sorted.size() - 1);
  return std::lerp(sorted[below], sorted[above], rank - std::floor(rank));
}

// The median's rank is binomial, whatever the values' distribution.
Estimate median(std::vector<double> values) {
  std::ranges::sort(values);
  const double spread = 0.5 / std::sqrt(static_cast<double>(values.size()));
  return {interpolated(values, 0.5),
          (interpolated(values, 0.5 + spread) - interpolated(values, 0.5 - spread)) / 2};
}

double error_of_mean(const std::vector<double>& values) {
  if (values.size() < 2) return 0;
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return std::sqrt(squares / (count - 1) / count);
}

}  // namespace

double quantile_us(const Latencies& latencies, double share) {
  return std::chrono::duration<double, std::micro>(quantile(latencies, share)).count();
}

Estimate median_of(const Samples& samples) {
  std::vector<double> all;
  std::vector<double> medians;
  for (const std::vector<double>& start : samples) {
    all.insert(all.end(), start.begin(), start.end());
    medians.push_back(median(start).value);
  }
  const Estimate pooled = median(all);
  return {pooled.value, std::max(pooled.error, error_of_mean(medians))};
}

Estimate ratio_of(Samples numerators, const Samples& denominators) {
  for (size_t start = 0; start < numerators.size(); ++start) {
    std::ranges::transform(numerators[start], denominators[start], numerators[start].begin(),
                           std::divides());
  }
  return median_of(numerators);
}

}  // namespace bench
