// SPDX-License-Identifier: MIT
// Who owns each signal, and what it wants done. The kernel delivers every handled signal to the
// monitor, which passes it on to that one domain.
#pragma once

#include <sys/time.h>

#include "../access.hpp"
#include "../domains.hpp"
#include "parked.hpp"

namespace privbox::monitor {

class Dispositions {
 public:
  Dispositions(Lock& lock, Threads& threads, Domains& domains)
      : lock_(lock), threads_(threads), domains_(domains) {}

  Domain& owner_of(int number) { return domains_.at(owners_[number]); }

  // Without SA_ONSTACK the kernel would write its frame wherever a domain points rsp, with all
  // keys.
  i64 tell_kernel(int number, const Action& action) {
    // What a library asks must not end the process or change how it reaps its children.
    const bool of_library = owner_of(number).is_library();
    Action real{
        action.handler,
        action.flags & (of_library ? SA_RESTART : SA_NOCLDSTOP | SA_NOCLDWAIT | SA_RESTART)};
    if (is_trap_signal(number) && !anchor.confines) real.flags = 0;
    if (is_trap_signal(number) && anchor.confines && action.handler <= kIgnore)
      real.flags = SA_RESTART;
    const bool could_end_host = number == SIGPIPE && action.handler == kDefault && !anchor.confines;
    if (action.handler > kIgnore || is_trap_signal(number) || of_library || could_end_host) {
      real = {address_of(label::signal_entry), real.flags | SA_SIGINFO | SA_ONSTACK | kHasRestorer,
              anchor.restorer, ~u64{0}};
    }
    return system_call(SYS_rt_sigaction, number, &real, 0, sizeof real.mask);
  }

  // A signal has one owner, whose ancestors can take it away. Each domain handles its own faults.
  i64 set_action(const Thread* thread, Domain& domain, int number, const Action* action,
                 Action& old) {
    if (number < 1 || number >= kSignals) return -EINVAL;
    const Locked locked(lock_);
    Action& own = actions_of(thread, domain)[number];
    old = own;
    if (action == nullptr) return 0;
    if ((signal_bit(number) & kUnblockable) != 0) return -EINVAL;
    const Domain& owner = owner_of(number);
    const bool stays_private = domain.is_library() && (domain.ownable & signal_bit(number)) == 0;
    if (!stays_private && !domain.rules(owner.key) && owner.actions[number].handler != kDefault) {
      return -EBUSY;
    }
    own = {action->handler, action->flags & kKnownFlags, action->restorer,
           action->mask & ~kUnblockable};
    if (domain.program && own.handler == kIgnore) discard_parked(threads_, *thread, domain, number);
    if (stays_private) return 0;
    owners_[number] = domain.key;
    return tell_kernel(number, own);
  }

  // The action to run now, which SA_RESETHAND uses up.
  Action take_action(const Thread* thread, Domain& domain, int number) {
    const Locked locked(lock_);
    Action& own = actions_of(thread, domain)[number];
    const Action action = own;
    if (action.handler > kIgnore && (action.flags & SA_RESETHAND) != 0) {
      own.handler = kDefault;
      if (owners_[number] == domain.key) tell_kernel(number, own);
    }
    return action;
  }

  bool owns_signal(const Domain& domain, int number) {
    return number >= 1 && number < kSignals && domain.rules(owners_[number]);
  }

  // A domain neither blocks nor unblocks the signals of others.
  u64 allowed_mask(const Domain& domain, u64 wanted, u64 now) {
    u64 own = domain.program ? ~u64{0} : kTraps;
    for (int number = 1; number < kSignals && !domain.program; ++number) {
      if (owns_signal(domain, number)) own |= signal_bit(number);
    }
    return ((wanted & own) | (now & ~own)) & ~kUnblockable;
  }

  // Needs the lock. The signals of these keys go back to the host. What their owner has left on its
  // way would end the host.
  void take_back(u32 family) {
    for (int number = 1; number < kSignals; ++number) {
      if ((family >> owners_[number] & 1) == 0) continue;
      const itimerval never{};
      if (number == SIGALRM) system_call(SYS_setitimer, ITIMER_REAL, &never, 0);
      owners_[number] = 0;
      if (number != SIGCHLD) tell_kernel(number, {kIgnore});
      tell_kernel(number, domains_.host().actions[number]);
    }
  }

  // A confined program owns every signal, and ignores what it would after an exec.
  void give_all_to(Domain& program, u64 ignored) {
    for (int number = 1; number < kSignals; ++number) {
      const bool ignores = (ignored & signal_bit(number)) != 0;
      program.actions[number].handler = ignores ? kIgnore : domains_.host().actions[number].handler;
      owners_[number] = program.key;
    }
  }

 private:
  Lock& lock_;
  Threads& threads_;
  Domains& domains_;
  std::atomic<u8> owners_[kSignals] = {};  // their keys
};

// For a signal that reached the monitor although its owner has no handler.
inline void act_by_default(const Action& action, const siginfo_t& info) {
  if (action.handler == kIgnore && !is_trap(info)) return;
  if (is_trap_signal(info.si_signo) || info.si_signo == SIGPIPE) die_by(info.si_signo);
  send_to_thread(system_call(SYS_gettid), info);
}

}  // namespace privbox::monitor
