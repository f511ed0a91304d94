// SPDX-License-Identifier: MIT
// bench-calls: workloads that fit in one thread, stock, boxed and on io_uring. The boxed sides run
// in the mode that PRIVBOX_MODE names. Under `tools/vm --icount` a nanosecond is an instruction.
#include <benchmark/benchmark.h>

#include <future>
#include <privbox.hpp>

#include "../support/counters.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

// Operations for each invoke, so that entering the box weighs next to nothing.
constexpr int call_batch = 200 * ring_batch;
constexpr int socket_batch = 20 * ring_batch;
constexpr int database_batch = 200;
constexpr int rare_batch = 100;

enum class Side { stock, boxed, io_uring };

void transfer(SocketPair* pair, int count) { pair->transfer(count); }
void update_and_select(Database* database, int count) { database->update_and_select(count); }

// Code that is not optimised yet leaves the box at least once in so many `batches`.
template <typename Run>
void warm_up(int batches, Run run_batch) {
  for (int tries = 0; tries < 100; ++tries) {
    const auto before = privbox::stats().side_exits;
    for (int batch = 0; batch < batches; ++batch) run_batch();
    if (privbox::stats().side_exits == before) return;
  }
}

template <typename Run>
void measure(benchmark::State& state, Side side, int batch, Run run) {
  const int batches = batch == call_batch ? 4 : batch == socket_batch ? 20 : 1;
  warm_up(side == Side::boxed ? batches : 1, [&] { run(batch); });
  const HardwareCounters counters(std::array<pid_t, 1>{0});
  const auto before = privbox::stats();
  while (state.KeepRunningBatch(batch)) run(batch);
  const auto after = privbox::stats();

  const auto report = [&](const std::string& name, auto total) {
    state.counters[name] = {static_cast<double>(total), benchmark::Counter::kAvgIterations};
  };
  for (const auto& [name, total] : counters.read()) report(name, total);
  if (side != Side::boxed) return;
  report("gate_calls", after.gate_calls - before.gate_calls);
  report("side_exits", after.side_exits - before.side_exits);
  if (after.gate_calls == before.gate_calls) {
    state.SkipWithError("this ran natively: set PRIVBOX_MODE to user or kernel");
  }
}

void bench_known_loop(benchmark::State& state, Side side) {
  measure(state, side, call_batch, known_loop);
}

void bench_getppid(benchmark::State& state, Side side) {
  if (side == Side::io_uring) {
    Ring ring(ring_batch, {});
    measure(state, side, call_batch, [&](int count) { null_requests(ring, count); });
  } else if (side == Side::boxed) {
    measure(state, side, call_batch, [](int count) { privbox::boxed<null_calls>(count); });
  } else {
    measure(state, side, call_batch, null_calls);
  }
}

// In a thread of its own, since a filter is for life.
void bench_filtered_getppid(benchmark::State& state, Side side) {
  const auto under_filter = [&] {
    forbid_reboot();
    bench_getppid(state, side);
  };
  std::async(std::launch::async, under_filter).get();
}

// For mode auto, which is to send this out of the box.
void bench_rare_calls(benchmark::State& state, Side side) {
  const auto run = side == Side::boxed ? privbox::boxed<rare_calls> : rare_calls;
  while (state.KeepRunningBatch(rare_batch)) run(rare_batch);
}

void bench_read_write(benchmark::State& state, Side side) {
  SocketPair pair(state.range(0));
  if (side == Side::io_uring) {
    Ring ring(ring_batch, pair.descriptors());
    measure(state, side, socket_batch, [&](int count) { pair.transfer(ring, count); });
  } else if (side == Side::boxed) {
    measure(state, side, socket_batch, [&](int count) { privbox::boxed<transfer>(&pair, count); });
  } else {
    measure(state, side, socket_batch, [&](int count) { pair.transfer(count); });
  }
}

void bench_sqlite(benchmark::State& state, Side side) {
  Database database;
  measure(state, side, database_batch, [&](int count) {
    if (side == Side::boxed) {
      privbox::boxed<update_and_select>(&database, count);
    } else {
      update_and_select(&database, count);
    }
  });
}

benchmark::internal::Benchmark* add(const std::string& workload, Side side,
                                    void (*function)(benchmark::State&, Side)) {
  static constexpr std::array names{"/stock", "/boxed", "/io_uring"};
  const std::string name = workload + names.at(static_cast<size_t>(side));
  return benchmark::RegisterBenchmark(name.c_str(), [=](benchmark::State& state) {
    try {
      function(state, side);
    } catch (const std::exception& error) {
      state.SkipWithError(error.what());
    }
  });
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using bench::Side;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  bench::HardwareCounters::describe();
  bench::add("known_loop", Side::stock, bench::bench_known_loop);
  for (const Side side : {Side::stock, Side::boxed, Side::io_uring}) {
    bench::add("getppid", side, bench::bench_getppid);
    bench::add("read_write", side, bench::bench_read_write)->Arg(4)->Arg(64)->Arg(1024);
    if (side == Side::io_uring) continue;
    bench::add("filtered_getppid", side, bench::bench_filtered_getppid);
    bench::add("sqlite", side, bench::bench_sqlite);
    bench::add("rare_calls", side, bench::bench_rare_calls);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
