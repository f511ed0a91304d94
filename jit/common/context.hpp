// SPDX-License-Identifier: MIT
// A thread's state, as the translated code, the doors and the runtime all see it.
#pragma once

#include <array>
#include <cstddef>

#include "registers.hpp"

namespace privbox::jit {

// The program's registers that are not in the CPU's, each in a home of its own.
struct Homes {
  u64 pc;
  std::array<u64, 16> regs;
};

// It lives in static TLS: ring 3 finds it through fs, and a box finds the rest of TLS through it.
struct Context {
  Homes homes;
  u64 base;         // what r9 holds in the box: the address of homes.regs
  u64 floor;        // of the return stack, at the top of the runtime's own stack
  u64 target;       // where native execution goes on
  u64 signal_mask;  // the program's, while the runtime has all signals blocked
  u64 gate_calls;   // those made in ring 3
  u64 side_exits;
  u64 generation;           // of the box that this thread is set up for, or 0
  u64 recent_calls;         // in mode `auto`, the system calls that no account has yet
  u32 ticks_left;           // heads to pass before the next Exit::relink
  u32 stale;                // the table was emptied: go through it after the next system call
  u32 last_branch;          // the offset in the box of the latest indirect branch or return
  bool on_alternate_stack;  // or was, until it jumped out of that handler
  bool inside;              // the program is running boxed, or is on its way in
};

constinit inline thread_local Context context [[gnu::tls_model("initial-exec")]] = {};

inline constexpr i32 kContextBias = offsetof(Context, homes) + offsetof(Homes, regs);

constexpr Address context_field(std::size_t offset) {
  return at(kContext, static_cast<i64>(offset) - kContextBias);
}
constexpr Address home(Reg reg) { return at(kContext, i64{8} * reg); }

inline constexpr Address kPcHome = context_field(offsetof(Context, homes) + offsetof(Homes, pc));

// r9 minus the thread pointer: the same in every thread.
inline i32 context_tls_offset() {
  u64 thread_pointer = 0;
  asm("mov %%fs:0, %0" : "=r"(thread_pointer));
  return static_cast<i32>(address_of(&context) + kContextBias - thread_pointer);
}

// Why a thread left the box; r11 holds it at PRIVBOX_LEAVE. Any larger value means `untranslated`.
enum class Exit : u8 {
  finished,     // the boxed call is over
  outside,      // privbox::outside
  instruction,  // not on the allowlist
  system_call,  // one that the runtime must see
  address,      // a pointer with bit 63 set
  flags,        // a call that passes or returns a value in the flags
  relink,       // much code has run that is not optimised
  refused,      // the kernel turned an invoke down
  forked,       // the child of a fork is coming back in
  debugger,     // one may have set breakpoints
  untranslated,
  foreign,  // code that was made or patched at run time, or a restartable sequence
  signal,
};

inline constexpr std::size_t kExitKinds = static_cast<std::size_t>(Exit::signal) + 1;

}  // namespace privbox::jit
