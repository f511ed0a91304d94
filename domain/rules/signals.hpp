// SPDX-License-Identifier: MIT
// A domain's handlers, mask and signal stack are the monitor's records. The kernel sees none.
#pragma once

#include <sys/time.h>

#include "../monitor/signals.hpp"

namespace privbox::monitor {

inline i64 rule_sigaction(Call& call) {
  Action action;
  Action old;
  if (call[3] != sizeof action.mask) return -EINVAL;
  if (call[1] != 0 && !call.read(call[1], action)) return -EFAULT;
  const i64 result = set_action(&call.thread, call.domain(), call.integer(0),
                                call[1] != 0 ? &action : nullptr, old);
  return result == 0 && call[2] != 0 && !call.write(call[2], old) ? -EFAULT : result;
}

inline i64 rule_sigprocmask(Call& call) {
  Thread& thread = call.thread;
  const u64 old = thread.mask;
  u64 mask = 0;
  if (call[3] != sizeof mask) return -EINVAL;
  if (call[1] != 0) {
    if (!call.read(call[1], mask)) return -EFAULT;
    switch (call.integer(0)) {
      case SIG_BLOCK: mask |= old; break;
      case SIG_UNBLOCK: mask = old & ~mask; break;
      case SIG_SETMASK: break;
      default: return -EINVAL;
    }
    mask = allowed_mask(call.domain(), mask, old);
    // One that came before the block must be handled before it.
    if ((mask & ~old) != 0) set_real_mask(thread, (mask | old) & ~kTraps);
    if (thread.pending != 0) return kRestart;
    thread.mask = mask;
  }
  return call[2] != 0 && !call.write(call[2], old) ? -EFAULT : 0;
}

inline i64 rule_sigaltstack(Call& call) {
  stack_t& own = call.thread.alternate[call.domain().key];
  const u64 sp = call.frame.context.regs[REG_RSP];
  const stack_t now = described(own, sp);
  const u64 old[] = {address_of(now.ss_sp), word(now.ss_flags), now.ss_size};
  if (call[0] != 0) {
    stack_t wanted{};
    if (!call.read(call[0], wanted)) return -EFAULT;
    if (const i64 error = set_alternate(own, wanted, sp)) return error;
  }
  return call[1] != 0 && !call.write(call[1], old) ? -EFAULT : 0;
}

// A library can send its own signals within the process. To raise another, as abort does, fails
// the call into it.
inline i64 rule_library_kill(Call& call) {
  const int number = call.integer(call.number == SYS_tgkill ? 2 : 1);
  const i64 tid = call.number == SYS_kill ? 0 : call.integer(call.number == SYS_tgkill ? 1 : 0);
  const i64 pid = sys(SYS_getpid);
  if (number < 0 || number >= kSignals) return -EINVAL;
  if (call.number != SYS_tkill && call.integer(0) != pid) return -EPERM;
  Domain& owner = the().domains[the().signal_owner[number]];
  if (number == 0 || (owns_signal(call.domain(), number) && owner.actions[number].handler != 0)) {
    if (number == 0 || tid == call.thread.tid)
      return sys(SYS_tgkill, pid, tid != 0 ? tid : pid, number);
    // The thread that it names may be the host's.
    siginfo_t info{};
    info.si_signo = number;
    info.si_pid = static_cast<pid_t>(pid);
    defer(owner, info);
    return 0;
  }
  if (tid != call.thread.tid) return -EPERM;
  call.frame.finish(Frame::End::fault, number);
  return 0;
}

inline i64 rule_library_timer(Call& call) {
  if (call.number == SYS_setitimer && call.integer(0) != ITIMER_REAL) return -EPERM;
  return owns_signal(call.domain(), SIGALRM) ? call.impersonate() : -EPERM;
}

// A mask for the length of a wait could let in signals that the host has blocked.
template <int kMask>
i64 rule_without_mask(Call& call) {
  call[kMask] = 0;
  return call.impersonate();
}

// A process may queue itself a signal that looks like the kernel's report of a fault.
inline i64 rule_queue_signal(Call& call) {
  const int index = call.number == SYS_rt_sigqueueinfo ? 2 : 3;
  const i64 info = call.freeze(call[index], sizeof(siginfo_t));
  if (info < 0) return info;
  call[index] = info;
  return pointer_to<siginfo_t>(info)->si_code > 0 ? -EPERM : call.impersonate();
}

}  // namespace privbox::monitor
