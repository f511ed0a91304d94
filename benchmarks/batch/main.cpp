// SPDX-License-Identifier: MIT
// bench-batch: what batching gains memcached, Redis and nginx on this kernel.
#include <sys/resource.h>

#include <cstdio>
#include <stdexcept>

#include "comparison.hpp"
#include "report.hpp"

namespace bench {
namespace {

// Every side has its connections open at once.
void allow_many_files() {
  rlimit limit{};
  check(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  limit.rlim_cur = limit.rlim_max;
  check(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

int run(const Plan& plan) {
  allow_many_files();
  ServerProcess::reserve_cpus();
  int status = 0;
  for (const Server& server : plan.servers) {
    for (const Shape& shape : plan.shapes) {
      try {
        (plan.json ? print_json : print_table)(server, shape, compare(server, shape, plan));
        std::fflush(stdout);
      } catch (const std::runtime_error& error) {
        std::fprintf(stderr, "bench-batch: %s, shape %s, %s\n", server.name.c_str(),
                     shape.name.c_str(), error.what());
        status = 1;
      }
    }
  }
  return status;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  const bench::Plan plan = bench::parse_plan({argv + 1, argv + argc});
  if (!plan.help) return bench::run(plan);
  std::fputs(bench::usage, stdout);
  return 0;
} catch (const std::invalid_argument& error) {
  std::fprintf(stderr, "bench-batch: %s\n%s", error.what(), bench::usage);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench-batch: %s\n", error.what());
  return 1;
}
