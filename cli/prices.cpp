// SPDX-License-Identifier: MIT
// privbox-prices: the price model for the benchmarks' scripts. It prints JSON, and is not
// installed.
#include "../base/prices.hpp"

#include <charconv>
#include <cmath>
#include <cstdio>
#include <optional>
#include <span>
#include <vector>

namespace privbox::cli {
namespace {

using namespace base;

constexpr const char* kUsage = R"(usage: privbox-prices QUESTION NUMBER...
  host                                  this machine's prices
  gate NULL_CALL_NS MHZ INSTRUCTIONS    the gate's, on this kernel
  boxed WORK USER_NS                    work that was measured without the sandbox, in a box
  time PROJECTION WORK
  speedup PROJECTION WORK WORK FLOOR_NS
WORK is CPU_NS CALLS GATE_CALLS, and PROJECTION is NULL_CALL_NS GATE_NS OTHER_NULL_CALL_NS.
)";

using Numbers = std::vector<double>;

std::optional<Numbers> parse(std::span<char*> words) {
  Numbers numbers;
  for (const std::string_view word : words) {
    const auto [end, error] = std::from_chars(word.begin(), word.end(), numbers.emplace_back());
    if (error != std::errc() || end != word.end() || !std::isfinite(numbers.back())) return {};
  }
  return numbers;
}

Work work_at(const Numbers& n, std::size_t first) { return {n[first], n[first + 1], n[first + 2]}; }

Projection projection_of(const Numbers& n) {
  return {{std::lround(n[0]), std::lround(n[1])}, n[2]};
}

// False if there is no such question.
bool answer(std::string_view question, const Numbers& n) {
  if (question == "host" && n.empty()) {
    Host host = kThoroughProbe.measure();
    // The benchmarks project a quick call alone.
    host.filtered = host.audited = host.full_calls = host.legacy_ibrs = false;
    std::printf("{\"null_call_ns\":%ld,\"gate_ns\":%ld,\"slow_null_call_ns\":%ld}\n",
                host.null_call_ns, Prices::on(host).gate_ns, kSlowNullCallNs);
  } else if (question == "gate" && n.size() == 3 && n[1] >= 1) {
    const Host host{std::lround(n[0]), std::lround(n[1]), kernel_uses_safe_ret(),
                    kernel_uses_thunks()};
    std::printf("%ld\n", Prices::on(host, std::lround(n[2])).gate_ns);
  } else if (question == "boxed" && n.size() == 4) {
    const Work boxed = work_at(n, 0).boxed(n[3]);
    std::printf("[%.17g,%.17g,%.17g]\n", boxed.cpu_ns, boxed.calls, boxed.gate_calls);
  } else if (question == "time" && n.size() == 6) {
    std::printf("%.17g\n", projection_of(n).time_ns(work_at(n, 3)));
  } else if (question == "speedup" && n.size() == 10) {
    std::printf("%.17g\n", projection_of(n).speedup(work_at(n, 3), work_at(n, 6), n[9]));
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace privbox::cli

int main(int argc, char** argv) {
  using namespace privbox::cli;
  const auto numbers = argc > 1 ? parse(std::span(argv + 2, argv + argc)) : std::nullopt;
  if (numbers && answer(argv[1], *numbers)) return 0;
  std::fputs(kUsage, stderr);
  return 2;
}
