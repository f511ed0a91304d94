// SPDX-License-Identifier: MIT
// Which back end a thread may use, and which makes a given group.
#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "../base/host.hpp"
#include "calls.hpp"
#include "relaxed.hpp"
#include "settings.hpp"
#include "uring.hpp"

namespace privbox::batch::core {

inline bool has_filter() {
  const base::Filter filter = base::seccomp_filter();
  if (filter != base::Filter::unknown) return filter == base::Filter::present;
  return system_call(SYS_prctl, PR_GET_SECCOMP) > 0;
}

// A filter may kill whoever tries, so a child goes first. It sends no signal when it ends.
inline Failure try_uring_in_child() {
  const i64 child = system_call(SYS_clone);
  if (child == 0) {
    const u64 all = ~u64{0};  // A blocked SIGSYS kills, whatever the program's handler.
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, address_of(&all), 0, sizeof all);
    system_call(SYS_prctl, PR_SET_DUMPABLE, 0);
    Ring ring;
    Transfer nothing{.fd = -1, .size = 0, .data = nullptr, .result = 0};
    end_process(!ring.open() && ring.transfer(Direction::send, {&nothing, 1}) == 1 ? 0 : 1);
  }
  int status = -1;
  while (child > 0 && system_call(SYS_wait4, child, address_of(&status), __WALL) == -EINTR) {
  }
  return status == 0 ? Failure{} : fail(EPERM, "a seccomp filter forbids io_uring");
}

inline Failure check_filter(Choice choice) {
  if (!has_filter()) return {};
  if (choice == Choice::uring) return try_uring_in_child();
  return fail(EPERM, "there is a seccomp filter, which io_uring would bypass or be killed by");
}

inline void report_failure(Choice choice, const Failure& failure,
                           const char* program = program_invocation_name) {
  complain("cannot batch ", Clipped{program, 300}, " with PRIVBOX_BATCH=", name_of(choice), ": ",
           failure.reason.data(), ".\n  ",
           choice == Choice::uring ? "PRIVBOX_BATCH=auto uses ordinary calls there."
                                   : "PRIVBOX_BATCH=off runs it unbatched.");
}

inline bool in_ring_0() {
  u32 selector = 0;
  asm volatile("mov %%cs, %0" : "=r"(selector));
  return (selector & 3) == 0;
}

// Set once the program has, or is about to have, a filter of its own.
constinit inline Relaxed<bool> expects_filter;

// Of any thread, for the stats line.
constinit inline Relaxed<Choice> last_back_end;

// One thread's.
class BackEnd {
 public:
  // Fails only if `uring` was demanded.
  Failure open(Choice choice) {
    choice_ = choice;
    Failure failure;
    if (may_use_ring() && !ring_.works()) {
      failure = check_filter(choice);
      if (!failure) failure = ring_.open();
    }
    if (failure && choice == Choice::uring) return failure;
    last_back_end = current();
    return {};
  }

  void close() { may_use_ring() ? ring_.close() : ring_.forget(); }

  void forget() { ring_.forget(); }

  // Through the gate a call has no crossing to save, and stays visible to strace and audit.
  Choice current() const {
    const bool by_ring =
        ring_.works() && may_use_ring() && (choice_ == Choice::uring || !in_ring_0());
    return by_ring ? Choice::uring : Choice::calls;
  }

  // A lone transfer is cheaper as a call, unless a test wants to see the ring make it.
  void transfer(Direction direction, std::span<Transfer> group, bool even_one) {
    if (group.empty()) return;
    const Choice chosen = current();
    if (last_back_end != chosen) last_back_end = chosen;
    const bool by_ring = chosen == Choice::uring && (even_one || group.size() > 1);
    transfer_by_calls(direction, group.subspan(by_ring ? ring_.transfer(direction, group) : 0));
  }

 private:
  bool may_use_ring() const {
    return choice_ == Choice::uring || (choice_ == Choice::automatic && !expects_filter);
  }

  Choice choice_ = Choice::calls;
  Ring ring_;
};

}  // namespace privbox::batch::core

namespace privbox::batch {

// Why `choice` would not give this thread a ring. For a command: the end of a ring can interrupt
// one later wait of the thread that made it.
inline base::Failure why_no_uring(core::Choice choice = core::Choice::automatic) {
  if (const base::Failure failure = core::check_filter(choice)) return failure;
  core::Ring ring;
  const base::Failure failure = ring.open();
  ring.close();
  return failure;
}

}  // namespace privbox::batch
