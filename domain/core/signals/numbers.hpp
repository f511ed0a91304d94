// SPDX-License-Identifier: MIT
// Signals' numbers and actions, as the kernel has them.
#pragma once

#include <csignal>

#include "../../../base/box_and_domains.hpp"
#include "../keys.hpp"

namespace privbox::monitor {

inline constexpr int kSignals = 65;

inline constexpr u64 kDefault = 0;
inline constexpr u64 kIgnore = 1;
inline constexpr u64 kHasRestorer = 0x04000000;
inline constexpr u64 kExposeTagBits = 0x800;
inline constexpr u64 kKnownFlags = SA_NOCLDSTOP | SA_NOCLDWAIT | SA_SIGINFO | SA_ONSTACK |
                                   SA_RESTART | SA_NODEFER | SA_RESETHAND | kExposeTagBits |
                                   kHasRestorer;
inline constexpr int kAutoDisarm = INT32_MIN;  // SS_AUTODISARM
inline constexpr int kUserDispatch = 2;        // si_code

constexpr u64 signal_bit(int number) { return u64{1} << (number - 1); }

// The kernel ends a process that has one of these blocked when it occurs.
inline constexpr u64 kTraps = signal_bit(SIGSEGV) | signal_bit(SIGBUS) | signal_bit(SIGILL) |
                              signal_bit(SIGFPE) | signal_bit(SIGTRAP) | signal_bit(SIGSYS);

inline constexpr u64 kUnblockable = signal_bit(SIGKILL) | signal_bit(SIGSTOP);

inline bool is_trap_signal(int number) { return (signal_bit(number) & kTraps) != 0; }

inline bool is_trap(const siginfo_t& info) {
  return is_trap_signal(info.si_signo) && info.si_code > 0;
}

using Action = KernelAction;

// Signals that wait in the monitor, one of each number.
template <int kCount>
struct Waiting {
  std::atomic<u64> set;
  siginfo_t info[kCount];

  void add(const siginfo_t& signal) {
    const u64 bit = u64{1} << (signal.si_signo - 1);
    if ((set & bit) == 0) info[signal.si_signo] = signal;
    set |= bit;
  }

  // Takes the lowest of those `wanted`, if there is one.
  bool take(u64 wanted, siginfo_t& signal) {
    const u64 due = set & wanted;
    if (due == 0) return false;
    signal = info[__builtin_ctzll(due) + 1];
    set &= ~(due & -due);
    return true;
  }
};

inline u64 handler_mask(u64 mask, const Action& action, int number) {
  return mask | action.mask | ((action.flags & SA_NODEFER) != 0 ? 0 : signal_bit(number));
}

[[noreturn]] inline void die_by(int number) {
  const Action standard;
  const u64 bit = signal_bit(number);
  system_call(SYS_rt_sigaction, number, &standard, 0, sizeof bit);
  system_call(SYS_rt_sigprocmask, SIG_UNBLOCK, &bit, 0, sizeof bit);
  system_call(SYS_tkill, system_call(SYS_gettid), number);
  give_up("a fatal signal did not end the process");
}

}  // namespace privbox::monitor
