// SPDX-License-Identifier: MIT
// A confined program's threads and forks.
#pragma once

#include "../clone.hpp"
#include "log.hpp"

namespace privbox::monitor {

// A confined program is all that its process runs, so its end is the process's.
[[noreturn]] inline void end_program(Thread& thread, const Frame& frame) {
  if (frame.end == Frame::End::fault) die_by(static_cast<int>(frame.value));
  if (frame.end != Frame::End::thread_exit) system_call(SYS_exit_group, frame.value);
  announce_exit(thread, frame);
  set_real_mask(thread, ~u64{0});
  for (;;) system_call(SYS_exit, frame.value);
}

[[noreturn]] inline void run_program_thread(Thread* thread, Monitor& monitor) {
  if (monitor.interceptor.arm(*thread) != 0)
    give_up("it cannot intercept the system calls of a new thread");
  thread->frame = nullptr;
  monitor.upcalls.serve(monitor, *thread, thread->base);
  end_program(*thread, thread->base);
}

// The kernel frees a thread's slot, by clearing its tid. At an exec it would lack the key for that,
// so the parent of a vfork does it.
inline i64 clone_into(Monitor& monitor, Thread& child, u64 flags) {
  const bool waits = (flags & CLONE_VFORK) != 0;
  flags |= CLONE_SETTLS | CLONE_PARENT_SETTID | (waits ? 0 : CLONE_CHILD_CLEARTID);
  i64 result = SYS_clone;
  register u64 r10 asm("r10") = address_of(&child.tid);
  register u64 r8 asm("r8") = child.slot() + kSlotFs;
  register Thread* r9 asm("r9") = &child;
  register Monitor* r12 asm("r12") = &monitor;
  asm volatile(
      "syscall\n"
      "nopl %c[mark](%%rax)\n"
      "test %%rax, %%rax\n"
      "jnz 1f\n"
      "mov %%r9, %%rdi\n"
      "mov %%r12, %%rsi\n"
      "call *%%rbx\n"
      "1:"
      : "+a"(result)
      : "D"(flags), "S"(child.slot() + kSlotStackTop), "d"(&child.tid), "r"(r10), "r"(r8), "r"(r9),
        "r"(r12), "b"(&run_program_thread), [mark] "i"(kOwnCallMark)
      : "rcx", "r11", "cc", "memory");
  if (result < 0 || waits) child.tid = 0;
  return result;
}

inline i64 fork_program(Call& call) {
  i64 pid = 0;
  {
    const Locked locked(call.monitor.lock);
    pid = system_call(SYS_clone, call[0] & CSIGNAL, 0, 0, 0, 0);
  }
  if (pid == 0) {
    adopt_fork(call.monitor, &call.thread);
    if (const Action* own = std::exchange(call.thread.vfork_actions, nullptr)) {
      std::copy_n(own, kSignals, call.domain().actions);
      call.monitor.confinement.log_descriptor = call.thread.vfork_log;
    }
    call.thread.parked.set = call.domain().deferred.set = 0;
    prepare_child(call, call.frame);
  }
  set_real_mask(call.thread, ~kTraps);
  if (pid == 0) write_tid(call.thread, call, CLONE_CHILD_SETTID, call.thread.tid);
  if (pid > 0) write_tid(call.thread, call, CLONE_PARENT_SETTID, static_cast<i32>(pid));
  return pid;
}

inline i64 rule_program_clone(Call& call) {
  if (call.number != SYS_clone) {
    call[0] = SIGCHLD | (call.number == SYS_vfork ? CLONE_VM | CLONE_VFORK : 0);
    call[1] = 0;
  }
  const u64 flags = call[0] & ~kEmulatedFlags;
  const bool is_thread = (flags & ~u64{CLONE_SYSVSEM}) == kThreadFlags;
  const bool is_vfork = (flags & ~u64{CSIGNAL}) == (CLONE_VM | CLONE_VFORK);
  if (!is_thread && !is_vfork && (flags & ~u64{CSIGNAL}) != 0) return -EPERM;
  Thread& thread = call.thread;
  set_real_mask(thread, ~u64{0});
  if (thread.pending != 0) return kRestart;
  if (!is_thread && !is_vfork) return fork_program(call);

  Action actions[kSignals];
  Thread* child = nullptr;
  {
    const Locked locked(call.monitor.lock);
    child = call.monitor.threads.claim_slot();
    if (child == nullptr) return -EAGAIN;
    child->phase = kInMonitor;
    child->mask = thread.mask;
    child->base.domain = &call.domain();
    child->base.id = call.frame.id;
    child->base.own_thread = true;
    prepare_child(call, child->base);
    if (is_thread) {
      // The child waits for the lock, so it finds its id written.
      const i64 tid = clone_into(call.monitor, *child, flags);
      set_real_mask(thread, ~kTraps);
      if (tid > 0) write_tid(thread, call, ~u64{0}, static_cast<i32>(tid));
      return tid;
    }
    std::copy_n(actions_of(&thread, call.domain()), kSignals, actions);
    child->vfork_log = log_descriptor(call.monitor.confinement, thread);
    child->vfork_actions = actions;
    child->alternate[call.domain().key] = thread.alternate[call.domain().key];
  }
  return clone_into(call.monitor, *child, flags);
}

}  // namespace privbox::monitor
