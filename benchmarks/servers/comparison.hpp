// SPDX-License-Identifier: MIT
#pragma once

#include <benchmark/benchmark.h>

#include <chrono>
#include <string>
#include <vector>

#include "protocols.hpp"
#include "server_process.hpp"

namespace bench {

struct Workload {
  struct Side {
    std::string name;
    Launch launch;
  };

  std::string name;
  std::vector<Side> sides;  // "stock" first, then "boxed", then any other
  Transport transport;
  Protocol protocol;
  size_t connections;
  size_t slice;  // requests: some tens of milliseconds' worth
};

struct Settings {
  std::string mode = "user";
  int rounds = 600;
  std::chrono::milliseconds cold{1000};
};

// Keeps all sides running and gives each a slice in turn, so that whatever else disturbs the
// machine falls on all alike. Reports the counters SIDE.FIGURE, per request.
void compare(benchmark::State& state, const Workload& workload, const Settings& settings);

}  // namespace bench
