// SPDX-License-Identifier: MIT
// A thread's slot, and what the kernel must know before the thread runs a domain's code.
#pragma once

#include <asm/ldt.h>
#include <sys/prctl.h>

#include <new>

#include "signals/frames.hpp"

namespace privbox::monitor {

inline constexpr u8 kAllowCalls = 0;
inline constexpr u8 kBlockCalls = 1;

// Needs the lock. Null if there is none left.
inline Thread* claim_slot() {
  u32 index = 0;
  while (index < the().thread_count && thread_at(index).tid != 0) ++index;
  if (index == kMaxThreads) return nullptr;
  const u64 slot = anchor.arena + index * kSlotSize;
  const bool fresh = index == the().thread_count;
  if (fresh && !(tag(slot, kSlotHead, kReadWrite, the().key) &&
                 tag(slot + kSlotStack, kSlotSignalStack + kSignalStackSize - kSlotStack,
                     kReadWrite, the().key) &&
                 tag(slot + kSlotFrozen, kFrozenSize, kReadWrite, the().argument_key))) {
    return nullptr;
  }
  if (!fresh) std::memset(pointer_to<void>(slot + kSlotFrozen), 0, thread_at(index).frozen);
  auto* thread = new (pointer_to<void>(slot)) Thread{};
  thread->index = index;
  thread->serial = ++the().serial;
  thread->tid = -1;
  thread->held_descriptor = -1;
  thread->real_mask = kUnknownMask;
  thread->view = &anchor.views[index];
  thread->view->rights = anchor.host_rights;
  thread->view->selector = kAllowCalls;
  thread->frame = &thread->base;
  thread->context = &thread->base.context;
  pointer_to<u64>(slot + kSlotFs)[0] = pointer_to<u64>(slot + kSlotFs)[2] = slot + kSlotFs;
  if (fresh) ++the().thread_count;
  return thread;
}

// Needs the lock. Only the 32-bit ABI has set_thread_area.
inline i64 set_identity(u32 index) {
  auto* segment = new (pointer_to<void>(the().low_page)) user_desc{};
  segment->entry_number = kIdentityEntry;
  segment->limit = index;
  segment->seg_32bit = 1;
  segment->read_exec_only = 1;
  i32 result = 243;
  asm volatile("int $0x80" : "+a"(result) : "b"(segment) : "r8", "r9", "r10", "r11", "memory");
  return result;
}

// Neither way is inherited by a new thread or process.
inline i64 intercept(Thread& thread) {
  thread.armed = the().edition.load();
  if (anchor.interception == Interception::dispatch) {
    return system_call(SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0,
                       &thread.view->selector);
  }
  privbox_delegate_args arguments{
      address_of(label::delegate_entry), thread.slot(), the().untrusted_mark(), 0, {}};
  std::copy_n(the().pass, std::size(arguments.pass), arguments.pass);
  return system_call(SYS_prctl, PR_PRIVBOX_DELEGATE, &arguments, sizeof arguments, 0, 0);
}

inline void stop_intercepting() {
  const bool dispatch = anchor.interception == Interception::dispatch;
  system_call(SYS_prctl, dispatch ? PR_SET_SYSCALL_USER_DISPATCH : PR_PRIVBOX_DELEGATE, 0, 0, 0, 0);
}

// For the calling thread, with signals blocked. Returns 0, or -errno.
inline i64 arm(Thread& thread, stack_t* old_stack = nullptr) {
  const stack_t stack = real_signal_stack(thread);
  {
    const Locked locked(big_lock());
    if (const i64 error = set_identity(thread.index)) return error;
  }
  if (const i64 error = intercept(thread)) return error;
  const i64 error = system_call(SYS_sigaltstack, &stack, old_stack);
  if (error != 0) stop_intercepting();
  return error;
}

// In the child of a fork, where `thread` is the only one left. It may be null.
inline void adopt_fork(Thread* thread) {
  the().own->pid = system_call(SYS_getpid);
  for_each_thread([thread](Thread& other) {
    if (&other != thread) other.tid = 0;
  });
  if (thread == nullptr) return;
  thread->tid = static_cast<i32>(system_call(SYS_gettid));
  if (intercept(*thread) != 0) give_up("it cannot intercept system calls after a fork");
}

}  // namespace privbox::monitor
