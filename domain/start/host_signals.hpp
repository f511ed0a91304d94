// SPDX-License-Identifier: MIT
// The host's handlers become the monitor's, and its threads get their rights by a signal.
#pragma once

#include <dirent.h>

#include "host_threads.hpp"

namespace privbox::monitor {

// Needs the lock. Every handler becomes the monitor's.
inline void take_signals(Domains& domains, Dispositions& dispositions) {
  for (int number = 1; number < kSignals; ++number) {
    Action now;
    system_call(SYS_rt_sigaction, number, 0, &now, sizeof now.mask);
    if (now.handler == address_of(label::signal_entry)) continue;
    domains.host().actions[number] = now;
    if (now.handler > kIgnore || is_trap_signal(number) || number == SIGPIPE)
      dispositions.tell_kernel(number, now);
  }
}

// How many threads have taken the host's new rights.
constinit inline std::atomic<u32> threads_updated = 0;

// glibc lets no thread block it.
inline constexpr int kGreeting = __SIGRTMIN + 1;

// Returns when each has been in take_foreign_signal, or is too slow.
inline void greet_other_threads() {
  threads_updated = 0;
  // The second round reaches those that were started during the first.
  u32 sent = 0;
  for (int round = 0; round < 2; ++round) {
    const Descriptor tasks(
        system_call(SYS_open, "/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    alignas(dirent64) char entries[kPage];
    for (i64 size;
         (size = system_call(SYS_getdents64, tasks.get(), entries, sizeof entries)) > 0;) {
      for (i64 at = 0; at < size;) {
        const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
        const i64 tid = std::strtol(entry->d_name, nullptr, 10);
        if (tid != 0 && tid != system_call(SYS_gettid) && kick(tid, kGreeting) == 0) ++sent;
        at += entry->d_reclen;
      }
    }
    const timespec moment{0, 100000};
    for (int waits = 0; threads_updated < sent && waits < 5000; ++waits) {
      system_call(SYS_nanosleep, &moment, 0);
    }
    threads_updated = sent;
  }
}

// Threads that are older than the keys have no rights to them. One that is too slow takes its
// rights at its first fault.
inline void update_other_threads(Lock& lock, Dispositions& dispositions) {
  {
    const Locked locked(lock);
    dispositions.tell_kernel(kGreeting, {.handler = kIgnore + 1, .flags = SA_RESTART});
  }
  greet_other_threads();
}

// Runs in the host. The kernel's frame is the only way to change the PKRU of interrupted code.
inline bool update_rights_in(ucontext_t& frame) {
  auto* vectors = reinterpret_cast<u8*>(frame.uc_mcontext.fpregs);
  const bool stale = peek<u32>(address_of(vectors) + anchor.pkru_offset) != anchor.host_rights;
  put_rights(vectors, anchor.host_rights);
  return stale;
}

// On a thread that has no slot, and so runs no domain. It starts with every right.
inline void take_foreign_signal(Monitor& monitor, int number, siginfo_t* info, ucontext_t* frame) {
  const bool stale = update_rights_in(*frame);
  const bool greeting = info->si_code == SI_QUEUE && info->si_errno == kKickMark;
  const bool retry = stale && number == SIGSEGV && info->si_code == SEGV_PKUERR;
  const bool for_host = is_trap(*info) || monitor.dispositions.owner_of(number).is_host();
  Action action;
  if (greeting && !is_kick(*info)) ++threads_updated;
  if (!greeting && !retry && for_host) {
    action = monitor.dispositions.take_action(nullptr, monitor.domains.host(), number);
    if (action.handler <= kIgnore) act_by_default(action, *info);
  }
  if (!greeting && !for_host)
    defer(monitor.lock, monitor.threads, monitor.dispositions.owner_of(number), *info);
  set_rights(anchor.host_rights);
  const BoxServices* box = box_services;
  if (greeting && box != nullptr) box->renew_thread(number, info, frame);
  if (action.handler > kIgnore) {
    const u64 mask = handler_mask(mask_of(*frame), action, number);
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
    pointer_to<void(int, siginfo_t*, void*)>(action.handler)(number, info, frame);
  }
  // The return would otherwise put back the signal stack of before the thread had a slot.
  if (host_thread == nullptr) return;
  const stack_t own = std::exchange(frame->uc_stack, real_signal_stack(*host_thread));
  if ((own.ss_flags & kAutoDisarm) != 0) rearm(own);
}

}  // namespace privbox::monitor
