// SPDX-License-Identifier: MIT
// bench-servers: memcached, Redis and the I/O-thread server, all sides in one run.
#include <benchmark/benchmark.h>

#include <cstdio>
#include <string_view>

#include "../io_server/io_server.hpp"
#include "../support/counters.hpp"
#include "../support/options.hpp"
#include "comparison.hpp"
#include "launches.hpp"

namespace bench {
namespace {

constexpr const char* usage =
    "usage: bench-servers [--mode=user|kernel] [--rounds=N] [--cold_ms=N] [--benchmark_...]\n"
    "  --mode     user gives the sandbox's cost; kernel needs the patch and gives the gain\n"
    "  --rounds   slices for each side (default 600)\n"
    "  --cold_ms  length of the first, cold load (default 1000)\n";

// Without batching, so that the box is all that differs from stock.
Launch boxed(Launch launch, const std::string& mode, const char* guards = "full") {
  launch.variables = {{"PRIVBOX_MODE", mode}, {"PRIVBOX_GUARDS", guards}, {"PRIVBOX_BATCH", "off"}};
  return launch;
}

// The other two are the Privbox paper's lesser levels of instrumentation, which no kernel accepts.
std::vector<Workload::Side> server_sides(Launch (*launch)(Build), const Settings& settings) {
  const Launch patched = launch(Build::privbox);
  std::vector<Workload::Side> sides{{"stock", launch(Build::stock)},
                                    {"boxed", boxed(patched, settings.mode)}};
  if (settings.mode == "user") {
    sides.push_back({"spap", boxed(patched, "user", "control")});
    sides.push_back({"none", boxed(patched, "off")});
  }
  return sides;
}

Workload io_server(int compute_us, size_t chunk, const Settings& settings) {
  const std::string compute = std::to_string(compute_us);
  const std::string bytes = std::to_string(chunk);
  Workload workload{"io_server/compute_us:" + compute + "/bytes:" + bytes,
                    {},
                    Transport::unix_socket,
                    io_server_exchange,
                    io_connections,
                    std::min<size_t>(10 * chunk, 1000)};
  for (const std::string side : {"stock", "boxed", "io_uring"}) {
    const Launch launch{{"bench-io-server", side, "ADDRESS", compute, bytes}};
    workload.sides.push_back({side, boxed(launch, side == "boxed" ? settings.mode : "off")});
  }
  return workload;
}

std::vector<Workload> workloads(const Settings& settings) {
  std::vector<Workload> all{
      {"memcached", server_sides(memcached_launch, settings), Transport::tcp, memcached_protocol(),
       50, 2000},
      {"redis", server_sides(redis_launch, settings), Transport::tcp, redis_protocol(), 50, 2000},
  };
  for (const int compute_us : {1, 5, 10}) {
    for (size_t chunk = 4; chunk <= io_message_size; chunk *= 4) {
      all.push_back(io_server(compute_us, chunk, settings));
    }
  }
  return all;
}

bool parse(std::string_view argument, Settings& settings) {
  int value = 0;
  if (argument == "--mode=user" || argument == "--mode=kernel") {
    settings.mode = argument.substr(argument.find('=') + 1);
  } else if (parse_count(argument, "--rounds=", value)) {
    settings.rounds = value;
  } else if (parse_count(argument, "--cold_ms=", value)) {
    settings.cold = std::chrono::milliseconds(value);
  } else {
    return false;
  }
  return true;
}

int run(int argc, char** argv) {
  benchmark::Initialize(&argc, argv, [] { std::fputs(usage, stdout); });
  Settings settings;
  for (int i = 1; i < argc; ++i) {
    if (parse(argv[i], settings)) continue;
    std::fprintf(stderr, "bench-servers: cannot use %s\n%s", argv[i], usage);
    return 2;
  }
  HardwareCounters::describe();
  benchmark::AddCustomContext("mode", settings.mode);
  ServerProcess::reserve_cpus();

  int status = 0;
  for (const Workload& workload : workloads(settings)) {
    const auto function = [workload, &settings, &status](benchmark::State& state) {
      try {
        compare(state, workload, settings);
      } catch (const std::exception& error) {
        state.SkipWithError(error.what());
        status = 1;
      }
    };
    benchmark::RegisterBenchmark(workload.name.c_str(), function)
        ->Iterations(settings.rounds)
        ->Unit(benchmark::kMillisecond);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return status;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  return bench::run(argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench-servers: %s\n", error.what());
  return 1;
}
