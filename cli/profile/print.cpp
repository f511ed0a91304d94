// SPDX-License-Identifier: MIT
#include "print.hpp"

#include <iomanip>

#include "../text.hpp"
#include "gains.hpp"

namespace privbox::cli {
namespace {

constexpr std::size_t kLoops = 10;
constexpr std::size_t kSites = 6;
constexpr std::size_t kCallers = 3;

void print_sites(std::ostream& out, const Loop& loop) {
  std::vector<std::pair<uint64_t, std::string>> sites;
  sites.reserve(loop.calls_by_site.size());
  for (const auto& [site, calls] : loop.calls_by_site) sites.emplace_back(calls, site);
  std::ranges::sort(sites, std::greater());
  sites.resize(std::min(sites.size(), kSites));
  for (const auto& [calls, site] : sites) {
    out << std::setw(7) << 100.0 * calls / loop.calls << "%  " << site << '\n';
  }
}

void print_loop(std::ostream& out, const Loop& loop, const base::Host& host) {
  out << '\n' << (loop.stack.empty() ? "(no common function)" : loop.stack.back()) << '\n';
  for (std::size_t up = 1; up <= kCallers && up < loop.stack.size(); ++up) {
    out << "    under " << loop.stack[loop.stack.size() - 1 - up] << '\n';
  }
  const double cpu_ns = static_cast<double>(loop.cpu_ns) / loop.calls;
  const double user_ns = static_cast<double>(loop.user_ns) / loop.calls;
  out << "  measured: " << loop.calls << " system calls in " << counted(loop.threads, "thread")
      << ", " << cpu_ns << " ns of CPU each, " << user_ns << " ns of it user time\n";
  print_sites(out, loop);
  print_boxing_gain(out, loop, host);
  print_batching_gain(out, loop, host);
}

}  // namespace

void print_profile(std::ostream& out, const std::vector<Loop>& loops, const base::Host& host,
                   const std::string& blind_spots) {
  out << std::fixed << std::setprecision(0);
  print_prices(out, host);
  std::size_t shown = 0;
  for (const Loop& loop : loops) {
    if (loop.calls >= kFewestCalls && ++shown <= kLoops) print_loop(out, loop, host);
  }
  if (shown > kLoops) out << "\nand " << counted(shown - kLoops, "smaller loop") << '\n';
  if (!blind_spots.empty()) {
    out << '\n' << blind_spots;
    if (shown == 0) out << "So this profile cannot tell what boxing or batching would gain.\n";
  } else if (shown == 0) {
    out << "\nNo loop made " << kFewestCalls
        << " system calls, so there is nothing to gain, by boxing or by batching.\n"
        << "Calls that glibc makes by itself, as stdio does, are not seen.\n";
  }
}

}  // namespace privbox::cli
