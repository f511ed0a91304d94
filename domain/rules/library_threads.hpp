// SPDX-License-Identifier: MIT
// A library's thread is a thread of the host that calls into the domain, so that the host's filters
// and handlers can run on it.
#pragma once

#include "clone.hpp"

namespace privbox::monitor {

struct Birth {
  Call& call;
  std::atomic<i32> tid = 0;

  void announce(i32 result) {
    const u64 address = address_of(&tid);
    tid = result;
    system_call(SYS_futex, address, FUTEX_WAKE_PRIVATE, 1);
  }
};

inline void run_thread(Monitor& monitor, Thread& thread, Birth& birth) {
  Domain& domain = birth.call.domain();
  Frame frame(domain, birth.call.frame.id);
  frame.own_thread = true;
  prepare_child(birth.call, frame);
  thread.inside |= 1U << domain.key;
  write_tid(thread, birth.call, ~u64{0}, thread.tid);
  birth.announce(thread.tid);
  monitor.upcalls.serve(monitor, thread, frame);
  announce_exit(thread, frame);
  thread.inside = 0;
  if (frame.has_failed()) monitor.domains.end_family(domain, frame.id);
}

inline i64 rule_library_clone(Call& call) {
  if ((call[0] & ~(kEmulatedFlags | CLONE_SYSVSEM)) != kThreadFlags) return -EPERM;
  if (std::exchange(call.frame.skip_clone, false)) {
    Seat& seat = call.domain().seats[call.thread.index];
    seat.borrowed = {call.frame.context.regs[REG_RIP], call[1], call[4], call[3]};
    seat.fs = call[4];
    write_tid(call.thread, call, CLONE_PARENT_SETTID, call.thread.tid);
    return call.thread.tid;
  }
  Birth birth{call};
  Frame host(call.monitor.domains.host(), 0);
  call.monitor.upcalls.run_in(call.monitor, call.thread, host,
                              address_of(call.monitor.upcalls.spawn_thread), nullptr, 0,
                              address_of(&birth));
  if (host.end != Frame::End::returned || host.value != 0) return -EAGAIN;
  while (birth.tid == 0) system_call(SYS_futex, &birth.tid, FUTEX_WAIT_PRIVATE, 0, 0);
  return birth.tid;
}

}  // namespace privbox::monitor
