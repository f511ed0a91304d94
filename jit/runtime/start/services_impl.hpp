// SPDX-License-Identifier: MIT
// Brings in the whole runtime, and starts it before main, while a server is still root.
#pragma once

#include "../interface/marked_section.hpp"
#include "../interface/services.hpp"
#include "interpose.hpp"
#include "process.hpp"
#include "tagged_functions.hpp"

namespace privbox::jit {

// The compiled runtime is linked into programs that may never box anything, for their plug-ins.
#ifdef PRIVBOX_STARTS_ON_DEMAND
constinit inline bool is_wanted = false;
#else
constinit inline bool is_wanted = true;
#endif
constinit inline bool is_initialised = false;

// Other files' initialisers may come here before this one's have run.
inline void start_when_ready() {
  if (!is_initialised) {
    is_wanted = true;
    return;
  }
  [[maybe_unused]] static const bool once =
      (Process::get(), interposed::redirect_lookups(),
       prepare_marked_functions(marked_start(), marked_end()), true);
}

inline const bool started = (is_initialised = true) && is_wanted && (start_when_ready(), true);

// Two kinds of handler must not enter. One that interrupted the runtime, or that it never saw
// installed, finds the thread's context in use. On an alternate stack, the kernel would no longer
// see that the stack is taken. A longjmp out of either leaves its flag behind.
inline bool is_in_unsafe_handler() {
  if (!context.inside && !context.on_alternate_stack) return false;
  stack_t alternate{};
  sigaltstack(nullptr, &alternate);  // glibc's, which the domains' monitor answers
  context.on_alternate_stack =
      (alternate.ss_flags & SS_ONSTACK) != 0 || Thread::is_on_runtime_stack(address_of(&alternate));
  return context.on_alternate_stack;
}

// A program that was not written for a box may have set some by its own `syscall` instruction. One
// that was may be under a seccomp filter that forbids looking.
inline void look_for_unseen_handlers() {
  constinit static std::atomic<bool> has_looked = false;
  if (is_preloaded && !has_looked.exchange(true)) wrap_installed_handlers();
}

[[gnu::noinline]] inline Door find_door(u64 site) {
  // A static initialiser can box a call before this file's own has run.
  if (Runtime::get() == nullptr) Process::get().require_box();
  Runtime* runtime = Runtime::get();
  if (runtime == nullptr || has_borrowed_context() || is_in_unsafe_handler()) return nullptr;
  if (has_shadow_stack()) runtime->give_up(shadow_stack_failure());
  look_for_unseen_handlers();
  ++thread_edges.entries;
  turn.note_entry(site != 0);
  if (thread_edges.depth == 0) thread_edges.boxed_outside_all = site == 0;
  // The scope opens all the same, so that the thread can enter later.
  const Door stay_out = [] {};
  if (!runtime->can_afford(site)) return stay_out;
  const u64 door = runtime->entrance();
  if (door != 0 && !runtime->admits(site != 0 ? site : thread_edges.innermost_site())) {
    return stay_out;
  }
  context.inside = door != 0;
  return pointer_to<void()>(door);
}

inline Door prepare_entry(u64 site) {
  if (in_box() || runs_in_domain) return nullptr;
  const bool checks_alignment = set_alignment_check(false);
  const Door door = find_door(site);
  if (checks_alignment) set_alignment_check(true);
  return door;
}

inline bool prepare_or_end(u64 function) {
  if (run_natively([function] { return start_when_ready(), Process::get().prepare(function); }))
    end_process(1);
  return true;
}

inline Mode current_mode() { return Process::get().mode(); }

inline Stats current_statistics() { return Process::get().statistics(); }

inline int save_images(const char* path) {
  if (Runtime::get() == nullptr) return -ENODATA;
  const int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (fd < 0) return -errno;
  const int result = without_write_signals([fd] { return Process::write_images(fd); });
  return close(fd) == 0 || result != 0 ? result : -errno;
}

}  // namespace privbox::jit
