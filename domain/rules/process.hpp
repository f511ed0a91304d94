// SPDX-License-Identifier: MIT
// Threads, forks and exits. The kernel is never given an address that it would write later, with
// whatever keys the thread has then: the monitor writes thread ids itself.
#pragma once

#include <asm/prctl.h>
#include <pthread.h>
#include <sched.h>

#include "../core/threads.hpp"
#include "confined/log.hpp"

namespace privbox::monitor {

inline constexpr u64 kThreadFlags =
    CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
inline constexpr u64 kEmulatedFlags =
    CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | CLONE_DETACHED;

// clone's arguments are the flags, the stack, the parent's tid, the child's tid and fs.
inline void prepare_child(Call& call, Frame& child) {
  Context& context = child.context;
  if (&child != &call.frame) context = call.frame.context;
  context.regs[REG_RAX] = 0;
  if (call[1] != 0) context.regs[REG_RSP] = call[1];
  if ((call[0] & CLONE_SETTLS) != 0) context.fs = call[4];
  child.clear_tid = (call[0] & CLONE_CHILD_CLEARTID) != 0 ? call[3] : 0;
}

inline void write_tid(Thread& thread, Call& call, u64 flags, i32 tid) {
  flags &= call[0];
  if ((flags & CLONE_PARENT_SETTID) != 0) copy_out(thread, call.domain(), call[2], &tid, 4);
  if ((flags & CLONE_CHILD_SETTID) != 0) copy_out(thread, call.domain(), call[3], &tid, 4);
}

inline void announce_exit(Thread& thread, const Frame& frame) {
  const u32 zero = 0;
  if (frame.clear_tid == 0) return;
  set_real_mask(thread, ~kTraps);
  if (copy_out(thread, *frame.domain, frame.clear_tid, &zero, sizeof zero)) {
    system_call(SYS_futex, frame.clear_tid, FUTEX_WAKE, 1);
  }
}

// A library's thread is a thread of the host that calls into the domain, so that the host's filters
// and handlers can run on it.
struct Birth {
  Call& call;
  std::atomic<i32> tid = 0;

