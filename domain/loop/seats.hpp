// SPDX-License-Identifier: MIT
// Where a thread's stack and variables lie in a domain.
#pragma once

#include "../core/signals/frames.hpp"
#include "../rules/clone.hpp"
#include "run.hpp"

namespace privbox::monitor {

// A stack, and above it thread variables in the layout of the host's.
inline bool make_seat(Lock& lock, Regions& regions, const Domain& domain, Seat& seat) {
  constexpr u64 kGuard = u64{1} << 20;
  const u64 tls_size = round_up(anchor.tls_size, kPage);
  const Locked locked(lock);
  const u64 stack = regions.map_fixed(domain.key, domain.stack_size + tls_size + kPage, kGuard);
  if (stack == 0) return false;
  seat.stack_top = stack + domain.stack_size;
  return true;
}

inline void renew_variables(const Domain& domain, Seat& seat) {
  seat.fs = seat.stack_top + round_up(anchor.tls_size, kPage);
  std::memset(pointer_to<void>(seat.fs), 0, kPage);
  std::memcpy(pointer_to<void>(seat.fs - anchor.tls_size), pointer_to<void>(anchor.tls_image),
              anchor.tls_size);
  u64* control = pointer_to<u64>(seat.fs);
  control[0] = control[2] = seat.fs;
  control[5] = domain.canary;
}

// Lets the thread whose variables a seat had borrowed run at last. It only ends, and so the
// domain's C library destroys and frees them.
inline void return_borrowed(Monitor& monitor, Thread& thread, const Frame& caller,
                            Seat::Borrowed borrowed) {
  Frame frame(*caller.domain, caller.id);
  frame.own_thread = true;
  frame.clear_tid = borrowed.clear_tid;
  frame.context.fs = borrowed.fs;
  frame.context.regs[REG_RSP] = borrowed.sp;
  frame.context.regs[REG_RIP] = frame.context.regs[REG_RCX] = borrowed.ip;
  frame.context.regs[REG_EFL] = kPlainFlags;
  reset_vectors(frame.context);
  const u64 mask = thread.mask;
  serve(monitor, thread, frame);
  announce_exit(thread, frame);
  thread.mask = mask;
  if (frame.has_failed()) monitor.domains.end_family(*frame.domain, frame.id);
}

// Below what the domain already has on this thread's stack, or else at the top of its seat.
inline bool place(Monitor& monitor, Thread& thread, Frame& frame, Seat*& seat) {
  Context& context = frame.context;
  for (const Frame* outer = thread.frame; outer != nullptr; outer = outer->outer) {
    if (outer->domain != frame.domain) continue;
    context.regs[REG_RSP] = outer->context.regs[REG_RSP] - kRedZone;
    context.fs = outer->context.fs;
    context.gs = outer->context.gs;
    return true;
  }
  if (frame.domain->is_host()) return false;
  seat = &frame.domain->seats[thread.index];
  if (seat->stack_top == 0 && !make_seat(monitor.lock, monitor.regions, *frame.domain, *seat))
    return false;
  if (seat->holder != thread.serial) {
    if (seat->borrowed.ip != 0)
      return_borrowed(monitor, thread, frame, std::exchange(seat->borrowed, {}));
    renew_variables(*frame.domain, *seat);
    seat->holder = thread.serial;
  }
  context.regs[REG_RSP] = seat->stack_top;
  context.fs = seat->fs;
  return true;
}

}  // namespace privbox::monitor
