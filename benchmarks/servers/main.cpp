// SPDX-License-Identifier: MIT
// bench-servers: memcached, Redis and the I/O-thread server, all sides in one run.
#include <benchmark/benchmark.h>

#include <charconv>
#include <cstdio>
#include <string_view>

#include "../io_server/io_server.hpp"
#include "../support/counters.hpp"
#include "comparison.hpp"

namespace bench {
namespace {

constexpr const char* usage =
    "usage: bench-servers [--mode=user|kernel] [--rounds=N] [--cold_ms=N] [--benchmark_...]\n"
    "  --mode     user gives the sandbox's cost; kernel needs the patch and gives the gain\n"
    "  --rounds   slices for each side (default 600)\n"
    "  --cold_ms  length of the first, cold load (default 1000)\n";

// The other two are the Privbox paper's lesser levels of instrumentation, which no kernel accepts.
std::vector<Workload::Side> server_sides(const std::string& program,
                                         const std::vector<std::string>& arguments,
                                         const Settings& settings) {
  const std::string patched = program + "-privbox";
  std::vector<Workload::Side> sides{{"stock", {program + "-stock"}},
                                    {"boxed", {patched}, {settings.mode}}};
  if (settings.mode == "user") {
    sides.push_back({"spap", {patched}, {"user", "control"}});
    sides.push_back({"none", {patched}});
  }
  for (auto& side : sides) {
    side.command.insert(side.command.end(), arguments.begin(), arguments.end());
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
  for (const char* side : {"stock", "boxed", "io_uring"}) {
    workload.sides.push_back({side, {"bench-io-server", side, "ADDRESS", compute, bytes}});
  }
  workload.sides[1].boxing.mode = settings.mode;
  return workload;
}

std::vector<Workload> workloads(const Settings& settings) {
  // Only root is asked for a user. Staying root keeps the signal that ends the child with us.
  const std::vector<std::string> memcached{"-l", "127.0.0.1", "-p", "ADDRESS", "-U",
                                           "0",  "-t",        "1",  "-u",      "root"};
  const std::vector<std::string> redis{"--bind", "127.0.0.1", "--port", "ADDRESS", "--save", ""};
  std::vector<Workload> all{
      {"memcached", server_sides("memcached", memcached, settings), Transport::tcp,
       memcached_exchange, 50, 2000},
      {"redis", server_sides("redis-server", redis, settings), Transport::tcp, redis_exchange, 50,
       2000},
  };
  for (const int compute_us : {1, 5, 10}) {
    for (size_t chunk = 4; chunk <= io_message_size; chunk *= 4) {
      all.push_back(io_server(compute_us, chunk, settings));
    }
  }
  return all;
}

bool parse_count(std::string_view argument, std::string_view option, int& value) {
  if (!argument.starts_with(option)) return false;
  const auto [end, error] =
      std::from_chars(argument.begin() + option.size(), argument.end(), value);
  return error == std::errc() && end == argument.end() && value > 0;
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
