// SPDX-License-Identifier: MIT
// A thread of the host gets a slot with its first request, and keeps it until it ends.
#pragma once

#include <pthread.h>
#include <sys/rseq.h>

#include "../core/box.hpp"
#include "../loop/loop.hpp"

namespace privbox::monitor {

// A new thread inherits its maker's segment, so the host's side goes by this.
[[gnu::tls_model("initial-exec")]] constinit inline thread_local Thread* host_thread = nullptr;
constinit inline pthread_key_t thread_key{};

// The kernel would write that area with a domain's keys, and jump where it says from the monitor.
inline void leave_restartable_sequences() {
  if (__rseq_size == 0) return;
  const u64 area = address_of(__builtin_thread_pointer()) + __rseq_offset;
  if (system_call(SYS_rseq, area, 32, RSEQ_FLAG_UNREGISTER, RSEQ_SIG) == 0) return;
  system_call(SYS_rseq, area, __rseq_size, RSEQ_FLAG_UNREGISTER, RSEQ_SIG);
}

inline i64 admit_thread(Monitor& monitor, Error& error) {
  pthread_setspecific(thread_key, &thread_key);
  const Raised raised;
  if (host_thread != nullptr) return 0;
  Thread* thread = nullptr;
  {
    const Locked locked(monitor.lock);
    thread = monitor.threads.claim_slot();
  }
  if (thread == nullptr) return fail(error, Cause::out_of_memory, "4096 threads use domains");
  stack_t& own_stack = thread->alternate[0];
  if (const i64 refusal = monitor.interceptor.arm(*thread, &own_stack)) {
    thread->tid = 0;
    return fail(error, Cause::unsupported, "this thread cannot use domains here (",
                strerrordesc_np(static_cast<int>(-refusal)), ")");
  }
  own_stack.ss_flags &= kAutoDisarm;
  leave_restartable_sequences();
  thread->tid = static_cast<i32>(system_call(SYS_gettid));
  thread->base.domain = &monitor.domains.host();
  constexpr u64 kSavedRegisters = 6;
  thread->monitor_sp = thread->slot() + kSlotStackTop - 8 * (kSavedRegisters + 1);
  pointer_to<u64>(thread->monitor_sp)[kSavedRegisters] = address_of(label::first_event);
  host_thread = thread;
  return 0;
}

inline void release_thread() {
  const Raised raised;
  Thread* thread = std::exchange(host_thread, nullptr);
  if (thread == nullptr) return;
  const stack_t own_stack = described(thread->alternate[0], 0);
  system_call(SYS_sigaltstack, &own_stack, 0);
  stop_intercepting();
  thread->tid = 0;
}

// The child must not find the monitor half changed.
[[gnu::tls_model("initial-exec")]] constinit inline thread_local u64 mask_at_fork = 0;

inline void before_fork(Lock& lock) {
  const u64 all = ~u64{0};
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask_at_fork, sizeof all);
  set_rights(0);
  lock.lock();
  set_rights(anchor.host_rights);
}

inline void after_fork(Monitor& monitor) {
  set_rights(0);
  monitor.lock.unlock();
  if (monitor.own.pid == 0) {
    adopt_fork(monitor, host_thread);
    monitor.descriptors.forget_users();
  }
  set_rights(anchor.host_rights);
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask_at_fork, 0, sizeof mask_at_fork);
}

// glibc runs what these register when longjmp or a cancellation leaves the frame that holds it.
void push_cleanup(_pthread_cleanup_buffer*, void (*)(void*), void*) noexcept
    asm("_pthread_cleanup_push");
void pop_cleanup(_pthread_cleanup_buffer*, int) noexcept asm("_pthread_cleanup_pop");

// A filter or a handler may jump out, past the domain that is running for this request.
inline i64 send_from_host(Op op, const void* letter) {
  const auto abandon = [](void* left) {
    outside_box([left] { return ask_directly(request::Abandon{address_of(left)}); });
  };
  _pthread_cleanup_buffer on_jump;
  push_cleanup(&on_jump, abandon, const_cast<void*>(letter));
  const i64 result = gate(op, letter);
  pop_cleanup(&on_jump, 0);
  return result;
}

}  // namespace privbox::monitor
