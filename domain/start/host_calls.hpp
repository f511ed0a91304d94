// SPDX-License-Identifier: MIT
// The host is trusted, and its system calls are not intercepted. But it must not make unscanned
// code, install a handler or free a domain's descriptor behind the monitor's back, so glibc's calls
// for that come here.
#pragma once

#include <pthread.h>
#include <sys/personality.h>
#include <sys/rseq.h>
#include <sys/shm.h>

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

inline i64 admit_thread(Error& error) {
  pthread_setspecific(thread_key, &thread_key);
  const Raised raised;
  if (host_thread != nullptr) return 0;
  Thread* thread = nullptr;
  {
    const Locked locked(big_lock());
    thread = claim_slot();
  }
  if (thread == nullptr) return fail(error, Cause::out_of_memory, "4096 threads use domains");
  stack_t& own_stack = thread->alternate[0];
  if (const i64 refusal = arm(*thread, &own_stack)) {
    thread->tid = 0;
    return fail(error, Cause::unsupported, "this thread cannot use domains here (",
                strerrordesc_np(static_cast<int>(-refusal)), ")");
  }
  own_stack.ss_flags = 0;
  leave_restartable_sequences();
  thread->tid = static_cast<i32>(system_call(SYS_gettid));
  thread->base.domain = &the().host();
  constexpr u64 kSavedRegisters = 6;
  thread->monitor_sp = thread->slot() + kSlotStackTop - 8 * (kSavedRegisters + 1);
  pointer_to<u64>(thread->monitor_sp)[kSavedRegisters] = address_of(label::first_event);
  host_thread = thread;
  return 0;
}

inline void release_thread(void*) {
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

inline void before_fork() {
  const u64 all = ~u64{0};
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask_at_fork, sizeof all);
  set_rights(0);
  big_lock().lock();
  set_rights(anchor.host_rights);
}

inline void after_fork() {
  set_rights(0);
  big_lock().unlock();
  if (the().own->pid == 0) {
    adopt_fork(host_thread);
    descriptors::forget_users();
  }
  set_rights(anchor.host_rights);
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask_at_fork, 0, sizeof mask_at_fork);
}

// What the host maps later is under key 0, and domains cannot read it.
inline i64 host_code(const CallPacket& call) {
  const u64* arguments = call.arguments;
  const u64 size = round_up(arguments[1], kPage);
  if (const i64 error = check_protection(arguments[2])) return error;
  const Locked locked(big_lock());
  if (!regions::have_room()) return -ENOMEM;
  if (call.number != SYS_mmap) {
    if (!is_page_range(arguments[0], size)) return -EINVAL;
    if (size == 0) return 0;
    const i64 result = load_code(arguments[0], size, 0, kInPlace, 0);
    if (result != -ENOMEM || system_call(SYS_mprotect, arguments[0], size, PROT_READ) != 0)
      return result;
    return load_code(arguments[0], size, 0, kInPlace, 0);
  }
  const int descriptor = (arguments[3] & MAP_ANONYMOUS) != 0 ? -1 : static_cast<int>(arguments[4]);
  if ((arguments[3] & MAP_SHARED) != 0) return -EACCES;
  if (descriptor >= 0) {
    struct stat status {};
    if (const i64 error = check_code_file(descriptor, arguments[5])) return error;
    system_call(SYS_fstat, descriptor, &status);
    if (!note_mapped_file({status.st_dev, status.st_ino})) return -ENOMEM;
  }
  const i64 mapped =
      system_call(SYS_mmap, arguments[0], size, PROT_READ, arguments[3], descriptor, arguments[5]);
  if (mapped < 0) return mapped;
  const i64 result = load_code(mapped, size, 0, descriptor, arguments[5]);
  if (result != 0 && (arguments[3] & MAP_FIXED) == 0) system_call(SYS_munmap, mapped, size);
  return result != 0 ? result : mapped;
}

inline i64 host_signal_stack(const stack_t* wanted, stack_t* old) {
  if (host_thread == nullptr) return system_call(SYS_sigaltstack, wanted, old);
  stack_t& own = host_thread->alternate[0];
  const stack_t before = described(own, address_of(&wanted));
  const i64 result = wanted != nullptr ? set_alternate(own, *wanted, address_of(&wanted)) : 0;
  // The host's handlers return through the kernel, so nothing could arm the stack again.
  own.ss_flags = 0;
  if (result == 0 && old != nullptr) *old = before;
  return result;
}

// It has handlers and descriptors of its own, and is about to exec.
inline bool is_hosts_vfork() {
  const i64 pid = the().own->pid;
  return pid != 0 && pid != system_call(SYS_getpid);
}

inline constexpr i64 kLetThrough = kRestart;  // as host_hook knows it

