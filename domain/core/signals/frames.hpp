// SPDX-License-Identifier: MIT
// The kernel delivers every handled signal to the monitor, on a stack under the monitor's key. The
// monitor passes it on to the one domain that owns it. No PKRU is ever taken from a frame that a
// domain could write.
#pragma once

#include <linux/audit.h>

#include <utility>

#include "parked.hpp"

namespace privbox::monitor {

inline constexpr u64 kDefault = 0;
inline constexpr u64 kIgnore = 1;
inline constexpr u64 kHasRestorer = 0x04000000;
inline constexpr u64 kExposeTagBits = 0x800;
inline constexpr u64 kKnownFlags = SA_NOCLDSTOP | SA_NOCLDWAIT | SA_SIGINFO | SA_ONSTACK |
                                   SA_RESTART | SA_NODEFER | SA_RESETHAND | kExposeTagBits |
                                   kHasRestorer;
inline constexpr int kAutoDisarm = INT32_MIN;  // SS_AUTODISARM
inline constexpr int kUserDispatch = 2;        // si_code
inline constexpr u64 kUserCode = 0x33;
inline constexpr u64 kUserData = 0x2b;
inline constexpr u64 kPkruState = u64{1} << 9;
inline constexpr u64 kDescription = Context::kHeader - sizeof(_fpx_sw_bytes);
inline constexpr u64 kRedZone = 128;
inline constexpr u64 kUnblockable = signal_bit(SIGKILL) | signal_bit(SIGSTOP);

// As the kernel lays it out. glibc's ucontext_t goes on for longer.
struct SignalFrame {
  u64 restorer;
  u64 flags;
  u64 link;
  stack_t stack;
  mcontext_t machine;
  u64 mask;
  siginfo_t info;
};

inline u64& mask_of(ucontext_t& frame) { return frame.uc_sigmask.__val[0]; }
inline bool is_trap_signal(int number) { return (signal_bit(number) & kTraps) != 0; }
inline bool is_trap(const siginfo_t& info) {
  return is_trap_signal(info.si_signo) && info.si_code > 0;
}

[[noreturn]] inline void die_by(int number) {
  const Action standard;
  const u64 bit = signal_bit(number);
  system_call(SYS_rt_sigaction, number, &standard, 0, sizeof bit);
  system_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &bit, 0, sizeof bit);
  system_call(SYS_tkill, system_call(SYS_gettid), number);
  give_up("a fatal signal did not end the process");
}

inline Action* actions_of(const Thread* thread, Domain& domain) {
  return thread != nullptr && thread->vfork_actions != nullptr ? thread->vfork_actions
                                                               : domain.actions;
}

// Without SA_ONSTACK the kernel would write its frame wherever a domain points rsp, with all keys.
inline i64 tell_kernel(int number, const Action& action) {
  // What a library asks must not end the process or change how it reaps its children.
  const bool of_library = the().domains[the().signal_owner[number]].is_library();
  Action real{action.handler,
              action.flags & (of_library ? SA_RESTART : SA_NOCLDSTOP | SA_NOCLDWAIT | SA_RESTART)};
  if (is_trap_signal(number) && the().policy == nullptr) real.flags = 0;
  if (is_trap_signal(number) && the().policy != nullptr && action.handler <= kIgnore)
    real.flags = SA_RESTART;
  const bool could_end_host =
      number == SIGPIPE && action.handler == kDefault && the().policy == nullptr;
  if (action.handler > kIgnore || is_trap_signal(number) || of_library || could_end_host) {
    real = {address_of(label::signal_entry), real.flags | SA_SIGINFO | SA_ONSTACK | kHasRestorer,
            anchor.restorer, ~u64{0}};
  }
  return system_call(SYS_rt_sigaction, number, &real, 0, sizeof real.mask);
}

// A signal has one owner, whose ancestors can take it away. Each domain handles its own faults.
inline i64 set_action(const Thread* thread, Domain& domain, int number, const Action* action,
                      Action& old) {
  if (number < 1 || number >= kSignals) return -EINVAL;
  const Locked locked(big_lock());
  Action& own = actions_of(thread, domain)[number];
  old = own;
  if (action == nullptr) return 0;
  if ((signal_bit(number) & kUnblockable) != 0) return -EINVAL;
  const Domain& owner = the().domains[the().signal_owner[number]];
  const bool stays_private = domain.is_library() && (domain.ownable & signal_bit(number)) == 0;
  if (!stays_private && !domain.rules(owner.key) && owner.actions[number].handler != kDefault) {
    return -EBUSY;
  }
  own = {action->handler, action->flags & kKnownFlags, action->restorer,
         action->mask & ~kUnblockable};
  if (domain.program && own.handler == kIgnore) discard_parked(*thread, domain, number);
  if (stays_private) return 0;
  the().signal_owner[number] = domain.key;
  return tell_kernel(number, own);
}

