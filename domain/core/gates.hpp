// SPDX-License-Identifier: MIT
// The monitor's assembly, as its C++ sees it. The code is in gate_code.hpp and start/hook_code.hpp.
#pragma once

#include <csignal>

#include "layout.hpp"

namespace privbox::monitor {

inline constexpr u64 kMagic = 0x31304d4f44584250;  // before the signal entry
inline constexpr i64 kLetThrough = kRestart;  // from on_host_call: the call is still to be made

struct Thread;

// NOLINTBEGIN(bugprone-macro-parentheses): it is a declaration
#define PRIVBOX_LABEL(declaration, name) \
  [[gnu::visibility("hidden")]] declaration asm("privbox_domain_" #name)
// NOLINTEND(bugprone-macro-parentheses)

// From the host only, with signals blocked.
PRIVBOX_LABEL(void set_rights(u32 rights), set_rights);
// From the monitor. Runs the thread's context until it comes back.
PRIVBOX_LABEL(Event leave(Passage* thread, const Tail* tail, u8 selector), leave);
// From the monitor. These run with the rights in the thread's View.
PRIVBOX_LABEL(i64 borrow_call(Passage* thread, const CallPacket* call), borrow_call);
PRIVBOX_LABEL(i64 borrow_copy(Passage* thread, u64 to, u64 from, u64 size), borrow_copy);

namespace label {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declarator
#define PRIVBOX_PLACE(name) PRIVBOX_LABEL(extern const char name[], name)
PRIVBOX_PLACE(start);
PRIVBOX_PLACE(gate_committed);
PRIVBOX_PLACE(delegate_entry);
PRIVBOX_PLACE(leave_start);
PRIVBOX_PLACE(leave_end);
PRIVBOX_PLACE(borrow_check);
PRIVBOX_PLACE(borrow_syscall);
PRIVBOX_PLACE(borrow_abort);
PRIVBOX_PLACE(borrow_move);
PRIVBOX_PLACE(borrow_fault);
PRIVBOX_PLACE(signal_entry);
PRIVBOX_PLACE(end);
PRIVBOX_PLACE(begin_call);
PRIVBOX_PLACE(first_event);
PRIVBOX_PLACE(host_hook);
PRIVBOX_PLACE(own_call_hook);
PRIVBOX_PLACE(own_call_xrstor);
PRIVBOX_PLACE(own_call_checked);
#undef PRIVBOX_PLACE
}  // namespace label
#undef PRIVBOX_LABEL

inline bool is_between(u64 address, const char* start, const char* end) {
  return address >= address_of(start) && address < address_of(end);
}

// The scanner leaves these bytes as they are.
inline bool is_in_gate_code(u64 address) {
  return is_between(address, label::start, label::end) ||
         is_between(address, label::own_call_xrstor, label::own_call_checked);
}

}  // namespace privbox::monitor
