// SPDX-License-Identifier: MIT
// What the monitor knows of one thread.
#pragma once

#include <optional>

#include "domain.hpp"

namespace privbox::monitor {

inline constexpr u64 kUnknownMask = ~u64{0};

struct Filtering;

// One stay of a thread in a domain or in the host. Calls, filters and handlers nest them.
struct Frame {
  enum class End : u8 { running, returned, fault, no_callback, thread_exit, exit, dead };

  Frame() = default;
  Frame(Domain& in, u64 its_id) : domain(&in), id(its_id) {}

  Context context;
  Domain* domain = nullptr;
  u64 id = 0;  // tells the domain from a later one with the same key
  Frame* outer = nullptr;
  Filtering* filtering = nullptr;  // the call that this frame filters
  bool loading = false;
  bool own_thread = false;  // the domain made this thread
  bool skip_clone = false;
  End end = End::running;
  i64 value = 0;  // the result, the signal or the status
  u64 fault_address = 0;
  u64 clear_tid = 0;
  std::optional<u64> wait_mask;  // of a wait that a signal has ended, until the filters are done

  bool has_failed() const {
    return end == End::fault || end == End::no_callback || end == End::exit;
  }

  void finish(End how, i64 with) {
    end = how;
    value = with;
  }
};

struct Thread : Passage {
  u32 index;
  u64 serial;
  std::atomic<i32> tid;     // 0 once the slot is free
  std::atomic<u32> inside;  // a bit for the key of each domain that it has a frame in
  Frame* frame;
  std::atomic<u64> armed;              // the edition of the wanted calls that the kernel has
  u64 mask;                            // the signals that the running code believes blocked
  volatile u64 real_mask;              // those that are, or kUnknownMask
  volatile u64 mask_before;            // those that were when `signal` arrived
  std::optional<u64> mask_after_wait;  // while `mask` is that of a sigsuspend or the like
  std::atomic<u64> awaited;            // by sigtimedwait
  u32 state_size;                      // of the XSAVE area in the kernel's last frame
  u64 frozen;                          // bytes in use
  Action* vfork_actions;               // such a child shares all memory, but not its handlers
  int vfork_log;                       // nor its descriptors
  Waiting<SIGSYS + 1> parked;          // see signals/parked.hpp
  siginfo_t signal;
  siginfo_t trap;
  u64 trap_details[3];       // REG_ERR, REG_TRAPNO, REG_CR2
  stack_t alternate[kKeys];  // what each domain believes to be its signal stack
  Frame base;

  u64 slot() const { return address_of(this); }
};

static_assert(sizeof(Thread) < kSlotFs - kPage);

inline void set_real_mask(Thread& thread, u64 mask) {
  if (thread.real_mask == mask && mask != kUnknownMask) return;
  thread.real_mask = mask;
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
}

// The child of a vfork shares the domain, but is another process.
inline bool is_vfork_child(const Thread& thread) { return thread.vfork_actions != nullptr; }

inline Action* actions_of(const Thread* thread, Domain& domain) {
  return thread != nullptr && thread->vfork_actions != nullptr ? thread->vfork_actions
                                                               : domain.actions;
}

}  // namespace privbox::monitor
