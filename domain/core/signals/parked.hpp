// SPDX-License-Identifier: MIT
// Signals that wait in the monitor. It needs those of faults, so the kernel never blocks them. When
// a confined program blocks one and somebody sends it, it is parked: with its thread, or with the
// whole domain. A library's signal is deferred until a thread is in its domain.
#pragma once

#include "../threads.hpp"
#include "kick.hpp"

namespace privbox::monitor {

inline bool must_park(const Thread& thread, const Domain& domain, const siginfo_t& info) {
  return domain.program && (thread.mask & kTraps & signal_bit(info.si_signo)) != 0;
}

inline void park(Lock& lock, Threads& threads, Thread& thread, Domain& domain,
                 const siginfo_t& info) {
  if (info.si_code == SI_TKILL || is_vfork_child(thread)) return thread.parked.add(info);
  const Locked locked(lock);
  domain.deferred.add(info);
  bool woken = false;
  threads.for_each([&](const Thread& other) {
    const bool takes_it = ((~other.mask | other.awaited) & signal_bit(info.si_signo)) != 0;
    if (!woken && takes_it) woken = kick(other.tid) == 0;
  });
}

inline u64 waiting_for(const Thread& thread, const Domain& domain) {
  return thread.parked.set | (is_vfork_child(thread) ? 0 : domain.deferred.set.load());
}

inline bool take_waiting(Lock& lock, Thread& thread, Domain& domain, u64 wanted, siginfo_t& info) {
  if (thread.parked.take(wanted, info)) return true;
  const Locked locked(lock);
  return !is_vfork_child(thread) && domain.deferred.take(wanted, info);
}

// Needs the lock.
inline void discard_parked(Threads& threads, const Thread& caller, Domain& domain, int number) {
  if (!is_vfork_child(caller)) domain.deferred.set &= ~signal_bit(number);
  threads.for_each([&](Thread& thread) {
    const bool same_process = !is_vfork_child(caller) && !is_vfork_child(thread);
    if (same_process || &thread == &caller) thread.parked.set &= ~signal_bit(number);
  });
}

// For an exec, which keeps the kernel's mask and pending signals. No copy may follow.
inline void return_parked_to_kernel(Lock& lock, Thread& thread, Domain& domain) {
  const u64 blocked = thread.mask & kTraps;
  if (blocked == 0) return;
  system_call(SYS_rt_sigprocmask, SIG_BLOCK, &blocked, 0, sizeof blocked);
  thread.real_mask = kUnknownMask;
  for (siginfo_t info; take_waiting(lock, thread, domain, blocked, info);) {
    send_to_thread(system_call(SYS_gettid), info);
  }
}

// A library's handler could make the code that it interrupted run again, through a filter. So it
// waits for a thread that is in its domain.
inline void defer(Lock& lock, Threads& threads, Domain& owner, const siginfo_t& info) {
  const Locked locked(lock);
  owner.deferred.add(info);
  threads.for_each([&owner](const Thread& thread) {
    const bool in_host = (thread.view->rights & no_access(0)) == 0;
    if ((thread.inside >> owner.key & 1) != 0 && !in_host) kick(thread.tid);
  });
}

}  // namespace privbox::monitor
