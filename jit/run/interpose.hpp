// SPDX-License-Identifier: MIT
// The glibc functions that the runtime has to know about. Each is defined here as a weak symbol
// that calls glibc's own, and adds nothing while the process runs natively.
#pragma once

#include <dlfcn.h>

#include <csetjmp>

#include "memory_locks.hpp"
#include "process.hpp"

namespace privbox::jit::interposed {

// The definition that ours hides.
template <class Function, int kSlot>
class Next {
 public:
  constexpr explicit Next(const char* name) : name_(name) {}

  template <class... Arguments>
  auto operator()(Arguments... arguments) {
    const std::atomic<void*>& function = hidden_functions.at[kSlot];
    if (function.load(std::memory_order_relaxed) == nullptr) opaque (&resolve)(*this);
    return reinterpret_cast<Function*>(function.load(std::memory_order_relaxed))(arguments...);
  }

  static void resolve(Next& next) { hidden_functions.at[kSlot] = dlsym(RTLD_NEXT, next.name_); }

 private:
  const char* name_;
};

constexpr int kFirstSlot = __COUNTER__;

// dlsym is not async-signal-safe, so each is resolved at start-up.
#define PRIVBOX_INTERPOSE(result, name, parameters)                                         \
  constinit inline Next<result parameters, __COUNTER__ - kFirstSlot> next_##name{#name};    \
  inline const bool resolved_##name = (next_##name.resolve(next_##name), true);             \
  [[gnu::used, gnu::visibility("default")]] inline result own_##name parameters asm(#name); \
  inline result own_##name parameters

PRIVBOX_INTERPOSE(int, sigaction,
                  (int signal, const struct sigaction* action, struct sigaction* old)) {
  if (runs_in_domain) return next_sigaction(signal, action, old);
  const HandlerSwap swap(signal);
  struct sigaction wrapped {};
  if (action != nullptr) {
    wrapped = *action;
    wrapped.sa_handler = swap.for_kernel(action->sa_handler);
  }
  const int result = next_sigaction(signal, action != nullptr ? &wrapped : nullptr, old);
  if (result != 0) return result;
  if (action != nullptr && wrapped.sa_handler == SIG_DFL) install_core_handler(signal);
  if (old != nullptr && is_core_handler(old->sa_handler)) *old = {};
  if (old != nullptr) old->sa_handler = swap.for_program(old->sa_handler);
  return 0;
}

#define PRIVBOX_INTERPOSE_SIGNAL(name)                                        \
  PRIVBOX_INTERPOSE(sighandler_t, name, (int number, sighandler_t handler)) { \
    if (runs_in_domain) return next_##name(number, handler);                  \
    const HandlerSwap swap(number);                                           \
    const sighandler_t old = next_##name(number, swap.for_kernel(handler));   \
    if (handler == SIG_DFL) install_core_handler(number);                     \
    return is_core_handler(old) ? SIG_DFL : swap.for_program(old);            \
  }

PRIVBOX_INTERPOSE_SIGNAL(signal)
PRIVBOX_INTERPOSE_SIGNAL(bsd_signal)
PRIVBOX_INTERPOSE_SIGNAL(sysv_signal)
PRIVBOX_INTERPOSE_SIGNAL(__sysv_signal)
PRIVBOX_INTERPOSE_SIGNAL(sigset)

// glibc installs its handler at the first pthread_cancel, and sends the signal at once. So a thread
// that cannot be cancelled goes first.
PRIVBOX_INTERPOSE(int, pthread_cancel, (pthread_t thread)) {
  constinit static pthread_once_t once = PTHREAD_ONCE_INIT;
  const auto wrap_cancellation = [] {
    const auto cancel_self = [](void* unused) {
      pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
      next_pthread_cancel(pthread_self());
      return unused;
    };
    int state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    pthread_t first{};
    if (pthread_create(&first, nullptr, cancel_self, nullptr) == 0) pthread_join(first, nullptr);
    pthread_setcancelstate(state, nullptr);
    wrap_installed_handler(__SIGRTMIN);
  };
  // With domains, nothing is boxed and the handlers are the monitor's.
  if (!runs_in_domain && Runtime::get() != nullptr && !has_domains) {
    run_natively([&] { pthread_once(&once, wrap_cancellation); });
  }
  return next_pthread_cancel(thread);
}

// Not the fortified jump, which would ask the kernel which stack a box is on.
[[noreturn]] inline void jump_into_box(__jmp_buf_tag* target, int value);

// Puts the thread in the state, boxed or native, of the frame that it is about to jump to.
[[gnu::always_inline]] inline void follow_jump(__jmp_buf_tag* target, int value) {
  constexpr int kStackSlot = 6;
  u64 pointer_guard = 0;
  asm("mov %%fs:0x30, %0" : "=r"(pointer_guard));
  const u64 stack = std::rotr(static_cast<u64>(target->__jmpbuf[kStackSlot]), 17) ^ pointer_guard;
  const std::optional<bool> boxed = thread_edges.unwind_to(stack);
  if (boxed == false) leave_box<kLeaveFinished>();
  if (boxed != true) return;
  if (!context.on_alternate_stack) jump_into_box(target, value);
  // A box must not run on that stack. What lies below the target's frame is dead.
  asm volatile("mov %0, %%rsp; call *%1"
               :
               : "r"((stack - 256) & ~u64{15}), "r"(&jump_into_box), "D"(target), "S"(value)
               : "memory");
  __builtin_unreachable();
}

#define PRIVBOX_INTERPOSE_JUMP(name)                                   \
  PRIVBOX_INTERPOSE(void, name, (__jmp_buf_tag * target, int value)) { \
    if (!runs_in_domain) follow_jump(target, value);                   \
    next_##name(target, value);                                        \
  }

PRIVBOX_INTERPOSE_JUMP(siglongjmp)
PRIVBOX_INTERPOSE_JUMP(longjmp)
PRIVBOX_INTERPOSE_JUMP(_longjmp)
PRIVBOX_INTERPOSE_JUMP(__longjmp_chk)

inline void jump_into_box(__jmp_buf_tag* target, int value) {
  enter_box();
  next_siglongjmp(target, value);
  __builtin_unreachable();
}

inline void forget_unloadable_code(bool only_if_gone) {
  Runtime* runtime = Runtime::get();
  if (runtime == nullptr || !runtime->box().code().has_unloadable_code()) return;
  run_natively([&] {
    runtime->with_box([&](Box& box) {
      return only_if_gone && !box.code().has_lost_code() ? Failure{} : box.forget_unloadable();
    });
  });
}

// Afterwards would be too late: another thread can load other code at the same address at once. The
// destructors run natively, so that they are not translated in between.
PRIVBOX_INTERPOSE(int, dlclose, (void* handle)) {
  return run_natively([handle] {
    forget_unloadable_code(false);
    const int result = next_dlclose(handle);
    forget_unloadable_code(true);
    return result;
  });
}

// It unloads converters without a call to dlclose, but seldom.
PRIVBOX_INTERPOSE(int, iconv_close, (void* converter)) {
  const int result = next_iconv_close(converter);
  forget_unloadable_code(true);
  return result;
}

// A program that patches its code or its GOT has to make it writable first.
PRIVBOX_INTERPOSE(int, mprotect, (void* address, std::size_t size, int protection)) {
  Runtime* runtime = runs_in_domain ? nullptr : Runtime::get();
  const Range range{address_of(address), address_of(address) + round_up(size, kPage)};
  if (runtime != nullptr && Object::at(range.start).loses_trust(range, protection)) {
    run_natively([&] {
      runtime->with_box([&](Box& box) {
        return box.code().note_changing(range) ? box.forget_translations() : Failure{};
      });
    });
  }
  return next_mprotect(address, size, protection);
}

// An event loop that mode `auto` has sent out of the box gets another try when it next waits.
[[gnu::always_inline]] inline void try_box_again() {
  if (!in_box() && thread_edges.wants_box() && Runtime::get()->weighs()) enter_box();
}

// Each takes at most six arguments, all in registers, so one signature passes them on.
#define PRIVBOX_INTERPOSE_WAIT(name)                                         \
  PRIVBOX_INTERPOSE(int, name, (u64 a, u64 b, u64 c, u64 d, u64 e, u64 f)) { \
    try_box_again();                                                         \
    return next_##name(a, b, c, d, e, f);                                    \
  }

PRIVBOX_INTERPOSE_WAIT(epoll_wait)
PRIVBOX_INTERPOSE_WAIT(epoll_pwait)
#if __GLIBC_PREREQ(2, 35)
PRIVBOX_INTERPOSE_WAIT(epoll_pwait2)
#endif
PRIVBOX_INTERPOSE_WAIT(poll)
PRIVBOX_INTERPOSE_WAIT(ppoll)
PRIVBOX_INTERPOSE_WAIT(__poll_chk)
PRIVBOX_INTERPOSE_WAIT(__ppoll_chk)
PRIVBOX_INTERPOSE_WAIT(select)
PRIVBOX_INTERPOSE_WAIT(pselect)

PRIVBOX_INTERPOSE(int, mlockall, (int flags)) {
  if (runs_in_domain || Runtime::get() == nullptr) return next_mlockall(flags);
  const i64 result = run_natively([flags] { return lock_program_memory(flags); });
  if (result == 0) return 0;
  errno = static_cast<int>(-result);
  return -1;
}

#define PRIVBOX_INTERPOSE_EXIT(name)            \
  PRIVBOX_INTERPOSE(void, name, (int status)) { \
    if (runs_in_domain) next_##name(status);    \
    leave_box<kLeaveFinished>();                \
    opaque (&Process::finish_if_started)();     \
    next_##name(status);                        \
  }

PRIVBOX_INTERPOSE_EXIT(_exit)
PRIVBOX_INTERPOSE_EXIT(_Exit)

#undef PRIVBOX_INTERPOSE_EXIT
#undef PRIVBOX_INTERPOSE_WAIT
#undef PRIVBOX_INTERPOSE_JUMP
#undef PRIVBOX_INTERPOSE_SIGNAL
#undef PRIVBOX_INTERPOSE

}  // namespace privbox::jit::interposed
