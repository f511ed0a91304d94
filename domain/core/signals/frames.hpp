// SPDX-License-Identifier: MIT
// A handler's frame in its own domain's memory. No PKRU is ever taken from one.
#pragma once

#include "dispositions.hpp"
#include "stacks.hpp"

namespace privbox::monitor {

inline constexpr u64 kUserCode = 0x33;

inline constexpr u64 kUserData = 0x2b;

inline constexpr u64 kDescription = Context::kHeader - sizeof(_fpx_sw_bytes);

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

inline void put_rights(u8* vectors, u32 rights) {
  *reinterpret_cast<u64*>(vectors + Context::kHeader) |= kPkruState;
  std::memcpy(vectors + anchor.pkru_offset, &rights, sizeof rights);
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

// The kernel restores only the legacy registers unless the trailer lies where it puts its own, and
// it keeps room after PKRU for state that the monitor never saves.
inline bool push_vectors(Thread& thread, Frame& frame, u64 to, u32 size) {
  u8* vectors = frame.context.vectors;
  const u32 magic = FP_XSTATE_MAGIC2;
  const _fpx_sw_bytes description{
      FP_XSTATE_MAGIC1, size + 4, anchor.vector_mask | kPkruState, size, {}};
  put_rights(vectors, frame.domain->rights);
  std::memcpy(vectors + kDescription, &description, sizeof description);
  const bool pushed = copy_out(thread, *frame.domain, to, vectors, anchor.pkru_offset + 8) &&
                      copy_out(thread, *frame.domain, to + size, &magic, sizeof magic);
  tidy_vectors(frame.context);
  return pushed;
}

// Runs in the host, whose sigreturn is the kernel's and would not arm a stack with SS_AUTODISARM
// again. The frame still lies on it, so no signal may come before that return.
inline void rearm(const stack_t& stack) {
  const u64 all = ~u64{0};
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, 0, sizeof all);
  sigaltstack(&stack, nullptr);
}

// Stands in for such a handler. The fourth argument's register is taken.
inline void run_and_rearm(int number, siginfo_t* info, void* frame, u64, u64 handler,
                          const stack_t* stack) {
  pointer_to<void(int, siginfo_t*, void*)>(handler)(number, info, frame);
  rearm(*stack);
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
  const u32 state_size = std::max(thread.state_size, anchor.pkru_offset + 8);
  const u64 vectors = (sp - state_size - 4) & ~u64{63};
  sp = ((vectors - sizeof(SignalFrame)) & ~u64{15}) - 8;
  if ((switches || is_on(alternate, context.regs[REG_RSP])) && !is_within(alternate, sp))
    return false;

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
  const bool rearms = domain.is_host() && (alternate.ss_flags & kAutoDisarm) != 0;
  const stack_t disarmed = described(alternate, 0);
  if (rearms) std::memcpy(out.machine.__reserved1, &disarmed, sizeof disarmed);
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
  if (rearms) {
    context.regs[REG_R8] = action.handler;
    context.regs[REG_R9] = sp + offsetof(SignalFrame, machine.__reserved1);
  }
  context.regs[REG_RIP] = context.regs[REG_RCX] =
      rearms ? address_of(&run_and_rearm) : action.handler;
  context.regs[REG_EFL] = kPlainFlags;
  thread.mask = handler_mask(thread.mask, action, info.si_signo);
  return true;
}

// A domain's rt_sigreturn. It loads registers, and that is all.
inline void pop_frame(Dispositions& dispositions, Thread& thread, Frame& frame) {
  Context& context = frame.context;
  SignalFrame in;
  bool sound = copy_in(thread, *frame.domain, &in, context.regs[REG_RSP] - 8, sizeof in);
  if (sound && in.machine.fpregs != nullptr) {
    sound = copy_in(thread, *frame.domain, context.vectors, address_of(in.machine.fpregs),
                    anchor.pkru_offset);
  }
  if (!sound) return frame.finish(Frame::End::fault, SIGSEGV);
  if (in.machine.fpregs == nullptr) reset_vectors(context);
  tidy_vectors(context);
  std::copy_n(in.machine.gregs, std::size(context.regs), context.regs);
  thread.mask = dispositions.allowed_mask(*frame.domain, in.mask, thread.mask);
  set_alternate(thread.alternate[frame.domain->key], in.stack, context.regs[REG_RSP]);
}

}  // namespace privbox::monitor
