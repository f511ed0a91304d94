// SPDX-License-Identifier: MIT
// The price model's part on batching. The runtime has no need of it.
#pragma once

#include "prices.hpp"

namespace privbox::base {

// Measured: a typical server's throughput with its calls regrouped and still crossing. memcached
// gives 1.06 to 1.09, Redis 1.03 to 1.07 and nginx 1.13 to 1.18, on a Zen 3 and a Zen 4.
inline constexpr double kRegroupingSpeedup = 1.07;
// Measured: a no-op in a ring, which takes the place of a null call. 76 ns at 2.6 GHz.
// A real transfer runs through more functions, so it is assumed to pay the thunks on top.
inline constexpr i64 kRingEntryCycles = 200;

// The typical server is memcached with 50 connections. Measured: its request less the null calls,
// and the user time in that. Emulated: the sockets that a wait finds ready.
inline constexpr i64 kRequestCycles = 17'300;
inline constexpr i64 kRequestUserCycles = 3'100;
inline constexpr double kReadyPerWait = 38;

// A ready socket has one read and one write that can go with those of the others.
inline constexpr double kTransfersPerReady = 2;

// An event loop's work, on a stock kernel and without batching.
struct LoopWork {
  Work work;
  double user_ns = 0;
  double transfers = 0;  // reads and writes of non-blocking stream sockets
  double ready_per_wait = 0;

  static constexpr LoopWork typical_request(const Host& host) {
    const double calls = kTransfersPerReady + 1 / kReadyPerWait;
    return {{host.ns_of(kRequestCycles) + calls * host.null_call_ns, calls},
            static_cast<double>(host.ns_of(kRequestUserCycles)),
            kTransfersPerReady,
            kReadyPerWait};
  }

  // The transfers that follow another in their group. The first pays what it always did.
  constexpr double followers() const {
    return ready_per_wait > 1 ? transfers * (1 - 1 / ready_per_wait) : 0;
  }
};

// Throughput over the stock loop's.
struct BatchSpeedups {
  double uring;
  double calls;
  double boxed_calls;
};

// Regrouping keeps the kernel's code in the caches, so it saves a time for each call and not a
// share of whatever else the loop does.
constexpr double regrouping_saving_ns(const Host& host) {
  const LoopWork typical = LoopWork::typical_request(host);
  return typical.work.cpu_ns * (1 - 1 / kRegroupingSpeedup) / typical.followers();
}

constexpr BatchSpeedups project_batching(const Host& host, const LoopWork& loop, i64 null_call_ns) {
  const Work& stock = loop.work;
  const double followers = loop.followers();
  const double kernel_work_ns = stock.cpu_ns - loop.user_ns - stock.calls * host.null_call_ns;
  const double regrouping_ns =
      std::min(followers * regrouping_saving_ns(host), std::max(kernel_work_ns, 0.0));
  const Work regrouped{stock.cpu_ns - regrouping_ns, stock.calls};
  const i64 ring_entry_ns =
      std::min(host.ns_of(kRingEntryCycles) + thunks_ns(host), host.null_call_ns);
  const Work in_ring{regrouped.cpu_ns - followers * (host.null_call_ns - ring_entry_ns),
                     stock.calls - followers};
  const Projection projection{Prices::on(host), static_cast<double>(null_call_ns)};
  return {projection.speedup(stock, in_ring), projection.speedup(stock, regrouped),
          projection.speedup(stock, regrouped.boxed(loop.user_ns))};
}

}  // namespace privbox::base
