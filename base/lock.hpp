// SPDX-License-Identifier: MIT
// A lock that needs nothing of glibc, and a scope in which no handler can ask for it again.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <csignal>

#include "system.hpp"

namespace privbox::base {

// glibc's mutex takes a shortcut in a process with one thread, and cannot be left locked by a fork.
class Lock {
 public:
  void lock() {
    u32 expected = kFree;
    if (state_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire)) return;
    while (state_.exchange(kWanted, std::memory_order_acquire) != kFree) {
      system_call(SYS_futex, address_of(&state_), FUTEX_WAIT_PRIVATE, kWanted);
    }
  }

  void unlock() {
    if (state_.exchange(kFree, std::memory_order_release) == kWanted) {
      system_call(SYS_futex, address_of(&state_), FUTEX_WAKE_PRIVATE, 1);
    }
  }

 private:
  enum : u32 { kFree, kHeld, kWanted };
  std::atomic<u32> state_ = kFree;
};

class Locked {
 public:
  explicit Locked(Lock& lock) : lock_(lock) { lock_.lock(); }
  Locked(const Locked&) = delete;
  ~Locked() { lock_.unlock(); }

 private:
  Lock& lock_;
};

class SignalsBlocked {
 public:
  SignalsBlocked() { swap(); }
  SignalsBlocked(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { swap(); }

 private:
  void swap() {
    system_call(SYS_rt_sigprocmask, SIG_SETMASK, address_of(&mask_), address_of(&mask_), 8);
  }

  u64 mask_ = ~u64{0};
};

}  // namespace privbox::base
