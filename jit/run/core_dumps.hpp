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

// A bit for each signal that gets the handler. None while the process has no box.
constinit inline u64 dumping_signals = 0;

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

// The kernel has put the default action back already.
[[noreturn]] inline void before_core_dump(int signal, siginfo_t* info, void* raw_frame) {
  const SignalFrame frame(info, raw_frame);
  if (make_native(signal, frame)) context.inside = false;
  if (!comes_from_instruction(*info)) send_again(*info);
  // A call such as ppoll may have let it through for its own duration only.
  sigdelset(&frame.frame()->uc_sigmask, signal);
  asm volatile("mov %0, %%rsp; syscall" : : "r"(raw_frame), "a"(SYS_rt_sigreturn) : "memory");
  __builtin_unreachable();
}

template <class Function>
bool is_core_handler(Function handler) {
  return address_of(handler) == address_of(&before_core_dump);
}

// For a signal whose action is the default one.
inline void install_core_handler(int signal) {
  if (signal <= 0 || signal >= 64 || (dumping_signals >> signal & 1) == 0) return;
  constexpr u64 kHasRestorer = 0x04000000;  // required, though this handler needs none
  const KernelAction action{&before_core_dump,
                            SA_SIGINFO | SA_RESETHAND | SA_ONSTACK | kHasRestorer, 0, ~u64{0}};
  system_call(SYS_rt_sigaction, signal, address_of(&action), 0, 8);
}

inline void prepare_core_dumps(i64 pid) {
  for (const int signal : kFaultSignals) dumping_signals |= u64{1} << signal;
  // A container's first process ignores these, unless it has a handler.
  if (pid != 1) {
    for (const int signal : kOtherDumpingSignals) dumping_signals |= u64{1} << signal;
  }
  for (u64 left = dumping_signals; left != 0; left &= left - 1) {
    const int signal = std::countr_zero(left);
    KernelAction action{};
    system_call(SYS_rt_sigaction, signal, 0, address_of(&action), 8);
    if (action.handler == nullptr) install_core_handler(signal);
  }
}

inline void remove_core_handlers() {
  for (u64 left = std::exchange(dumping_signals, 0); left != 0; left &= left - 1) {
    const int signal = std::countr_zero(left);
    const KernelAction by_default{};
    KernelAction action{};
    system_call(SYS_rt_sigaction, signal, 0, address_of(&action), 8);
    if (is_core_handler(action.handler)) {
      system_call(SYS_rt_sigaction, signal, address_of(&by_default), 0, 8);
    }
  }
}

}  // namespace privbox::jit
