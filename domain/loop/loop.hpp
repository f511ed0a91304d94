// SPDX-License-Identifier: MIT
// The monitor's loop: run a frame until it comes back with a request, a system call or a signal.
#pragma once

#include <linux/audit.h>

#include "../core/code/shortcuts.hpp"
#include "answers.hpp"
#include "delivery.hpp"
#include "imports.hpp"
#include "seats.hpp"
#include "stand_ins.hpp"

namespace privbox::monitor {

inline constexpr u64 kTrapFlag = 0x100;

inline Event resume(Monitor& monitor, Thread& thread, Frame& frame) {
  const Domain& domain = *frame.domain;
  if (monitor.own.pid.load(std::memory_order_relaxed) == 0) adopt_fork(monitor, &thread);
  take_rights(thread, domain);
  if (thread.armed != monitor.interceptor.edition() && monitor.interceptor.intercept(thread) != 0)
    give_up("it cannot intercept");
  if (thread.pending != 0) return Event::signal;
  if (thread.mask_after_wait) thread.mask = *std::exchange(thread.mask_after_wait, std::nullopt);
  set_real_mask(thread, domain.is_host() ? thread.mask : thread.mask & ~kTraps);
  const u64* regs = frame.context.regs;
  const u64 through_stack = regs[REG_RCX] != regs[REG_RIP] ? kRedZone + 8 : 0;
  Tail& tail = domain.tails[thread.index];
  tail = {regs[REG_RAX],
          regs[REG_RCX],
          regs[REG_RDX],
          regs[REG_EFL] & ~kTrapFlag,
          regs[REG_RSP] - through_stack,
          regs[REG_RIP],
          through_stack};
  thread.context = &frame.context;
  return leave(&thread, &tail, domain.is_host() ? kAllowCalls : kBlockCalls);
}

// The host changes its mask without telling.
inline void learn_mask(Thread& thread) {
  u64 mask = 0;
  system_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &kTraps, &mask, sizeof mask);
  thread.real_mask = mask & ~kTraps;
  if (thread.pending != 0) {
    mask = (mask & kTraps) | (thread.mask_before & ~kTraps);
    thread.real_mask = kUnknownMask;
  }
  thread.mask = mask;
}

inline void on_request(Monitor& monitor, Thread& thread, Frame& frame) {
  u64* regs = frame.context.regs;
  if (frame.domain->is_host()) learn_mask(thread);
  const auto op = static_cast<Op>(regs[REG_RDI]);
  if (op == Op::finish) return frame.finish(Frame::End::returned, static_cast<i64>(regs[REG_RSI]));
  const i64 result = Answers(monitor, thread, frame).to(op, regs[REG_RSI]);
  regs[REG_RAX] = result;
  if (result == kRestart) regs[REG_RIP] = regs[REG_RCX] = address_of(label::start);
}

// Whether the signal that has just ended a call is one that the caller will not see.
inline bool is_needless_interruption(const Thread& thread, Domain& domain) {
  if (thread.pending == 0) return false;
  if (!domain.program) return is_kick(thread.signal) && domain.deferred.set == 0;
  if ((waiting_for(thread, domain) & ~thread.mask) != 0) return false;
  return is_kick(thread.signal) || must_park(thread, domain, thread.signal) ||
         actions_of(&thread, domain)[thread.signal.si_signo].handler == kIgnore;
}

inline void on_system_call(Monitor& monitor, Thread& thread, Frame& frame) {
  u64* regs = frame.context.regs;
  Call call{
      {static_cast<u32>(regs[REG_RAX]),
       {regs[REG_RDI], regs[REG_RSI], regs[REG_RDX], regs[REG_R10], regs[REG_R8], regs[REG_R9]}},
      monitor,
      thread,
      frame,
      thread.frozen};
  // It has no result, so no filter can have it.
  if (call.number == SYS_rt_sigreturn) return pop_frame(monitor.dispositions, thread, frame);
  const i64 result = call.number < kCalls ? pass_on({call, frame.domain, 0}) : -ENOSYS;
  call.thaw();
  if (const auto mask = std::exchange(frame.wait_mask, std::nullopt)) {
    thread.mask_after_wait = std::exchange(
        thread.mask, monitor.dispositions.allowed_mask(*frame.domain, *mask, thread.mask));
  }
  if (result == kRestart || (result == -EINTR && is_needless_interruption(thread, *frame.domain))) {
    regs[REG_RIP] -= 2;
  } else {
    regs[REG_RAX] = result;
  }
}

// The registers become what the SYSCALL instruction would have left.
inline void on_shortcut(Monitor& monitor, Thread& thread, Frame& frame) {
  if (frame.domain->is_host()) give_up("the host has run a domain's code");
  u64* regs = frame.context.regs;
  ShortcutFrame saved{};
  if (!copy_in(thread, *frame.domain, &saved, regs[REG_RSP], sizeof saved))
    return frame.finish(Frame::End::fault, SIGSEGV);
  regs[REG_RSP] += sizeof saved + kRedZone;
  regs[REG_RIP] = regs[REG_RCX] = saved.next;
  regs[REG_EFL] = regs[REG_R11] = saved.flags;
  regs[REG_RAX] = saved.rax;
  regs[REG_RDX] = saved.rdx;
  regs[REG_RDI] = saved.rdi;
  on_system_call(monitor, thread, frame);
}

