// SPDX-License-Identifier: MIT
// What the box's runtime and the domains' monitor know of each other. Either may start first, and
// neither links the other. docs/internals/monitor.md has the argument.
#pragma once

#include <atomic>

#include "in_box.hpp"
#include "types.hpp"

namespace privbox::base {

// What rt_sigaction takes.
struct KernelAction {
  u64 handler = 0;
  u64 flags = 0;
  u64 restorer = 0;
  u64 mask = 0;
};

// What the runtime does for the monitor. All but the first must be called natively.
struct BoxServices {
  using Job = i64(void* data);

  i64 (*run_natively)(Job* job, void* data);
  // Gives up its hidden signal handlers.
  void (*make_way)();
  // Runs the job while nothing is being translated. If it returns 0, it has changed code that may
  // have been. Signals must not reach the caller's host.
  i64 (*hold_translator)(Job* job, void* data);
  // Drops what was translated from such code. With a reason, boxing ends too.
  void (*drop_stale_code)(const char* reason);
  // For a signal handler: the thread that it has interrupted leaves the code that was dropped.
  void (*renew_thread)(int signal, void* info, void* frame);
  bool (*is_in_twin)(u64 address);
  // A handler that interrupts a box must be the runtime's.
  KernelAction (*wrap_action)(int signal, KernelAction action);
  KernelAction (*unwrap_action)(KernelAction action);
};

constinit inline std::atomic<const BoxServices*> box_services = nullptr;
// The runtime has found another copy of itself at work, which knows nothing of these variables.
constinit inline bool has_other_box = false;

// Set when the monitor starts. From then on the twin gets only the code that this admits.
constinit inline std::atomic<bool (*)(const u8* code, u64 size, u64 address)> admits_code = nullptr;

inline bool has_domains() { return admits_code != nullptr; }

// The pages to which the monitor has moved instructions of the host's. They never change or go.
class MovedCode {
 public:
  // Needs the monitor's lock. What finds no room runs natively.
  void add(u64 page) {
    if (count_ == kMost) return;
    pages_[count_] = page;
    ++count_;
  }

  bool has(u64 page) const {
    for (u32 left = count_; left != 0; --left) {
      if (pages_[left - 1] == page) return true;
    }
    return false;
  }

 private:
  static constexpr u32 kMost = 1024;

  std::atomic<u32> count_ = 0;
  u64 pages_[kMost] = {};
};
constinit inline MovedCode moved_code;

// Code in a domain cannot read the runtime's variables, so what the runtime wraps goes straight on.
// The monitor sets this in the thread variables of each domain.
[[gnu::tls_model("initial-exec")]] constinit inline thread_local bool runs_in_domain = false;

// The definitions that interpose.hpp hides, on a page that the monitor lets domains read.
struct alignas(4096) HiddenFunctions {
  std::atomic<void*> at[128];
};
constinit inline HiddenFunctions hidden_functions{};

}  // namespace privbox::base
