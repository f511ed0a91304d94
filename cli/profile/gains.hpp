// SPDX-License-Identifier: MIT
// What the price model says of a loop, in words.
#pragma once

#include <cmath>
#include <ostream>

#include "../../base/batch_prices.hpp"
#include "../text.hpp"
#include "loops.hpp"

namespace privbox::cli {

// With fewer, the gain is under 1%.
inline constexpr double kFewestReadyPerWait = 1.1;

inline base::LoopWork work_of(const Loop& loop) {
  const auto ready = static_cast<double>(loop.ready);
  return {{static_cast<double>(loop.cpu_ns), static_cast<double>(loop.calls)},
          static_cast<double>(loop.user_ns),
          std::min(static_cast<double>(loop.transfers), base::kTransfersPerReady * ready),
          loop.waits == 0 ? 0 : ready / loop.waits};
}

// Null if there is something to batch.
inline const char* why_no_batching(const base::LoopWork& loop) {
  if (loop.ready_per_wait == 0) return "the loop gets no events from epoll";
  if (loop.transfers == 0) return "the loop reads and writes no non-blocking stream socket";
  if (loop.ready_per_wait < kFewestReadyPerWait) {
    return "a wait finds one socket ready, so there is no group. More connections may change that";
  }
  return nullptr;
}

inline void print_prices(std::ostream& out, const base::Host& host) {
  out << "A null system call costs " << host.null_call_ns << " ns here (measured), and "
      << base::Prices::on(host).gate_ns << " ns through the gate (projected).\n"
      << "The sandbox is taken to add " << base::kSandboxPercent
      << "% to user time, as it does to a server's (measured).\n";
  if (host.full_calls) {
    out << "The gate's figure is a full call's: a tracer or a filter sees each read or write.\n";
  } else if (host.filtered) {
    out << "The gate's figure is for a call that the filter allows whatever its arguments.\n";
  }
  if (host.audited) out << "The gate's figure includes audit's hooks, and none of its rules.\n";
  if (host.legacy_ibrs)
    out << "The gate's figure includes the branches that IBRS leaves unpredicted.\n";
  if (host.safe_ret) {
    out << "The kernel uses safe RET, so the gate's figure includes " << base::thunks_ns(host)
        << " ns of return thunks.\n";
  }
  if (host.thunks) {
    out << "The gate's figure includes " << base::barriers_ns(host)
        << " ns for the barriers that keep a box's branch predictors apart.\n";
  }
}

inline void print_boxing_gain(std::ostream& out, const Loop& loop, const base::Host& host) {
  const base::LoopWork stock = work_of(loop);
  const base::Work boxed = stock.work.boxed(stock.user_ns);
  const base::Prices prices = base::Prices::on(host);
  const double here = base::Projection{prices}.speedup(stock.work, boxed);
  const double slow = base::Projection{prices, base::kSlowNullCallNs}.speedup(stock.work, boxed);
  out << "  projected: " << gain(here) << " on this CPU, " << gain(slow) << " with a crossing of "
      << base::kSlowNullCallNs << " ns\n"
      << (here > 1 ? "  Boxing would gain here.\n" : "  Boxing would not gain here.\n");
}

inline void print_batching_gain(std::ostream& out, const Loop& loop, const base::Host& host) {
  const base::LoopWork stock = work_of(loop);
  if (const char* reason = why_no_batching(stock)) {
    out << "  Batching would give nothing: " << reason << ".\n";
    return;
  }
  const base::BatchSpeedups speedups = base::project_batching(host, stock, host.null_call_ns);
  out << "  measured: " << decimal(stock.ready_per_wait, 1) << " sockets ready per wait, "
      << "and " << std::lround(100 * stock.transfers / stock.work.calls)
      << "% of the calls can be grouped\n"
      << "  projected, batched: " << gain(speedups.uring) << " with uring, " << gain(speedups.calls)
      << " with calls, " << gain(speedups.boxed_calls) << " boxed with calls\n"
      << "  Batching would gain here: use `privbox run --batch`, or <privbox/batch.hpp>.\n";
}

}  // namespace privbox::cli
