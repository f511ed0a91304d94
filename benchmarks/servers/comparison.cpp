// SPDX-License-Identifier: MIT
#include "comparison.hpp"

#include <cmath>
#include <limits>
#include <list>
#include <stdexcept>

#include "../support/counters.hpp"
#include "client.hpp"
#include "statistics.hpp"
#include "user_time.hpp"

namespace bench {
namespace {

using Figures = std::map<std::string, double>;

// One side of a comparison. Probes disturb, so each kind of figure has slices of its own.
class Contender {
 public:
  Contender(const Workload& workload, const Workload::Side& side, const Settings& settings)
      : name_(side.name),
        slice_(workload.slice),
        samples_user_time_(settings.mode == "user"),
        server_(side.launch, workload.transport),
        client_(server_.connect(workload.connections), workload.protocol),
        cold_(client_.run(std::numeric_limits<size_t>::max(), Clock::now() + settings.cold)),
        processes_(server_.processes()),
        threads_(server_.loop_threads()),
        user_time_(server_.pid(), threads_) {
    constexpr size_t slices_to_optimise = 8;
    client_.run(slices_to_optimise * slice_);
  }

  void run_round() {
    const double before = cpu_ns(processes_);
    const auto started = Clock::now();
    const Latencies latencies = client_.run(slice_);
    wall_ns_.push_back(std::chrono::duration<double, std::nano>(Clock::now() - started).count());
    cpu_ns_.push_back(cpu_ns(processes_) - before);
    warm_.insert(warm_.end(), latencies.begin(), latencies.end());
    if (!samples_user_time_) return;
    user_time_.start();
    client_.run(slice_);
    user_time_.stop();
  }

  void report(benchmark::State& state) {
    const auto slice = static_cast<double>(slice_);
    Figures figures = count_events();
    figures["cpu_ns"] = quantile(cpu_ns_, 0.5) / slice;
    figures["wall_ns"] = quantile(wall_ns_, 0.5) / slice;
    figures["p50_us"] = quantile_us(warm_, 0.5);
    figures["p999_us"] = quantile_us(warm_, 0.999);
    figures["cold_p999_us"] = quantile_us(cold_, 0.999);
    figures["cold_max_us"] = quantile_us(cold_, 1);
    if (samples_user_time_) {
      const UserTime::Total user = user_time_.total();
      figures["user_ns"] = user.ns / static_cast<double>(warm_.size());
      figures["user_error"] = user.relative_error;
      if (name_ == "boxed" && user_time_.is_sampled()) figures["boxed_share"] = user.boxed_share;
      state.SetLabel(user_time_.is_sampled() ? "" : "perf events denied: user time from the tick");
    }
    for (const auto& [figure, value] : figures) state.counters[name_ + "." + figure] = value;
  }

 private:
  Figures count_events() {
    constexpr size_t slices = 4;
    const auto serve = [&] { return static_cast<double>(client_.run(slices * slice_).size()); };
    const HardwareCounters hardware(threads_);
    const double timed = serve();
    Figures figures = hardware.read();
    for (auto& figure : figures) figure.second /= timed;

    const std::vector<File> system_calls = open_system_call_counters(threads_);
    const uint64_t gate_calls = server_.box_count("gate_calls");
    const uint64_t side_exits = server_.box_count("side_exits");
    const double counted = serve();
    const auto put = [&](const char* figure, uint64_t total) {
      figures[figure] = static_cast<double>(total) / counted;
    };
    if (!system_calls.empty()) put("system_calls", sum(system_calls));
    if (server_.box_count("invokes") != 0) {
      put("gate_calls", server_.box_count("gate_calls") - gate_calls);
      put("side_exits", server_.box_count("side_exits") - side_exits);
    }
    return figures;
  }

  std::string name_;
  size_t slice_;
  bool samples_user_time_;
  ServerProcess server_;
  Client client_;
  Latencies cold_;  // from the first request on, late translation included
  std::vector<pid_t> processes_;
  std::vector<pid_t> threads_;
  UserTime user_time_;
  Latencies warm_;
  std::vector<double> cpu_ns_;
  std::vector<double> wall_ns_;
};

}  // namespace

void compare(benchmark::State& state, const Workload& workload, const Settings& settings) {
  std::list<Contender> contenders;
  for (const Workload::Side& side : workload.sides) {
    try {
      contenders.emplace_back(workload, side, settings);
    } catch (const std::exception&) {
      // Many hosts forbid io_uring, and the server has then said so.
      if (side.name != "io_uring") throw;
    }
  }
  for ([[maybe_unused]] auto round : state) {
    for (Contender& contender : contenders) contender.run_round();
    contenders.reverse();
  }
  for (Contender& contender : contenders) contender.report(state);

  auto& counters = state.counters;
  counters["cpu_ratio"] = counters["boxed.cpu_ns"] / counters["stock.cpu_ns"];
  if (settings.mode == "kernel") {
    if (!counters.contains("boxed.gate_calls")) throw std::runtime_error("it ran in ring 3");
  } else if (counters["stock.user_ns"] > 0) {
    counters["user_ratio"] = counters["boxed.user_ns"] / counters["stock.user_ns"];
    counters["user_ratio_error"] =
        counters["user_ratio"] *
        std::hypot(counters["boxed.user_error"].value, counters["stock.user_error"].value);
  }
}

}  // namespace bench
