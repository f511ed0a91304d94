// SPDX-License-Identifier: MIT
// A domain's handlers, mask and signal stack are the monitor's records. The kernel sees none.
#pragma once

#include <sys/time.h>

#include "../core/signals/frames.hpp"
#include "confined/log.hpp"

namespace privbox::monitor {

inline i64 rule_sigaction(Call& call) {
  Action action;
  Action old;
  if (call[3] != sizeof action.mask) return -EINVAL;
  if (call[1] != 0 && !call.read(call[1], action)) return -EFAULT;
  const i64 result = call.monitor.dispositions.set_action(
      &call.thread, call.domain(), call.integer(0), call[1] != 0 ? &action : nullptr, old);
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
    mask = call.monitor.dispositions.allowed_mask(call.domain(), mask, old);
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
  const i64 pid = system_call(SYS_getpid);
  if (number < 0 || number >= kSignals) return -EINVAL;
  if (call.number != SYS_tkill && call.integer(0) != pid) return -EPERM;
  Domain& owner = call.monitor.dispositions.owner_of(number);
  if (number == 0 || (call.monitor.dispositions.owns_signal(call.domain(), number) &&
                      owner.actions[number].handler != 0)) {
    if (number == 0 || tid == call.thread.tid)
      return system_call(SYS_tgkill, pid, tid != 0 ? tid : pid, number);
    // The thread that it names may be the host's.
    siginfo_t info{};
    info.si_signo = number;
    info.si_pid = static_cast<pid_t>(pid);
    defer(call.monitor.lock, call.monitor.threads, owner, info);
    return 0;
  }
  if (tid != call.thread.tid) return -EPERM;
  call.frame.finish(Frame::End::fault, number);
  return 0;
}

inline i64 rule_library_timer(Call& call) {
  if (call.number == SYS_setitimer && call.integer(0) != ITIMER_REAL) return -EPERM;
  return call.monitor.dispositions.owns_signal(call.domain(), SIGALRM) ? call.impersonate()
                                                                       : -EPERM;
}

// The handler that ends a wait runs under the wait's mask, of which a library chooses only the part
// for its own signals.
template <int kMask, i64 (*kWait)(Call&) = &rule_pass>
i64 rule_with_mask(Call& call) {
  Thread& thread = call.thread;
  const bool by_pointer = call.number == SYS_pselect6;
  std::array<u64, 2> given{call[kMask], by_pointer ? 0 : call[(kMask + 1) % 6]};
  if (by_pointer && call[kMask] != 0 && !call.read(call[kMask], given)) return -EFAULT;
  u64 mask = 0;
  if (given[0] == 0 && call.number != SYS_rt_sigsuspend) {
    call[kMask] = 0;
    return kWait(call);
  }
  if (given[1] != sizeof mask) return -EINVAL;
  if (!call.read(given[0], mask)) return -EFAULT;
  mask = call.monitor.dispositions.allowed_mask(call.domain(), mask, thread.mask);
  if (call.domain().is_library()) {
    const u64 real = mask & ~kTraps;
    i64 staged = call.stage(&real, sizeof real);
    given[0] = staged;
    if (by_pointer && staged >= 0) staged = call.stage(&given, sizeof given);
    if (staged < 0) return staged;
    call[kMask] = staged;
  }
  const auto has_parked = [&] { return (waiting_for(thread, call.domain()) & ~mask) != 0; };
  if (thread.pending != 0) return kRestart;
  const i64 result = has_parked() ? -EINTR : kWait(call);
  const bool let_in = thread.pending != 0 && (signal_bit(thread.signal.si_signo) & mask) == 0;
  if (result == -EINTR && (let_in || has_parked())) call.frame.wait_mask = mask;
  return result;
}

inline i64 rule_sigpending(Call& call) {
  u64 set = 0;
  if (call[1] != sizeof set) return call.impersonate();
  system_call(SYS_rt_sigpending, &set, sizeof set);
  set = (set | waiting_for(call.thread, call.domain())) & call.thread.mask;
  return call.write(call[0], set) ? 0 : -EFAULT;
}

// The signals of faults come to the monitor, which parks them and makes the call again.
inline i64 rule_sigtimedwait(Call& call) {
  u64 set = 0;
  if (call[3] != sizeof set) return -EINVAL;
  if (!call.read(call[0], set)) return -EFAULT;
  const u64 others = set & ~kTraps;
  call[0] = call.stage(&others, sizeof others);
  call.thread.awaited = set;
  siginfo_t info;
  const bool parked = take_waiting(call.monitor.lock, call.thread, call.domain(), set, info);
  const i64 result = parked ? info.si_signo : call.impersonate();
  call.thread.awaited = 0;
  return parked && call[1] != 0 && !call.write(call[1], info) ? -EFAULT : result;
}

// It cannot show what is parked. A set with all those signals is a wildcard that means none of
// them.
inline i64 rule_signalfd(Call& call) {
  u64 set = 0;
  if (!call.read(call[1], set) || (set & kTraps) == 0 || (set & kTraps) == kTraps)
    return call.impersonate();
  report_once(call.monitor.confinement, "a signalfd for the signal of a fault. Use sigwaitinfo.");
  return -EINVAL;
}

// A process may queue itself a signal that looks like the kernel's report of a fault.
inline i64 rule_queue_signal(Call& call) {
  const int index = call.number == SYS_rt_tgsigqueueinfo ? 3 : 2;
  const int number = call.integer(index - 1);
  if (call[index] == 0 || number < 1 || number >= kSignals || !is_trap_signal(number))
    return call.impersonate();
  const i64 info = call.freeze(call[index], sizeof(siginfo_t));
  if (info < 0) return info;
  call[index] = info;
  return pointer_to<siginfo_t>(info)->si_code > 0 ? -EPERM : call.impersonate();
}

}  // namespace privbox::monitor
