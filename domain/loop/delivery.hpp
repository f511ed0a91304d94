// SPDX-License-Identifier: MIT
// Takes a signal to the one domain that owns it.
#pragma once

#include "../core/signals/frames.hpp"
#include "run.hpp"

namespace privbox::monitor {

// Runs where the handler lives. The registers are another domain's, so it gets none.
inline i64 call_handler(void* packet, void* handler) {
  auto* info = static_cast<siginfo_t*>(packet);
  ucontext_t nothing;
  for (u64 at = 0; at < sizeof nothing; at += 8) {
    *pointer_to<volatile u64>(address_of(&nothing) + at) = 0;
  }
  pointer_to<void(int, siginfo_t*, void*)>(address_of(handler))(info->si_signo, info, &nothing);
  return 0;
}

inline void deliver_trap(Dispositions& dispositions, Thread& thread, Frame& frame,
                         const siginfo_t& info) {
  const Action action = dispositions.take_action(&thread, *frame.domain, info.si_signo);
  const bool blocked = (thread.mask & signal_bit(info.si_signo)) != 0;
  if (action.handler > kIgnore && !blocked && push_frame(thread, frame, action, info)) return;
  if (frame.domain->is_host()) die_by(info.si_signo);
  frame.finish(Frame::End::fault, info.si_signo);
  frame.fault_address = address_of(info.si_addr);
}

// In place, if `frame` is the owner's.
inline void deliver(Monitor& monitor, Thread& thread, Frame* frame, Domain& owner, siginfo_t info) {
  constexpr u64 kHarmless =
      signal_bit(SIGCHLD) | signal_bit(SIGCONT) | signal_bit(SIGURG) | signal_bit(SIGWINCH);
  const int number = info.si_signo;
  const u64 id = owner.id;
  const Action action = monitor.dispositions.take_action(&thread, owner, number);
  if (action.handler <= kIgnore) {
    if (!owner.is_library()) return act_by_default(action, info);
    if (action.handler == kDefault && (signal_bit(number) & kHarmless) == 0)
      monitor.domains.end_family(owner, id);
    return;
  }
  if (frame != nullptr && frame->domain == &owner) {
    if (push_frame(thread, *frame, action, info)) return;
    siginfo_t no_room{};
    no_room.si_signo = SIGSEGV;
    no_room.si_code = SI_KERNEL;
    return deliver_trap(monitor.dispositions, thread, *frame, no_room);
  }
  const u64 mask = std::exchange(thread.mask_after_wait, std::nullopt).value_or(thread.mask);
  thread.mask = handler_mask(thread.mask, action, number);
  Frame handler(owner, id);
  run_in(monitor, thread, handler, address_of(&call_handler), &info, sizeof info, action.handler);
  thread.mask = mask;
  if (handler.has_failed()) monitor.domains.end_family(owner, id);
}

inline void deliver_pending(Monitor& monitor, Thread& thread, Frame& frame) {
  set_real_mask(thread, ~kTraps);
  const siginfo_t info = thread.signal;
  thread.pending = 0;
  if (is_kick(info)) return;
  Domain& owner = monitor.dispositions.owner_of(info.si_signo);
  if (owner.is_library() && !owner.rules(frame.domain->key))
    return defer(monitor.lock, monitor.threads, owner, info);
  if (must_park(thread, owner, info))
    return park(monitor.lock, monitor.threads, thread, owner, info);
  deliver(monitor, thread, &frame, owner, info);
}

inline void deliver_deferred(Monitor& monitor, Thread& thread, Frame& frame) {
  Domain& owner = *frame.domain;
  siginfo_t info;
  if (!take_waiting(monitor.lock, thread, owner, ~thread.mask, info)) return;
  if (owner.program) set_real_mask(thread, ~kTraps);
  deliver(monitor, thread, owner.program ? &frame : nullptr, owner, info);
}

}  // namespace privbox::monitor
