// SPDX-License-Identifier: MIT
// Where the gates and glibc call the monitor. They can pass it nothing, so this file alone knows
// where the Monitor is. Everything else is handed the parts that it needs.
#pragma once

#include "../core/gate_code.hpp"
#include "../loop/arrival.hpp"
#include "hook_code.hpp"
#include "host_calls.hpp"
#include "host_signals.hpp"

namespace privbox::monitor {

// The last two are for a thread that has not raised its rights, and so cannot read the Monitor.
struct Running {
  Monitor* monitor;
  Own* own;
  Descriptors* descriptors;
};

constinit inline Running running{};

// NOLINTBEGIN(bugprone-macro-parentheses): it is a declaration
#define PRIVBOX_ENTRY(declaration, name) \
  [[gnu::visibility("hidden")]] inline declaration asm("privbox_domain_" #name)
// NOLINTEND(bugprone-macro-parentheses)
PRIVBOX_ENTRY(bool on_signal(Thread* thread, ucontext_t* frame, siginfo_t* info, u64 fs),
              on_signal);
PRIVBOX_ENTRY(void on_foreign_signal(int number, siginfo_t* info, ucontext_t* frame),
              on_foreign_signal);
PRIVBOX_ENTRY(void on_first_event(Thread* thread, Event event), on_first_event);
PRIVBOX_ENTRY(i64 on_host_call(const CallPacket* call), on_host_call);
#undef PRIVBOX_ENTRY

// Only the assembly calls these, so naming them is what brings them into the program.
inline void link_gates() {
  asm volatile("" ::"r"(&gate_code), "r"(&hook_code), "r"(&on_signal), "r"(&on_foreign_signal),
               "r"(&on_host_call), "r"(&on_first_event));
}

inline bool on_signal(Thread* thread, ucontext_t* frame, siginfo_t* info, u64 fs) {
  return take_signal(*running.own, thread, frame, info, fs);
}

inline void on_foreign_signal(int number, siginfo_t* info, ucontext_t* frame) {
  take_foreign_signal(*running.monitor, number, info, frame);
}

inline void on_first_event(Thread* thread, Event event) {
  serve_host(*running.monitor, thread, event);
}

inline i64 on_host_call(const CallPacket* call) {
  // A boxed server closes its connections without leaving the box.
  const auto first = static_cast<u32>(call->arguments[0]);
  if (call->number == SYS_close && !running.descriptors->any_owned(first, first))
    return kLetThrough;
  return outside_box([call] {
    return is_closing(call->number) ? host_close(*running.own, *running.descriptors, *call)
                                    : host_call(*running.monitor, *call);
  });
}

// Returns 0 once the calling thread of the host can use the gate.
inline i64 admit(Error& error) { return admit_thread(*running.monitor, error); }

inline void watch_forks() {
  const auto before = [] { outside_box([] { return before_fork(running.own->lock), 0; }); };
  const auto after = [] { outside_box([] { return after_fork(*running.monitor), 0; }); };
  pthread_atfork(before, after, after);
}

// Runs in the host, for a library's clone.
inline i64 spawn_host_thread(void*, void* birth) {
  const auto run = [](void* own_birth) -> void* {
    Error error;
    const Letter<request::RunThread> letter{{address_of(own_birth)}, 0};
    if (admit(error) != 0 || send_from_host(Op::run_thread, &letter) != 0) {
      const Raised raised;
      static_cast<Birth*>(own_birth)->announce(-EAGAIN);
    }
    return nullptr;
  };
  pthread_t thread{};
  if (const int error = pthread_create(&thread, nullptr, run, birth)) return -error;
  return -pthread_detach(thread);
}

}  // namespace privbox::monitor
