// SPDX-License-Identifier: MIT
// All that the public header needs of the monitor. It works in the host and in a domain.
#pragma once

#include "requests.hpp"

namespace privbox::monitor {

// A template has one definition, in services.hpp, whether the program includes that or links
// privbox::compiled. And a file that makes no domain gets no code for it.
template <class = void>
struct Services {
  static i64 send(Op op, const void* letter, Error* error);
  [[noreturn]] static void abort_with(const Error& error);
  static bool is_in_domain();
  static Interception interception();
  static void* allocate(u64 domain, u64 size);
  static void release(u64 domain, void* block);
  static bool load_library(u64 domain, const char* name, Error& error);
  static u64 find_function(u64 domain, const char* name, Error& error);
};

#ifdef PRIVBOX_COMPILED
extern template struct Services<>;
#endif

// A failure is negative, and fills in the error.
template <class Request>
i64 ask(const Request& request, Error* error = nullptr) {
  const Letter<Request> letter{request, address_of(error)};
  return Services<>::send(Request::kOp, &letter, error);
}

}  // namespace privbox::monitor