// The action to run now, which SA_RESETHAND uses up.
inline Action take_action(const Thread* thread, Domain& domain, int number) {
  const Locked locked(big_lock());
  Action& own = actions_of(thread, domain)[number];
  const Action action = own;
  if (action.handler > kIgnore && (action.flags & SA_RESETHAND) != 0) {
    own.handler = kDefault;
    if (the().signal_owner[number] == domain.key) tell_kernel(number, own);
  }
  return action;
}

inline u64 handler_mask(u64 mask, const Action& action, int number) {
  return mask | action.mask | ((action.flags & SA_NODEFER) != 0 ? 0 : signal_bit(number));
}

// For a signal that reached the monitor although its owner has no handler.
inline void act_by_default(const Action& action, const siginfo_t& info) {
  if (action.handler == kIgnore && !is_trap(info)) return;
  if (is_trap_signal(info.si_signo) || info.si_signo == SIGPIPE) die_by(info.si_signo);
  send_to_thread(system_call(SYS_gettid), info);
}

inline void put_rights(u8* vectors, u32 rights) {
  *reinterpret_cast<u64*>(vectors + Context::kHeader) |= kPkruState;
  std::memcpy(vectors + the().pkru_offset, &rights, sizeof rights);
}

// Keeps XRSTOR from faulting on what a frame held.
inline void tidy_vectors(Context& context) {
  u64* header = reinterpret_cast<u64*>(context.vectors + Context::kHeader);
  header[0] &= anchor.vector_mask;
  std::fill(header + 1, header + 8, 0);
  *reinterpret_cast<u32*>(context.vectors + Context::kMxcsr) &= 0xffff;
}

inline void reset_vectors(Context& context) {
  *reinterpret_cast<u64*>(context.vectors + Context::kHeader) = 0;
  *reinterpret_cast<u32*>(context.vectors + Context::kMxcsr) = 0x1f80;
}

inline void hold(Thread& thread, const siginfo_t& info, u64 mask) {
  if (thread.pending != 0) {
    // The first is delivered with this one blocked. A trap's number cannot be blocked.
    if (!is_trap_signal(info.si_signo)) send_to_thread(system_call(SYS_gettid), info);
    if (is_trap_signal(info.si_signo) && the().policy != nullptr && !is_kick(info))
      thread.parked.add(info);
    return;
  }
  thread.signal = info;
  thread.mask_before = mask;
  thread.pending = 1;
}

// The monitor goes on, and the signal waits until it is about to leave.
inline void interrupt_monitor(Thread& thread, ucontext_t& frame, const siginfo_t& info) {
  greg_t& ip = frame.uc_mcontext.gregs[REG_RIP];
  // Some kernels store PKRU and leave it marked as absent, which would restore every right.
  auto* vectors = reinterpret_cast<u8*>(frame.uc_mcontext.fpregs);
  put_rights(vectors,
             thread.phase == kBorrowing ? peek<u32>(address_of(vectors) + the().pkru_offset) : 0);
  if (is_trap(info)) {
    if (word(ip) != address_of(label::borrow_move)) {
      say("the domain monitor met signal ", info.si_signo, " at ", Hex{word(ip)}, ".");
      die_by(info.si_signo);
    }
    ip = static_cast<greg_t>(address_of(label::borrow_fault));
    return;
  }
  // A library that writes to a broken pipe gets EPIPE, and the host nothing.
  if (info.si_signo == SIGPIPE && thread.phase == kBorrowing && the().policy == nullptr &&
      info.si_pid == the().own->pid) {
    return;
  }
  hold(thread, info, mask_of(frame));
  mask_of(frame) |= ~kTraps;
  thread.real_mask = kUnknownMask;
  if (is_between(ip, label::borrow_check, label::borrow_syscall + 1)) {
    ip = static_cast<greg_t>(address_of(label::borrow_abort));
  }
}

