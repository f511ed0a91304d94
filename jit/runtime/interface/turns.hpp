// SPDX-License-Identifier: MIT
// A boxed thread that waits in the epoll family is an event loop, and a turn runs from one wait to
// the next. Requests wait while it translates, so it may be sent out for the rest of a turn.
#pragma once

#include "../../common/types.hpp"

namespace privbox::jit {

struct Turn {
  u32 translated;  // bytes
  bool is_in_loop;
  bool was_cut_short;  // the thread runs natively until it next waits

  void begin() { *this = {0, true, false}; }

  // A tagged function has yet to show that it waits.
  void note_entry(bool calls_tagged_function) {
    *this = {0, is_in_loop && !calls_tagged_function, false};
  }
};

// Not constinit, since callers that link privbox::compiled may be C++17.
inline thread_local Turn turn [[gnu::tls_model("initial-exec")]] = {};

}  // namespace privbox::jit
