// SPDX-License-Identifier: MIT
// A signal's first steps, on a stack under the monitor's key. It becomes an event for the loop, or
// waits until the monitor is about to leave.
#pragma once

#include "../core/monitor.hpp"
#include "../core/signals/frames.hpp"

namespace privbox::monitor {

inline void hold(Thread& thread, const siginfo_t& info, u64 mask) {
  if (thread.pending != 0) {
    // The first is delivered with this one blocked. A trap's number cannot be blocked.
    if (!is_trap_signal(info.si_signo)) send_to_thread(system_call(SYS_gettid), info);
    if (is_trap_signal(info.si_signo) && anchor.confines && !is_kick(info)) thread.parked.add(info);
    return;
  }
  thread.signal = info;
  thread.mask_before = mask;
  thread.pending = 1;
}

// The monitor goes on, and the signal waits until it is about to leave.
inline void interrupt_monitor(Own& own, Thread& thread, ucontext_t& frame, const siginfo_t& info) {
  greg_t& ip = frame.uc_mcontext.gregs[REG_RIP];
  // Some kernels store PKRU and leave it marked as absent, which would restore every right.
  auto* vectors = reinterpret_cast<u8*>(frame.uc_mcontext.fpregs);
  put_rights(vectors,
             thread.phase == kBorrowing ? peek<u32>(address_of(vectors) + anchor.pkru_offset) : 0);
  if (is_trap(info)) {
    if (word(ip) != address_of(label::borrow_move)) {
      say("the domain monitor met signal ", info.si_signo, " at ", Hex{word(ip)}, ".");
      die_by(info.si_signo);
    }
    ip = static_cast<greg_t>(address_of(label::borrow_fault));
    return;
  }
  // A library that writes to a broken pipe gets EPIPE, and the host nothing.
  if (info.si_signo == SIGPIPE && thread.phase == kBorrowing && !anchor.confines &&
      info.si_pid == own.pid) {
    return;
  }
  hold(thread, info, mask_of(frame));
  mask_of(frame) |= ~kTraps;
  thread.real_mask = kUnknownMask;
  if (is_between(ip, label::borrow_check, label::borrow_syscall + 1)) {
    ip = static_cast<greg_t>(address_of(label::borrow_abort));
  }
}

// Returns whether the signal is an event for the loop.
inline bool take_signal(Own& own, Thread* thread, ucontext_t* frame, siginfo_t* info, u64 fs) {
  thread->state_size =
      peek<_fpx_sw_bytes>(address_of(frame->uc_mcontext.fpregs) + kDescription).xstate_size;
  if (thread->phase != kOutside) {
    interrupt_monitor(own, *thread, *frame, *info);
    return false;
  }
  thread->phase = kInMonitor;
  thread->real_mask = kUnknownMask;
  Frame& current = *thread->frame;
  Context& context = current.context;
  const greg_t* regs = frame->uc_mcontext.gregs;
  const u64 ip = regs[REG_RIP];
  const bool leaving = is_between(ip, label::leave_start, label::leave_end);
  const bool entering = is_between(ip, label::start, label::gate_committed);
  if (current.domain->is_host() && !leaving) thread->mask = mask_of(*frame);
  if (is_trap(*info)) {
    thread->trap = *info;
    thread->trap_details[0] = regs[REG_ERR];
    thread->trap_details[1] = regs[REG_TRAPNO];
    thread->trap_details[2] = regs[REG_CR2];
  } else {
    hold(*thread, *info, mask_of(*frame));
  }
  // Whoever jumps into a gate must not see the registers there, not even the flags.
  const bool in_gates = is_between(ip, label::start, label::end);
  // Nor may it move the frame on the signal stack, whose gaps would show what lay there before.
  const bool moved = !leaving && word(regs[REG_RSP]) - anchor.arena < kArenaSize;
  if ((in_gates && (is_trap(*info) || !(leaving || entering))) || moved ||
      static_cast<u16>(regs[REG_CSGSFS]) != kUserCode) {
    if (current.domain->is_host()) die_by(is_trap(*info) ? info->si_signo : SIGILL);
    thread->trap.si_signo = 0;
    current.finish(Frame::End::fault, SIGILL);
    current.fault_address = ip;
    return true;
  }
  if (leaving) return true;
  std::copy_n(regs, std::size(context.regs), context.regs);
  if (entering) context.regs[REG_RIP] = address_of(label::start);
  context.fs = fs;
  asm volatile("rdgsbase %0" : "=r"(context.gs));
  std::memcpy(context.vectors, frame->uc_mcontext.fpregs, anchor.pkru_offset);
  tidy_vectors(context);
  return true;
}

}  // namespace privbox::monitor
