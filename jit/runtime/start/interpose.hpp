// SPDX-License-Identifier: MIT
// The glibc functions that the runtime has to know about. Each is defined here as a weak symbol
// that calls glibc's own, and adds nothing while the process runs natively.
#pragma once

#include <dlfcn.h>

#include <csetjmp>

#include "../../../base/next.hpp"
#include "intercepts.hpp"
#include "process.hpp"
#include "redirect.hpp"

namespace privbox::jit::interposed {

constexpr int kFirstSlot = __COUNTER__;

// Each is resolved before redirect_lookups changes what dlsym finds.
#define PRIVBOX_INTERPOSE(result, name, parameters)                                         \
  struct Hidden_##name {                                                                    \
    static void* find() { return dlsym(RTLD_NEXT, #name); }                                 \
    static auto& place() { return hidden_functions.at[__COUNTER__ - kFirstSlot]; }          \
  };                                                                                        \
  inline constexpr Next<Hidden_##name, result parameters> next_##name;                      \
  inline const bool resolved_##name = next_##name.resolve() != nullptr;                     \
  [[gnu::used, gnu::visibility("default")]] inline result own_##name parameters asm(#name); \
  inline result own_##name parameters

// What a thread in a box shows by its system calls, a native one shows by these. Each has a second
// way in, for callers that look past the weak symbol, straight into glibc.
#define PRIVBOX_INTERCEPTED(X)                               \
  X(sigaction, sets_action, SIGACTION)                       \
  X(__sigaction, sets_action, SIGACTION)                     \
  X(signal, sets_handler, SIGNAL)                            \
  X(ssignal, sets_handler, SIGNAL)                           \
  X(bsd_signal, sets_handler, SIGNAL)                        \
  X(sysv_signal, sets_handler, SIGNAL)                       \
  X(__sysv_signal, sets_handler, SIGNAL)                     \
  X(sigset, sets_handler, SIGNAL)                            \
  X(mmap, changes_mappings<SYS_mmap>, SIX)                   \
  X(mmap64, changes_mappings<SYS_mmap>, SIX)                 \
  X(munmap, changes_mappings<SYS_munmap>, SIX)               \
  X(mremap, changes_mappings<SYS_mremap>, SIX)               \
  X(mprotect, changes_mappings<SYS_mprotect>, SIX)           \
  X(pkey_mprotect, changes_mappings<SYS_pkey_mprotect>, SIX) \
  X(shmat, changes_mappings<SYS_shmat>, SIX)                 \
  X(mlockall, locks_memory, SIX)                             \
  X(open, opens<0>, SIX)                                     \
  X(open64, opens<0>, SIX)                                   \
  X(__open_2, opens<0>, SIX)                                 \
  X(__open64_2, opens<0>, SIX)                               \
  X(openat, opens<1>, SIX)                                   \
  X(openat64, opens<1>, SIX)                                 \
  X(__openat_2, opens<1>, SIX)                               \
  X(__openat64_2, opens<1>, SIX)                             \
  X(fopen, opens_stream, SIX)                                \
  X(fopen64, opens_stream, SIX)                              \
  X(clone, clones, SEVEN)                                    \
  X(syscall, makes_any_call, SEVEN)

// The result, the parameters and the arguments.
#define PRIVBOX_SIGACTION int, (int a, const struct sigaction* b, struct sigaction* c), (a, b, c)
#define PRIVBOX_SIGNAL u64, (int a, u64 b), (a, b)
#define PRIVBOX_SIX u64, (u64 a, u64 b, u64 c, u64 d, u64 e, u64 f), (a, b, c, d, e, f)
#define PRIVBOX_SEVEN u64, (u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g), (a, b, c, d, e, f, g)

#define PRIVBOX_SPREAD(...) __VA_ARGS__
#define PRIVBOX_APPLY(macro, ...) macro(__VA_ARGS__)
#define PRIVBOX_DEFINE(name, intercept, result, parameters, arguments) \
  PRIVBOX_INTERPOSE(result, name, parameters) {                        \
    return intercept(next_##name.get(), PRIVBOX_SPREAD arguments);     \
  }
#define PRIVBOX_INTERCEPT(name, intercept, shape) \
  PRIVBOX_APPLY(PRIVBOX_DEFINE, name, intercept, PRIVBOX_##shape)
PRIVBOX_INTERCEPTED(PRIVBOX_INTERCEPT)

template <auto kIntercept, int kSlot, class Result, class... Arguments>
void redirect(Redirection& glibc, const char* name, Result (* /*shape*/)(Arguments...)) {
  static_assert(kSlot < std::size(hidden_functions.at));
  Result (*stand_in)(Arguments...) = [](Arguments... arguments) {
    void* own = hidden_functions.at[kSlot].load(std::memory_order_relaxed);
    return kIntercept(reinterpret_cast<Result (*)(Arguments...)>(own), arguments...);
  };
  glibc.redirect(name, address_of(stand_in), hidden_functions.at[kSlot]);
}

inline void redirect_lookups() {
  if (Runtime::get() == nullptr) return;
  Redirection glibc;
#define PRIVBOX_REDIRECT(name, intercept, shape) \
  redirect<&intercept, __COUNTER__ - kFirstSlot>(glibc, #name, &own_##name);  // NOLINT
  PRIVBOX_INTERCEPTED(PRIVBOX_REDIRECT)
}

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
  // The domains' monitor sees that handler being set, and has it wrapped.
  if (!runs_in_domain && Runtime::get() != nullptr && !has_domains()) {
    run_natively([&] { pthread_once(&once, wrap_cancellation); });
  }
  return next_pthread_cancel(thread);
}

// Not the fortified jump, which would ask the kernel which stack a box is on.
[[noreturn]] inline void jump_into_box(__jmp_buf_tag* target, int value);

// Puts the thread in the state, boxed or native, of the frame that it is about to jump to.
[[gnu::always_inline]] inline void follow_jump(__jmp_buf_tag* target, int value) {
  constexpr int kStackSlot = 6;
  const u64 stack =
      std::rotr(static_cast<u64>(target->__jmpbuf[kStackSlot]), 17) ^ GlibcTls::pointer_guard();
  if (!in_box() && opaque(&has_borrowed_context)()) return;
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

// An event loop that was sent out of the box gets another try when it next waits.
[[gnu::always_inline]] inline void try_box_again() {
  if (!in_box() && thread_edges.wants_box() && Runtime::get()->sends_threads_out()) enter_box();
}

// Each takes at most six arguments, all in registers, so one signature passes them on.
#define PRIVBOX_INTERPOSE_WAIT(name, begins_turn)                            \
  PRIVBOX_INTERPOSE(int, name, (u64 a, u64 b, u64 c, u64 d, u64 e, u64 f)) { \
    try_box_again();                                                         \
    if ((begins_turn) && in_box()) turn.begin();                             \
    return next_##name(a, b, c, d, e, f);                                    \
  }

PRIVBOX_INTERPOSE_WAIT(epoll_wait, true)
PRIVBOX_INTERPOSE_WAIT(epoll_pwait, true)
#if __GLIBC_PREREQ(2, 35)
PRIVBOX_INTERPOSE_WAIT(epoll_pwait2, true)
#endif
// Much code that is no loop calls these once, for a timeout.
PRIVBOX_INTERPOSE_WAIT(poll, false)
PRIVBOX_INTERPOSE_WAIT(ppoll, false)
PRIVBOX_INTERPOSE_WAIT(__poll_chk, false)
PRIVBOX_INTERPOSE_WAIT(__ppoll_chk, false)
PRIVBOX_INTERPOSE_WAIT(select, false)
PRIVBOX_INTERPOSE_WAIT(pselect, false)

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
#undef PRIVBOX_REDIRECT
#undef PRIVBOX_INTERCEPT
#undef PRIVBOX_DEFINE
#undef PRIVBOX_APPLY
#undef PRIVBOX_SPREAD
#undef PRIVBOX_SEVEN
#undef PRIVBOX_SIX
#undef PRIVBOX_SIGNAL
#undef PRIVBOX_SIGACTION
#undef PRIVBOX_INTERCEPTED
#undef PRIVBOX_INTERPOSE

}  // namespace privbox::jit::interposed