inline bool on_signal(Thread* thread, ucontext_t* frame, siginfo_t* info, u64 fs) {
  thread->state_size =
      peek<_fpx_sw_bytes>(address_of(frame->uc_mcontext.fpregs) + kDescription).xstate_size;
  if (thread->phase != kOutside) {
    interrupt_monitor(*thread, *frame, *info);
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
  std::memcpy(context.vectors, frame->uc_mcontext.fpregs, the().pkru_offset);
  tidy_vectors(context);
  return true;
}

inline bool holds(const stack_t& stack, u64 sp) {
  return sp - address_of(stack.ss_sp) - 1 < stack.ss_size;
}

inline bool is_on(const stack_t& stack, u64 sp) {
  return (stack.ss_flags & kAutoDisarm) == 0 && holds(stack, sp);
}

inline stack_t real_signal_stack(const Thread& thread) {
  return {pointer_to<void>(thread.slot() + kSlotSignalStack), 0, kSignalStackSize};
}

inline stack_t described(stack_t stack, u64 sp) {
  if (is_on(stack, sp)) stack.ss_flags |= SS_ONSTACK;
  if (stack.ss_size == 0) stack.ss_flags |= SS_DISABLE;
  return stack;
}

inline i64 set_alternate(stack_t& own, const stack_t& wanted, u64 sp) {
  if (is_on(own, sp)) return -EPERM;
  const int mode = wanted.ss_flags & ~kAutoDisarm;
  if (mode != 0 && mode != SS_ONSTACK && mode != SS_DISABLE) return -EINVAL;
  if (mode != SS_DISABLE && wanted.ss_size < 2048) return -ENOMEM;
  own = mode == SS_DISABLE ? stack_t{} : wanted;
  own.ss_flags = wanted.ss_flags & kAutoDisarm;
  return 0;
}

// The kernel restores only the legacy registers unless the trailer lies where it puts its own, and
// it keeps room after PKRU for state that the monitor never saves.
inline bool push_vectors(Thread& thread, Frame& frame, u64 to, u32 size) {
  u8* vectors = frame.context.vectors;
  const u32 magic = FP_XSTATE_MAGIC2;
  const _fpx_sw_bytes description{
      FP_XSTATE_MAGIC1, size + 4, anchor.vector_mask | kPkruState, size, {}};
  put_rights(vectors, frame.domain->rights);
  std::memcpy(vectors + kDescription, &description, sizeof description);
  const bool pushed = copy_out(thread, *frame.domain, to, vectors, the().pkru_offset + 8) &&
                      copy_out(thread, *frame.domain, to + size, &magic, sizeof magic);
  tidy_vectors(frame.context);
  return pushed;
}

// Starts a handler as the kernel would. The host returns from it with the kernel's sigreturn.
inline bool push_frame(Thread& thread, Frame& frame, const Action& action, const siginfo_t& info) {
  Context& context = frame.context;
  const Domain& domain = *frame.domain;
  stack_t& alternate = thread.alternate[domain.key];
  u64 sp = context.regs[REG_RSP] - kRedZone;
  const bool switches =
      (action.flags & SA_ONSTACK) != 0 && alternate.ss_size != 0 && !is_on(alternate, sp);
  if (switches) sp = address_of(alternate.ss_sp) + alternate.ss_size;
  const u32 state_size = std::max(thread.state_size, the().pkru_offset + 8);
  const u64 vectors = (sp - state_size - 4) & ~u64{63};
  sp = ((vectors - sizeof(SignalFrame)) & ~u64{15}) - 8;
  if ((switches || is_on(alternate, context.regs[REG_RSP])) && !holds(alternate, sp)) return false;

  SignalFrame out{};
  out.restorer = action.restorer;
  out.flags = 7;  // UC_FP_XSTATE, UC_SIGCONTEXT_SS, UC_STRICT_RESTORE_SS
  const stack_t shown = domain.is_host() ? real_signal_stack(thread) : described(alternate, 0);
  out.stack.ss_sp = shown.ss_sp;
  out.stack.ss_flags = shown.ss_flags;
  out.stack.ss_size = shown.ss_size;
  std::copy_n(context.regs, std::size(context.regs), out.machine.gregs);
  out.machine.gregs[REG_CSGSFS] = kUserCode | kUserData << 48;
  if (is_trap(info)) {
    out.machine.gregs[REG_ERR] = static_cast<greg_t>(thread.trap_details[0]);
    out.machine.gregs[REG_TRAPNO] = static_cast<greg_t>(thread.trap_details[1]);
    out.machine.gregs[REG_CR2] = static_cast<greg_t>(thread.trap_details[2]);
  }
  out.machine.fpregs = pointer_to<_libc_fpstate>(vectors);
  out.mask = thread.mask_after_wait.value_or(thread.mask);
  out.info = info;
  if (!push_vectors(thread, frame, vectors, state_size) ||
      !copy_out(thread, domain, sp, &out, sizeof out))
    return false;
  thread.mask_after_wait.reset();
  if ((alternate.ss_flags & kAutoDisarm) != 0) alternate = {};
  reset_vectors(context);
  context.regs[REG_RDI] = info.si_signo;
  context.regs[REG_RSI] = sp + offsetof(SignalFrame, info);
  context.regs[REG_RDX] = sp + offsetof(SignalFrame, flags);
  context.regs[REG_RAX] = 0;
  context.regs[REG_RSP] = sp;
  context.regs[REG_RIP] = context.regs[REG_RCX] = action.handler;
  context.regs[REG_EFL] = 0x202;
  thread.mask = handler_mask(thread.mask, action, info.si_signo);
  return true;
}

inline bool owns_signal(const Domain& domain, int number) {
  return number >= 1 && number < kSignals && domain.rules(the().signal_owner[number]);
}

// A domain neither blocks nor unblocks the signals of others.
inline u64 allowed_mask(const Domain& domain, u64 wanted, u64 now) {
  u64 own = domain.program ? ~u64{0} : kTraps;
  for (int number = 1; number < kSignals && !domain.program; ++number) {
    if (owns_signal(domain, number)) own |= signal_bit(number);
  }
  return ((wanted & own) | (now & ~own)) & ~kUnblockable;
}

// A domain's rt_sigreturn. It loads registers, and that is all.
inline void pop_frame(Thread& thread, Frame& frame) {
  Context& context = frame.context;
  SignalFrame in;
  bool sound = copy_in(thread, *frame.domain, &in, context.regs[REG_RSP] - 8, sizeof in);
  if (sound && in.machine.fpregs != nullptr) {
    sound = copy_in(thread, *frame.domain, context.vectors, address_of(in.machine.fpregs),
                    the().pkru_offset);
  }
  if (!sound) return frame.finish(Frame::End::fault, SIGSEGV);
  if (in.machine.fpregs == nullptr) reset_vectors(context);
  tidy_vectors(context);
  std::copy_n(in.machine.gregs, std::size(context.regs), context.regs);
  thread.mask = allowed_mask(*frame.domain, in.mask, thread.mask);
  set_alternate(thread.alternate[frame.domain->key], in.stack, context.regs[REG_RSP]);
}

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

inline void end_domain(Domain& domain, u64 id);

// A library's handler could make the code that it interrupted run again, through a filter. So it
// waits for a thread that is in its domain.
inline void defer(Domain& owner, const siginfo_t& info) {
  const Locked locked(big_lock());
  owner.deferred.add(info);
  for_each_thread([&owner](const Thread& thread) {
    const bool in_host = (thread.view->rights & no_access(0)) == 0;
    if ((thread.inside >> owner.key & 1) != 0 && !in_host) kick(thread.tid);
  });
}

inline void deliver_trap(Thread& thread, Frame& frame, const siginfo_t& info) {
  const Action action = take_action(&thread, *frame.domain, info.si_signo);
  const bool blocked = (thread.mask & signal_bit(info.si_signo)) != 0;
  if (action.handler > kIgnore && !blocked && push_frame(thread, frame, action, info)) return;
  if (frame.domain->is_host()) die_by(info.si_signo);
  frame.finish(Frame::End::fault, info.si_signo);
  frame.fault_address = address_of(info.si_addr);
}

// In place, if `frame` is the owner's.
inline void deliver(Thread& thread, Frame* frame, Domain& owner, siginfo_t info) {
  constexpr u64 kHarmless =
      signal_bit(SIGCHLD) | signal_bit(SIGCONT) | signal_bit(SIGURG) | signal_bit(SIGWINCH);
  const int number = info.si_signo;
  const u64 id = owner.id;
  const Action action = take_action(&thread, owner, number);
  if (action.handler <= kIgnore) {
    if (!owner.is_library()) return act_by_default(action, info);
    if (action.handler == kDefault && (signal_bit(number) & kHarmless) == 0) end_domain(owner, id);
    return;
  }
  if (frame != nullptr && frame->domain == &owner) {
    if (push_frame(thread, *frame, action, info)) return;
    siginfo_t no_room{};
    no_room.si_signo = SIGSEGV;
    no_room.si_code = SI_KERNEL;
    return deliver_trap(thread, *frame, no_room);
  }
  const u64 mask = std::exchange(thread.mask_after_wait, std::nullopt).value_or(thread.mask);
  thread.mask = handler_mask(thread.mask, action, number);
  Frame handler(owner, id);
  run_in(thread, handler, address_of(&call_handler), &info, sizeof info, action.handler);
  thread.mask = mask;
  if (handler.has_failed()) end_domain(owner, id);
}

inline void deliver_pending(Thread& thread, Frame& frame) {
  set_real_mask(thread, ~kTraps);
  const siginfo_t info = thread.signal;
  thread.pending = 0;
  if (is_kick(info)) return;
  Domain& owner = the().domains[the().signal_owner[info.si_signo]];
  if (owner.is_library() && !owner.rules(frame.domain->key)) return defer(owner, info);
  if (must_park(thread, owner, info)) return park(thread, owner, info);
  deliver(thread, &frame, owner, info);
}

inline void deliver_deferred(Thread& thread, Frame& frame) {
  Domain& owner = *frame.domain;
  siginfo_t info;
  if (!take_waiting(thread, owner, ~thread.mask, info)) return;
  if (owner.program) set_real_mask(thread, ~kTraps);
  deliver(thread, owner.program ? &frame : nullptr, owner, info);
}

}  // namespace privbox::monitor