inline void on_dispatched_call(Monitor& monitor, Thread& thread, Frame& frame) {
  const u64 site = frame.context.regs[REG_RIP] - 2;
  auto& counts = monitor.tables.dispatched;
  if (++counts[site % std::size(counts)] == Shortcut::kWorthwhile) {
    const Locked locked(monitor.lock);
    Shortcut(monitor.regions, frame.domain->key, site).make(frame.context.regs[REG_RAX]);
  }
  on_system_call(monitor, thread, frame);
}

inline void on_trap(Monitor& monitor, Thread& thread, Frame& frame) {
  const siginfo_t info = thread.trap;
  thread.trap.si_signo = 0;
  const bool in_domain = !frame.domain->is_host();
  const bool is_call = in_domain && info.si_signo == SIGSYS && info.si_code == kUserDispatch;
  const u32 rights = thread.view->rights;
  set_real_mask(thread, thread.pending != 0 ? ~kTraps : thread.mask & ~kTraps);
  if (is_call && info.si_arch == AUDIT_ARCH_X86_64)
    return on_dispatched_call(monitor, thread, frame);
  if (in_domain && info.si_signo == SIGSEGV && info.si_code == SEGV_ACCERR &&
      turn_page(monitor, frame, address_of(info.si_addr), thread.trap_details[0])) {
    return;
  }
  if (in_domain && info.si_signo == SIGSEGV && info.si_code == SEGV_PKUERR) {
    // Another thread has made a child, or been given memory, since this one came in.
    if (rights != frame.domain->rights) return;
    const bool reads = (thread.trap_details[0] & kWriteFault) == 0;
    if (reads && give_stand_in(monitor.lock, monitor.regions, frame.context.regs[REG_RIP],
                               address_of(info.si_addr)))
      return;
    if (follow_import(monitor, thread, frame, address_of(info.si_addr))) return;
  }
  deliver_trap(monitor.dispositions, thread, frame, info);
}

inline void handle(Monitor& monitor, Thread& thread, Frame& frame, Event event) {
  if (event == Event::gate && frame.context.regs[REG_RDI] == static_cast<u64>(Op::system_call))
    return on_shortcut(monitor, thread, frame);
  if (event == Event::gate) return on_request(monitor, thread, frame);
  if (event == Event::system_call) return on_system_call(monitor, thread, frame);
  if (frame.end != Frame::End::running) return set_real_mask(thread, ~kTraps);
  if (thread.trap.si_signo != 0) return on_trap(monitor, thread, frame);
  if (thread.pending != 0) deliver_pending(monitor, thread, frame);
}

inline void serve(Monitor& monitor, Thread& thread, Frame& frame) {
  frame.outer = std::exchange(thread.frame, &frame);
  while (frame.end == Frame::End::running) {
    if (frame.domain->dead || (frame.domain->is_library() && is_vault_open(monitor))) {
      frame.finish(Frame::End::dead, 0);
    } else if ((waiting_for(thread, *frame.domain) & ~thread.mask) != 0) {
      deliver_deferred(monitor, thread, frame);
    } else {
      handle(monitor, thread, frame, resume(monitor, thread, frame));
    }
  }
  thread.frame = frame.outer;
}

inline void serve_host(Monitor& monitor, Thread* thread, Event event) {
  for (Frame& base = thread->base;; event = resume(monitor, *thread, base)) {
    handle(monitor, *thread, base, event);
    if (base.end != Frame::End::running) give_up("the host returned from a call that it never got");
  }
}

inline void start_and_serve(Monitor& monitor, Thread& thread, Frame& frame, u64 entry, void* packet,
                            u64 size, u64 object) {
  constexpr u64 kStackReserve = 0x18000;
  const Domain& domain = *frame.domain;
  if (domain.dead || domain.id != frame.id) return frame.finish(Frame::End::dead, 0);
  Seat* seat = nullptr;
  if (address_of(&seat) < thread.slot() + kSlotStack + kStackReserve ||
      !place(monitor, thread, frame, seat)) {
    return frame.finish(Frame::End::dead, ENOMEM);
  }
  u64* regs = frame.context.regs;
  const u64 there = (regs[REG_RSP] - size) & ~u64{63};
  if (!copy_out(thread, domain, there, packet, size)) {
    return frame.finish(Frame::End::fault, SIGSEGV);
  }
  reset_vectors(frame.context);
  regs[REG_RSP] = regs[REG_RDI] = there;
  regs[REG_RSI] = object;
  regs[REG_RDX] = entry;
  regs[REG_R8] = domain.home;
  regs[REG_RAX] = domain.is_host() ? entry : anchor.enter;
  regs[REG_RIP] = regs[REG_RCX] = address_of(label::begin_call);
  regs[REG_EFL] = kPlainFlags;
  serve(monitor, thread, frame);
  if (frame.end != Frame::End::returned) return;
  if (seat != nullptr) seat->fs = frame.context.fs;
  if (!copy_in(thread, domain, packet, there, size)) frame.finish(Frame::End::fault, SIGSEGV);
}

// The mark comes before the look at `dead`, and a destroyer does the two the other way round.
inline void run_in(Monitor& monitor, Thread& thread, Frame& frame, u64 entry, void* packet,
                   u64 size, u64 object) {
  const u32 before = thread.inside.fetch_or(1U << frame.domain->key);
  start_and_serve(monitor, thread, frame, entry, packet, size, object);
  thread.inside.store(before, std::memory_order_release);
}

}  // namespace privbox::monitor
