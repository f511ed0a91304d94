// SPDX-License-Identifier: MIT
// What every clone does. The kernel is never given an address that it would write later, with
// whatever keys the thread has then: the monitor writes thread ids itself.
#pragma once

#include <sched.h>

#include "../core/call.hpp"

namespace privbox::monitor {

inline constexpr u64 kThreadFlags =
    CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
inline constexpr u64 kEmulatedFlags =
    CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | CLONE_DETACHED;

// clone's arguments are the flags, the stack, the parent's tid, the child's tid and fs.
inline void prepare_child(Call& call, Frame& child) {
  Context& context = child.context;
  if (&child != &call.frame) context = call.frame.context;
  context.regs[REG_RAX] = 0;
  if (call[1] != 0) context.regs[REG_RSP] = call[1];
  if ((call[0] & CLONE_SETTLS) != 0) context.fs = call[4];
  child.clear_tid = (call[0] & CLONE_CHILD_CLEARTID) != 0 ? call[3] : 0;
}

inline void write_tid(Thread& thread, Call& call, u64 flags, i32 tid) {
  flags &= call[0];
  if ((flags & CLONE_PARENT_SETTID) != 0) copy_out(thread, call.domain(), call[2], &tid, 4);
  if ((flags & CLONE_CHILD_SETTID) != 0) copy_out(thread, call.domain(), call[3], &tid, 4);
}

inline void announce_exit(Thread& thread, const Frame& frame) {
  const u32 zero = 0;
  if (frame.clear_tid == 0) return;
  set_real_mask(thread, ~kTraps);
  if (copy_out(thread, *frame.domain, frame.clear_tid, &zero, sizeof zero)) {
    system_call(SYS_futex, frame.clear_tid, FUTEX_WAKE, 1);
  }
}

}  // namespace privbox::monitor
