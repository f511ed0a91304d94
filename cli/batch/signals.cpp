// SPDX-License-Identifier: MIT
// A handler may write to a socket, exit or jump, none of which can be done half way through a send.
// So a signal that interrupts the core is queued again, and blocked until the core has finished.
#include <ucontext.h>

#include "batching.hpp"

namespace privbox::preload {
namespace {

using Handler = void(int, siginfo_t*, void*);

constinit std::array<std::atomic<sighandler_t>, NSIG> handlers;

int next_sigaction(int signal, const struct sigaction* action, struct sigaction* old) {
  return PRIVBOX_NEXT(decltype(next_sigaction), sigaction)(signal, action, old);
}

// On x86-64 every handler is given all three arguments, but `info` is filled only on request.
void handle_or_defer(int signal, siginfo_t* info, void* context) {
  if (this_thread.locks == 0) {
    handlers_run = handlers_run + 1;
    // If the handler's own write unblocked these, its return would block them for good.
    const u64 deferred = this_thread.deferred_signals;
    this_thread.deferred_signals = 0;
    pointer_to<Handler>(address_of(handlers[signal].load()))(signal, info, context);
    this_thread.deferred_signals = deferred;
    return;
  }
  // The return from this handler sets the mask from `context`.
  const u64 all = ~u64{0};
  system_call(SYS_rt_sigprocmask, SIG_BLOCK, address_of(&all), 0, sizeof all);
  sigaddset(&static_cast<ucontext_t*>(context)->uc_sigmask, signal);
  this_thread.deferred_signals = this_thread.deferred_signals | u64{1} << (signal - 1);
  struct sigaction action {};
  next_sigaction(signal, nullptr, &action);
  if ((action.sa_flags & SA_RESETHAND) != 0 && action.sa_handler == SIG_DFL) {
    action.sa_sigaction = handle_or_defer;
    next_sigaction(signal, &action, nullptr);
  }
  const i64 process = system_call(SYS_getpid);
  const i64 thread = system_call(SYS_gettid);
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    system_call(SYS_rt_tgsigqueueinfo, process, thread, signal, address_of(info));
  } else {
    system_call(SYS_tgkill, process, thread, signal);
  }
}

sighandler_t own_handler() { return pointer_to<void(int)>(address_of(handle_or_defer)); }

// A fault cannot wait.
bool can_wait(int signal) {
  return signal > 0 && signal < NSIG && signal != SIGSEGV && signal != SIGBUS && signal != SIGILL &&
         signal != SIGFPE && signal != SIGTRAP && signal != SIGSYS;
}

// Calls install(handler), which returns the old one, with ours in place of the program's.
template <class Install>
sighandler_t swap_handler(int signal, sighandler_t handler, Install install) {
  if (!can_wait(signal)) return install(handler);
  const bool is_function = handler != SIG_DFL && handler != SIG_IGN && handler != SIG_HOLD &&
                           handler != SIG_ERR && handler != own_handler();
  const bool is_wrapped = is_function && is_batching() && owns_memory();
  const sighandler_t before =
      is_wrapped ? handlers[signal].exchange(handler) : handlers[signal].load();
  const sighandler_t old = install(is_wrapped ? own_handler() : handler);
  return old == own_handler() ? before : old;
}

}  // namespace

PRIVBOX_EXPORT int sigaction(int signal, const struct sigaction* action,
                             struct sigaction* old) noexcept {
  struct sigaction wrapped {};
  if (action != nullptr) wrapped = *action;
  int result = 0;
  const sighandler_t before = swap_handler(signal, wrapped.sa_handler, [&](sighandler_t handler) {
    wrapped.sa_handler = handler;
    result = next_sigaction(signal, action != nullptr ? &wrapped : nullptr, old);
    return result == 0 && old != nullptr ? old->sa_handler : SIG_ERR;
  });
  if (result == 0 && old != nullptr) old->sa_handler = before;
  return result;
}

#define PRIVBOX_SETS_HANDLER(name)                                                     \
  PRIVBOX_EXPORT sighandler_t own_##name(int signal, sighandler_t handler) asm(#name); \
  sighandler_t own_##name(int signal, sighandler_t handler) {                          \
    return swap_handler(signal, handler, [signal](sighandler_t own) {                  \
      return PRIVBOX_NEXT(decltype(own_##name), name)(signal, own);                    \
    });                                                                                \
  }

PRIVBOX_SETS_HANDLER(signal)
PRIVBOX_SETS_HANDLER(ssignal)
PRIVBOX_SETS_HANDLER(bsd_signal)
PRIVBOX_SETS_HANDLER(sysv_signal)
PRIVBOX_SETS_HANDLER(__sysv_signal)
PRIVBOX_SETS_HANDLER(sigset)

}  // namespace privbox::preload
