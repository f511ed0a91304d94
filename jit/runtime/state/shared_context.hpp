// SPDX-License-Identifier: MIT
// Tasks that have no context of their own, and so never enter a box. A child that clone gives its
// parent's memory and no TLS sees its parent's context. One that points fs elsewhere sees none.
#pragma once

#include <asm/hwcap2.h>
#include <pthread.h>
#include <sched.h>

#include "../../discover/mappings.hpp"

namespace privbox::jit {

constinit inline thread_local bool context_is_shared [[gnu::tls_model("initial-exec")]] = false;

// The parent of a vfork keeps nothing in the context while it waits.
inline void note_clone_flags(u64 flags) {
  if ((flags & (CLONE_VM | CLONE_SETTLS | CLONE_VFORK)) == CLONE_VM) context_is_shared = true;
}

// Of a call that makes a task, and else none.
inline u64 clone_flags(const SystemCall& call) {
  const u64 first = call.arguments[0];
  switch (call.number) {
    case SYS_clone: return first;
    case SYS_clone3: return can_read(first) ? peek<u64>(first) : 0;
    case SYS_vfork: return CLONE_VM | CLONE_VFORK;
    default: return 0;
  }
}

// glibc keeps the owner's id in TLS, and makes the thread's clock of it.
inline bool has_borrowed_context() {
  if (!context_is_shared) return false;
  clockid_t clock = 0;
  pthread_getcpuclockid(pthread_self(), &clock);
  return ~(clock >> 3) != system_call(SYS_gettid);
}

// Known by the pointer guard, which is the same in all of glibc's threads.
class GlibcTls {
 public:
  [[gnu::always_inline]] static u64 pointer_guard() {
    u64 guard = 0;
    asm volatile("mov %%fs:0x30, %0" : "=r"(guard));
    return guard;
  }

  static void learn() {
    guard_ = pointer_guard();
    can_read_base_ = (getauxval(AT_HWCAP2) & HWCAP2_FSGSBASE) != 0;
  }

  [[gnu::always_inline]] static bool is_current() {
    u64 base = 1;
    if (can_read_base_) asm volatile("rdfsbase %0" : "=r"(base));
    return base != 0 && pointer_guard() == guard_;
  }

 private:
  static inline u64 guard_;
  static inline bool can_read_base_;
};

}  // namespace privbox::jit
