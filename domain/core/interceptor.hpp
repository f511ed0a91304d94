// SPDX-License-Identifier: MIT
// What the kernel must know before a thread runs a domain's code.
#pragma once

#include <asm/ldt.h>
#include <sys/prctl.h>

#include <new>

#include "../protocol/delegate.hpp"
#include "gates.hpp"
#include "signals/stacks.hpp"

namespace privbox::monitor {

inline constexpr u32 kCalls = PRIVBOX_DELEGATE_CALLS;

using CallSet = std::array<u64, kCalls / 64>;

inline void stop_intercepting() {
  const bool dispatch = anchor.interception == Interception::dispatch;
  system_call(SYS_prctl, dispatch ? PR_SET_SYSCALL_USER_DISPATCH : kSetDelegate, 0, 0, 0, 0);
}

class Interceptor {
 public:
  Interceptor(Lock& lock, u64 low_page) : lock_(lock), low_page_(low_page) {}

  // A thread that was armed with an older one must be intercepted again.
  u64 edition() const { return edition_; }
  u64 new_edition() { return ++edition_; }

  // Needs the lock. The delegate is to let these calls through.
  void let_pass(const CallSet& calls) {
    if (calls == pass_) return;
    pass_ = calls;
    ++edition_;
  }

  // Neither way is inherited by a new thread or process.
  i64 intercept(Thread& thread) {
    thread.armed = edition_.load();
    if (anchor.interception == Interception::dispatch) {
      return system_call(SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0,
                         &thread.view->selector);
    }
    privbox_delegate_args arguments{
        address_of(label::delegate_entry), thread.slot(), anchor.keys.untrusted_mark(), 0, {}};
    std::copy_n(pass_.begin(), std::size(arguments.pass), arguments.pass);
    return system_call(SYS_prctl, kSetDelegate, &arguments, sizeof arguments, 0, 0);
  }

  // For the calling thread, with signals blocked. Returns 0, or -errno.
  i64 arm(Thread& thread, stack_t* old_stack = nullptr) {
    const stack_t stack = real_signal_stack(thread);
    {
      const Locked locked(lock_);
      if (const i64 error = set_identity(thread.index)) return error;
    }
    if (const i64 error = intercept(thread)) return error;
    const i64 error = system_call(SYS_sigaltstack, &stack, old_stack);
    if (error != 0) stop_intercepting();
    return error;
  }

 private:
  // Needs the lock. Only the 32-bit ABI has set_thread_area.
  i64 set_identity(u32 index) {
    auto* segment = new (pointer_to<void>(low_page_)) user_desc{};
    segment->entry_number = kIdentityEntry;
    segment->limit = index;
    segment->seg_32bit = 1;
    segment->read_exec_only = 1;
    i32 result = 243;
    asm volatile("int $0x80" : "+a"(result) : "b"(segment) : "r8", "r9", "r10", "r11", "memory");
    return result;
  }

  Lock& lock_;
  const u64 low_page_;  // for a 32-bit system call
  std::atomic<u64> edition_ = 0;
  CallSet pass_{};
};

}  // namespace privbox::monitor
