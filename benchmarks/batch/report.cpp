// SPDX-License-Identifier: MIT
#include "report.hpp"

#include <cstdio>

namespace bench {

void print_table(const Server& server, const Shape& shape, const std::vector<SideFigures>& sides) {
  std::printf("\n%s, shape %s (measured). Times and calls are per request.\n", server.name.c_str(),
              shape.name.c_str());
  std::printf("%-14s %-5s %15s %15s %8s %8s %7s %8s %6s\n", "side", "batch", "per CPU second",
              "p99 over stock", "CPU ns", "wall ns", "p99 us", "batched", "gated");
  for (const SideFigures& side : sides) {
    std::printf("%-14s %-5s %7.3f ± %.3f %7.3f ± %.3f %8.0f %8.0f %7.0f %8.2f %6.2f\n",
                side.name.c_str(), side.back_end.c_str(), side.gain.value, side.gain.error,
                side.p99_ratio.value, side.p99_ratio.error, side.cpu_ns, side.wall_ns, side.p99_us,
                side.batched_calls, side.gate_calls);
  }
}

void print_json(const Server& server, const Shape& shape, const std::vector<SideFigures>& sides) {
  std::printf(R"({"server":"%s","shape":"%s","sides":{)", server.name.c_str(), shape.name.c_str());
  for (const SideFigures& side : sides) {
    std::printf(R"(%s"%s":{"batch":"%s","gain":%g,"gain_error":%g,"p99_ratio":%g,)"
                R"("p99_ratio_error":%g,"p99_us":%g,"cpu_ns":%g,"wall_ns":%g,)"
                R"("batched_calls":%g,"gate_calls":%g)",
                &side == &sides.front() ? "" : ",", side.name.c_str(), side.back_end.c_str(),
                side.gain.value, side.gain.error, side.p99_ratio.value, side.p99_ratio.error,
                side.p99_us, side.cpu_ns, side.wall_ns, side.batched_calls, side.gate_calls);
    if (const std::optional<Calls> calls = side.calls) {
      std::printf(R"(,"system_calls":%g,"crossings":%g)", calls->all, calls->crossings);
    }
    std::printf("}");
  }
  std::printf("}}\n");
}

}  // namespace bench
