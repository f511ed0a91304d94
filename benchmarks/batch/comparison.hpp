// SPDX-License-Identifier: MIT
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../servers/statistics.hpp"
#include "plan.hpp"

namespace bench {

struct Calls {
  double all;
  double crossings;  // those that did not go through the gate of ring 0
};

struct SideFigures {
  std::string name;
  std::string back_end;
  Estimate gain;       // requests per second of the server's CPU, over stock's
  Estimate p99_ratio;  // over stock's
  double p99_us;
  // For each request:
  double cpu_ns;
  double wall_ns;
  double batched_calls;
  double gate_calls;
  std::optional<Calls> calls;  // where the kernel lets us count them
};

// Keeps all sides running and gives each a slice in turn, so that whatever else disturbs the
// machine falls on all alike. Throws at a wrong reply, and at a side that is not what it claims.
std::vector<SideFigures> compare(const Server& server, const Shape& shape, const Plan& plan);

}  // namespace bench
