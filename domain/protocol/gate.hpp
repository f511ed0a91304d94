// SPDX-License-Identifier: MIT
// How a thread gets to the monitor, and how it arrives in a domain.
#pragma once

#include "home.hpp"

namespace privbox::monitor {

// From the host or a domain. It is in core/gate_code.hpp.
[[gnu::visibility("hidden")]] i64 gate(Op op, const void* letter) asm("privbox_domain_gate");

// For code that is known to run in a domain, or on a thread that the monitor has admitted.
template <class Request>
i64 ask_directly(const Request& request) {
  const Letter<Request> letter{request, 0};
  return gate(Request::kOp, &letter);
}

// Where every call into a domain begins. The fourth argument's register is taken.
using Enter = i64(void* packet, void* object, Entry* entry, u64, Home* home);

// Of the host's auxiliary vector.
struct Machine {
  u64 vdso;
  u64 features;
  u64 more_features;
  u64 signal_stack;
};

// What a confined program's first Entry gets. The texts lie in the domain's heap, one after the
// other: the path to map, the path that exec was given, the arguments, the variables.
struct ProgramStart {
  char* texts;
  u64 argument_count;
  u64 variable_count;
  u64 random[2];
  u64 ids[4];
};

}  // namespace privbox::monitor
