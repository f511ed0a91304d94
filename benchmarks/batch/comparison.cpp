// SPDX-License-Identifier: MIT
#include "comparison.hpp"

#include <exception>
#include <future>
#include <limits>
#include <memory>
#include <random>
#include <stdexcept>
#include <thread>

#include "../support/counters.hpp"
#include "stats_lines.hpp"

namespace bench {
namespace {

// What one side did over all starts.
struct Record {
  Samples cpu_ns;
  Samples wall_ns;
  Samples p99_us;
  Samples system_calls;
  Samples crossings;
  Account account;
  double requests = 0;  // warm-up included, as it is in the account
};

// One side, from one start of its server to its end.
class Contender {
 public:
  Contender(const Server& server, const Shape& shape, const Side& side, const Plan& plan,
            Record& record)
      : side_(side),
        record_(record),
        depth_(shape.depth),
        slice_(plan.slice_ms),
        server_(launch_for(server, shape, side, plan.nginx), Transport::tcp),
        client_(server_.connect(shape.connections), protocol_for(server, shape),
                reconnection(shape)) {
    // A box is optimised after so much work, however long that takes.
    constexpr size_t requests_to_optimise = 30'000;
    if (side.is_boxed()) record.requests += requests(client_.run(requests_to_optimise / depth_));
    serve(std::chrono::milliseconds(plan.warm_ms));
    processes_ = server_.processes();
    for (Samples* samples : {&record.cpu_ns, &record.wall_ns, &record.p99_us}) {
      samples->emplace_back();
    }
  }

  void run_slice() {
    const double before = cpu_ns(processes_);
    const auto started = Clock::now();
    const Latencies latencies = serve(slice_);
    const std::chrono::duration<double, std::nano> wall = Clock::now() - started;
    // The clock of a thread on another CPU is exact only once that thread sleeps.
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    record_.cpu_ns.back().push_back((cpu_ns(processes_) - before) / requests(latencies));
    record_.wall_ns.back().push_back(wall.count() / requests(latencies));
    record_.p99_us.back().push_back(quantile_us(latencies, 0.99));
  }

  // After all timed slices, since the tracepoint slows every process.
  void count_system_calls() {
    const std::vector<File> counters = open_system_call_counters(threads_of(processes_));
    if (counters.empty()) return;
    const uint64_t gated_before = server_.box_count("gate_calls");
    const double served = requests(serve(2 * slice_));
    const auto gated = static_cast<double>(server_.box_count("gate_calls") - gated_before);
    const auto all = static_cast<double>(sum(counters));
    record_.system_calls.push_back({all / served});
    record_.crossings.push_back({std::max(all - gated, 0.0) / served});
  }

  void finish() {
    if (side_.build == Build::stock) return;
    const Account account = checked_account(side_, server_.stop());
    record_.account.back_end = account.back_end;
    record_.account.batched_calls += account.batched_calls;
    record_.account.gate_calls += account.gate_calls;
  }

  [[nodiscard]] const Side& side() const { return side_; }

 private:
  std::function<File()> reconnection(const Shape& shape) {
    if (!shape.reconnects) return {};
    return [this] { return std::move(server_.connect(1).front()); };
  }

  [[nodiscard]] double requests(const Latencies& latencies) const {
    return static_cast<double>(latencies.size() * depth_);
  }

  Latencies serve(std::chrono::milliseconds duration) {
    Latencies latencies = client_.run(std::numeric_limits<size_t>::max(), Clock::now() + duration);
    record_.requests += requests(latencies);
    return latencies;
  }

  const Side& side_;
  Record& record_;
  size_t depth_;
  std::chrono::milliseconds slice_;
  ServerProcess server_;
  Client client_;
  std::vector<pid_t> processes_;
};

template <typename Action>
void blaming(const Side& side, Action action) try {
  action();
} catch (const std::exception& error) {
  throw std::runtime_error("side " + side.name + ": " + error.what());
}

using Contenders = std::vector<std::unique_ptr<Contender>>;

void for_each(const Contenders& contenders, void (Contender::*step)()) {
  for (const auto& contender : contenders) {
    blaming(contender->side(), [&] { (*contender.*step)(); });
  }
}

// All at once: memcached takes a second to notice a signal.
void finish(const Contenders& contenders) {
  std::vector<std::future<void>> endings;
  for (const auto& contender : contenders) {
    const auto end = [&contender] { blaming(contender->side(), [&] { contender->finish(); }); };
    endings.push_back(std::async(std::launch::async, end));
  }
  for (std::future<void>& ending : endings) ending.get();
}

SideFigures figures_of(const Side& side, const Record& own, const Record& stock) {
  std::optional<Calls> calls;
  if (!own.system_calls.empty()) {
    calls = {median_of(own.system_calls).value, median_of(own.crossings).value};
  }
  return {.name = side.name,
          .back_end = side.build == Build::stock ? "-" : own.account.back_end,
          .gain = ratio_of(stock.cpu_ns, own.cpu_ns),
          .p99_ratio = ratio_of(own.p99_us, stock.p99_us),
          .p99_us = median_of(own.p99_us).value,
          .cpu_ns = median_of(own.cpu_ns).value,
          .wall_ns = median_of(own.wall_ns).value,
          .batched_calls = own.account.batched_calls / own.requests,
          .gate_calls = own.account.gate_calls / own.requests,
          .calls = calls};
}

}  // namespace

std::vector<SideFigures> compare(const Server& server, const Shape& shape, const Plan& plan) {
  std::vector<Record> records(plan.sides.size());
  // Shuffled, so that no side always inherits the caches from the same other one.
  std::mt19937 order;
  for (int start = 0; start < plan.starts; ++start) {
    Contenders contenders;
    for (size_t i = 0; i < records.size(); ++i) {
      const Side& side = plan.sides[i];
      blaming(side, [&] {
        contenders.push_back(std::make_unique<Contender>(server, shape, side, plan, records[i]));
      });
    }
    for (int round = 0; round < plan.rounds; ++round) {
      std::ranges::shuffle(contenders, order);
      for_each(contenders, &Contender::run_slice);
    }
    for_each(contenders, &Contender::count_system_calls);
    finish(contenders);
  }
  std::vector<SideFigures> figures;
  for (size_t i = 0; i < records.size(); ++i) {
    figures.push_back(figures_of(plan.sides[i], records[i], records.front()));
  }
  return figures;
}

}  // namespace bench