// The number would come to mean a file of the host's, so a domain loses it first.
inline i64 host_close(const CallPacket& call) {
  const bool replaces = call.number == SYS_dup2 || call.number == SYS_dup3;
  const bool is_range = call.number == SYS_close_range;
  const u32 first = call.arguments[replaces ? 1 : 0];
  const u32 last = is_range ? call.arguments[1] : first;
  if (replaces && first == static_cast<u32>(call.arguments[0])) return kLetThrough;
  if (is_range && (call.arguments[2] & ~u64{CLOSE_RANGE_UNSHARE}) != 0) return kLetThrough;
  if (!descriptors::any_owned(first, last)) return kLetThrough;
  const Raised raised;
  if (is_hosts_vfork()) return kLetThrough;
  if (!is_range) return descriptors::take_back(first) ? kLetThrough : (replaces ? -EBUSY : 0);
  u32 from = first;
  for (u32 number = first; number <= std::min(last, descriptors::highest().load()); ++number) {
    if (descriptors::take_back(number)) continue;
    if (from < number) system_call(SYS_close_range, from, number - 1, call.arguments[2]);
    from = number + 1;
  }
  return from <= last ? system_call(SYS_close_range, from, last, call.arguments[2]) : 0;
}

constexpr bool takes_protection(i64 number) {
  return number == SYS_mmap || number == SYS_mprotect || number == SYS_pkey_mprotect;
}

inline i64 on_host_call(const CallPacket* call) {
  constexpr u32 kQuery = 0xffffffff;
  const u64* arguments = call->arguments;
  switch (call->number) {
    case SYS_close:
    case SYS_close_range:
    case SYS_dup2:
    case SYS_dup3: return host_close(*call);
    case SYS_shmat: return (arguments[2] & SHM_EXEC) != 0 ? -EACCES : kLetThrough;
    case SYS_personality: {
      const u32 persona = arguments[0];
      return persona != kQuery && (persona & READ_IMPLIES_EXEC) != 0 ? -EINVAL : kLetThrough;
    }
    case SYS_rt_sigaction:
      if (arguments[3] != sizeof(Action::mask)) return -EINVAL;
      break;
    case SYS_sigaltstack: break;
    default:
      if (!takes_protection(call->number) || (arguments[2] & PROT_EXEC) == 0) return kLetThrough;
  }
  const Raised raised;
  if (takes_protection(call->number)) return host_code(*call);
  if (is_hosts_vfork()) return kLetThrough;
  if (call->number == SYS_sigaltstack) {
    return host_signal_stack(pointer_to<stack_t>(arguments[0]), pointer_to<stack_t>(arguments[1]));
  }
  Action old;
  const i64 result = set_action(nullptr, the().host(), static_cast<int>(arguments[0]),
                                pointer_to<Action>(arguments[1]), old);
  if (result == 0 && arguments[2] != 0) *pointer_to<Action>(arguments[2]) = old;
  return result;
}

// How many threads have taken the host's new rights. See start.hpp.
constinit inline std::atomic<u32> threads_updated = 0;

// Runs in the host. The kernel's frame is the only way to change the PKRU of interrupted code.
inline bool update_rights_in(ucontext_t& frame, u32 pkru_offset) {
  auto* vectors = reinterpret_cast<u8*>(frame.uc_mcontext.fpregs);
  const bool stale = peek<u32>(address_of(vectors) + pkru_offset) != anchor.host_rights;
  *reinterpret_cast<u64*>(vectors + Context::kHeader) |= kPkruState;
  std::memcpy(vectors + pkru_offset, &anchor.host_rights, sizeof anchor.host_rights);
  return stale;
}

// On a thread that has no slot, and so runs no domain. It starts with every right.
inline void on_foreign_signal(int number, siginfo_t* info, ucontext_t* frame) {
  const bool stale = update_rights_in(*frame, the().pkru_offset);
  const bool greeting = info->si_code == SI_QUEUE && info->si_errno == kKickMark;
  const bool retry = stale && number == SIGSEGV && info->si_code == SEGV_PKUERR;
  const bool for_host = is_trap(*info) || the().signal_owner[number] == 0;
  Action action;
  if (greeting && !is_kick(*info)) ++threads_updated;
  if (!greeting && !retry && for_host) {
    action = take_action(nullptr, the().host(), number);
    if (action.handler <= kIgnore) act_by_default(action, *info);
  }
  if (!greeting && !for_host) defer(the().domains[the().signal_owner[number]], *info);
  set_rights(anchor.host_rights);
  if (action.handler > kIgnore) {
    const u64 mask = handler_mask(mask_of(*frame), action, number);
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
    pointer_to<void(int, siginfo_t*, void*)>(action.handler)(number, info, frame);
  }
  // The return would otherwise put back the signal stack of before the thread had a slot.
  if (host_thread != nullptr) {
    frame->uc_stack = {pointer_to<void>(address_of(host_thread) + kSlotSignalStack), 0,
                       kSignalStackSize};
  }
}

}  // namespace privbox::monitor
