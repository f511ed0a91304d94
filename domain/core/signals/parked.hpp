// SPDX-License-Identifier: MIT
// The monitor needs the signals of faults, so the kernel never blocks them. When a confined program
// blocks one and somebody sends it, it waits here: with its thread, or with the whole domain.
#pragma once

#include "kick.hpp"

namespace privbox::monitor {

// The child of a vfork shares the domain, but is another process.
inline bool is_vfork_child(const Thread& thread) { return thread.vfork_actions != nullptr; }

inline bool must_park(const Thread& thread, const Domain& domain, const siginfo_t& info) {
  return domain.program && (thread.mask & kTraps & signal_bit(info.si_signo)) != 0;
}

inline void park(Thread& thread, Domain& domain, const siginfo_t& info) {
  if (info.si_code == SI_TKILL || is_vfork_child(thread)) return thread.parked.add(info);
  const Locked locked(big_lock());
  domain.deferred.add(info);
  bool woken = false;
  for_each_thread([&](const Thread& other) {
    const bool takes_it = ((~other.mask | other.awaited) & signal_bit(info.si_signo)) != 0;
    if (!woken && takes_it) woken = kick(other.tid) == 0;
  });
}

inline u64 waiting_for(const Thread& thread, const Domain& domain) {
  return thread.parked.set | (is_vfork_child(thread) ? 0 : domain.deferred.set.load());
}

inline bool take_waiting(Thread& thread, Domain& domain, u64 wanted, siginfo_t& info) {
  if (thread.parked.take(wanted, info)) return true;
  const Locked locked(big_lock());
  return !is_vfork_child(thread) && domain.deferred.take(wanted, info);
}

// Needs the lock.
inline void discard_parked(const Thread& caller, Domain& domain, int number) {
  if (!is_vfork_child(caller)) domain.deferred.set &= ~signal_bit(number);
  for_each_thread([&](Thread& thread) {
    const bool same_process = !is_vfork_child(caller) && !is_vfork_child(thread);
    if (same_process || &thread == &caller) thread.parked.set &= ~signal_bit(number);
  });
}

// For an exec, which keeps the kernel's mask and pending signals. No copy may follow.
inline void return_parked_to_kernel(Thread& thread, Domain& domain) {
  const u64 blocked = thread.mask & kTraps;
  if (blocked == 0) return;
  system_call(SYS_rt_sigprocmask, SIG_BLOCK, &blocked, 0, sizeof blocked);
  thread.real_mask = kUnknownMask;
  for (siginfo_t info; take_waiting(thread, domain, blocked, info);) {
    send_to_thread(system_call(SYS_gettid), info);
  }
}

}  // namespace privbox::monitor
