// SPDX-License-Identifier: MIT
// The kernel would dump a boxed thread's registers as they are in the twin. So where a signal's
// default action is a core dump, a hidden handler first makes the context native, and then lets the
// signal come again.
#pragma once

#include "signals.hpp"

namespace privbox::jit {

inline constexpr std::array kFaultSignals = {SIGILL, SIGBUS, SIGFPE, SIGSEGV};
inline constexpr std::array kOtherDumpingSignals = {SIGQUIT, SIGTRAP, SIGABRT,
                                                    SIGXCPU, SIGXFSZ, SIGSYS};

// Such a signal needs no system call to come again, which a seccomp filter might forbid.
inline bool comes_from_instruction(const siginfo_t& info) {
  return std::ranges::count(kFaultSignals, info.si_signo) != 0 && info.si_code > 0 &&
         info.si_code != SI_KERNEL && (info.si_signo != SIGBUS || info.si_code != BUS_MCEERR_AO);
}

inline void send_again(const siginfo_t& info) {
  const i64 pid = system_call(SYS_getpid);
  const i64 thread = system_call(SYS_gettid);
  const bool raised = info.si_code == SI_TKILL && info.si_pid == pid;
  if (raised ||
      system_call(SYS_rt_tgsigqueueinfo, pid, thread, info.si_signo, address_of(&info)) != 0) {
    system_call(SYS_tgkill, pid, thread, info.si_signo);
  }
}

inline void set_default_action(int signal) {
  const KernelAction by_default{};
  system_call(SYS_rt_sigaction, signal, address_of(&by_default), 0, 8);
}

inline void take_default_action(int signal) {
  const u64 bit = signal_bit(signal);
  set_default_action(signal);
  system_call(SYS_tgkill, system_call(SYS_getpid), system_call(SYS_gettid), signal);
  system_call(SYS_rt_sigprocmask, SIG_UNBLOCK, address_of(&bit), 0, 8);
}

// As install_core_handler sets it, it has no return address, and the kernel has put the default
// action back already. Else the program has found it, and takes it for the signal's old handler.
inline void before_core_dump(int signal, siginfo_t* info, void* raw_frame) {
  set_alignment_check(false);
  if (__builtin_return_address(0) != nullptr) return take_default_action(signal);
  const SignalFrame frame(info, raw_frame);
  if (!repeats_natively(signal, frame)) {
    if (make_native(signal, frame)) context.inside = false;
    if (!comes_from_instruction(*info)) send_again(*info);
  }
  // A call such as ppoll may have let it through for its own duration only.
  sigdelset(&frame.frame()->uc_sigmask, signal);
  // The kernel expects a handler to have returned.
  if (has_shadow_stack()) asm volatile("incsspq %0" : : "r"(u64{1}));
  asm volatile("mov %0, %%rsp; syscall" : : "r"(raw_frame), "a"(SYS_rt_sigreturn) : "memory");
  __builtin_unreachable();
}

inline void prepare_core_dumps(i64 pid) {
  core_handler = address_of(&before_core_dump);
  for (const int signal : kFaultSignals) dumping_signals |= signal_bit(signal);
  // A container's first process ignores these, unless it has a handler.
  if (pid != 1) {
    for (const int signal : kOtherDumpingSignals) dumping_signals |= signal_bit(signal);
  }
  for (u64 left = dumping_signals; left != 0; left &= left - 1) {
    const int signal = std::countr_zero(left) + 1;
    KernelAction action{};
    system_call(SYS_rt_sigaction, signal, 0, address_of(&action), 8);
    if (action.handler == 0) install_core_handler(signal);
  }
}

inline void remove_core_handlers() {
  for (u64 left = std::exchange(dumping_signals, 0); left != 0; left &= left - 1) {
    const int signal = std::countr_zero(left) + 1;
    KernelAction action{};
    system_call(SYS_rt_sigaction, signal, 0, address_of(&action), 8);
    if (is_core_handler(action.handler)) set_default_action(signal);
  }
}

}  // namespace privbox::jit