  void announce(i32 result) {
    const u64 address = address_of(&tid);
    tid = result;
    system_call(SYS_futex, address, FUTEX_WAKE_PRIVATE, 1);
  }
};

// Runs in the host.
inline i64 spawn_host_thread(void*, void* birth) {
  const auto run = [](void* own_birth) -> void* {
    Error error;
    if (ask(Op::run_thread, {.a = address_of(own_birth), .error = &error}) != 0) {
      const Raised raised;
      static_cast<Birth*>(own_birth)->announce(-EAGAIN);
    }
    return nullptr;
  };
  pthread_t thread{};
  if (const int error = pthread_create(&thread, nullptr, run, birth)) return -error;
  return -pthread_detach(thread);
}

inline void run_thread(Thread& thread, Birth& birth) {
  Domain& domain = birth.call.domain();
  Frame frame(domain, birth.call.frame.id);
  frame.own_thread = true;
  prepare_child(birth.call, frame);
  thread.inside |= 1U << domain.key;
  write_tid(thread, birth.call, ~u64{0}, thread.tid);
  birth.announce(thread.tid);
  serve(thread, frame);
  announce_exit(thread, frame);
  thread.inside = 0;
  if (frame.has_failed()) end_domain(domain, frame.id);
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
  Frame host(the().host(), 0);
  run_in(call.thread, host, address_of(&spawn_host_thread), nullptr, 0, address_of(&birth));
  if (host.end != Frame::End::returned || host.value != 0) return -EAGAIN;
  while (birth.tid == 0) system_call(SYS_futex, &birth.tid, FUTEX_WAIT_PRIVATE, 0, 0);
  return birth.tid;
}

// A confined program is all that its process runs, so its end is the process's.
[[noreturn]] inline void end_program(Thread& thread, const Frame& frame) {
  if (frame.end == Frame::End::fault) die_by(static_cast<int>(frame.value));
  if (frame.end != Frame::End::thread_exit) system_call(SYS_exit_group, frame.value);
  announce_exit(thread, frame);
  set_real_mask(thread, ~u64{0});
  for (;;) system_call(SYS_exit, frame.value);
}

[[noreturn]] inline void run_program_thread(Thread* thread) {
  if (arm(*thread) != 0) give_up("it cannot intercept the system calls of a new thread");
  thread->frame = nullptr;
  serve(*thread, thread->base);
  end_program(*thread, thread->base);
}

// The kernel frees a thread's slot, by clearing its tid. At an exec it would lack the key for that,
// so the parent of a vfork does it.
inline i64 clone_into(Thread& child, u64 flags) {
  const bool waits = (flags & CLONE_VFORK) != 0;
  flags |= CLONE_SETTLS | CLONE_PARENT_SETTID | (waits ? 0 : CLONE_CHILD_CLEARTID);
  i64 result = SYS_clone;
  register u64 r10 asm("r10") = address_of(&child.tid);
  register u64 r8 asm("r8") = child.slot() + kSlotFs;
  register Thread* r9 asm("r9") = &child;
  asm volatile("syscall; test %%rax, %%rax; jnz 1f; mov %%r9, %%rdi; call *%%rbx; 1:"
               : "+a"(result)
               : "D"(flags), "S"(child.slot() + kSlotStackTop), "d"(&child.tid), "r"(r10), "r"(r8),
                 "r"(r9), "b"(&run_program_thread)
               : "rcx", "r11", "cc", "memory");
  if (result < 0 || waits) child.tid = 0;
  return result;
}

inline i64 fork_program(Call& call) {
  i64 pid = 0;
  {
    const Locked locked(big_lock());
    pid = system_call(SYS_clone, call[0] & CSIGNAL, 0, 0, 0, 0);
  }
  if (pid == 0) {
    adopt_fork(&call.thread);
    if (const Action* own = std::exchange(call.thread.vfork_actions, nullptr)) {
      std::copy_n(own, kSignals, call.domain().actions);
      the().log_descriptor = call.thread.vfork_log;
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
    const Locked locked(big_lock());
    child = claim_slot();
    if (child == nullptr) return -EAGAIN;
    child->phase = kInMonitor;
    child->mask = thread.mask;
    child->base.domain = &call.domain();
    child->base.id = call.frame.id;
    child->base.own_thread = true;
    prepare_child(call, child->base);
    if (is_thread) {
      // The child waits for the lock, so it finds its id written.
      const i64 tid = clone_into(*child, flags);
      set_real_mask(thread, ~kTraps);
      if (tid > 0) write_tid(thread, call, ~u64{0}, static_cast<i32>(tid));
      return tid;
    }
    std::copy_n(actions_of(&thread, call.domain()), kSignals, actions);
    child->vfork_log = log_descriptor(thread);
    child->vfork_actions = actions;
    child->alternate[call.domain().key] = thread.alternate[call.domain().key];
  }
  return clone_into(*child, flags);
}

inline i64 rule_exit(Call& call) {
  const bool thread_only =
      call.number == SYS_exit && (call.frame.own_thread || call.domain().program);
  if (thread_only && call.domain().program) {
    // A signal for the whole process must not end with the thread that took it.
    set_real_mask(call.thread, ~kTraps);
    if (call.thread.pending != 0) return kRestart;
  }
  call.frame.finish(thread_only ? Frame::End::thread_exit : Frame::End::exit, call.integer(0));
  return 0;
}

inline i64 rule_set_tid_address(Call& call) {
  call.frame.clear_tid = call[0];
  return system_call(SYS_gettid);
}

// The bases are registers of the caller's. All else here, boxes and vaults too, is refused.
inline i64 rule_arch_prctl(Call& call) {
  Context& context = call.frame.context;
  switch (call.integer(0)) {
    case ARCH_GET_FS: return call.write(call[1], context.fs) ? 0 : -EFAULT;
    case ARCH_GET_GS: return call.write(call[1], context.gs) ? 0 : -EFAULT;
    case ARCH_SET_FS:
    case ARCH_SET_GS:
      if (call[1] >= u64{1} << 47) return -EPERM;
      (call.integer(0) == ARCH_SET_FS ? context.fs : context.gs) = call[1];
      return 0;
    default: return -EINVAL;
  }
}

inline i64 rule_prlimit(Call& call) {
  const bool allowed = call.integer(0) == 0 && (call[2] == 0 || call.domain().program);
  return allowed ? call.impersonate() : -EPERM;
}

// glibc goes on without these, or falls back to an older call.
inline i64 rule_absent(Call&) { return -ENOSYS; }

}  // namespace privbox::monitor
