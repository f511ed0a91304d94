// SPDX-License-Identifier: MIT
// scopes.hpp and the services for a shared library, which has no runtime but its program's.
#pragma once

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <type_traits>

#include "../../common/hints.hpp"
#include "marked_section.hpp"
#include "module_services.hpp"

// Each library has its own of all this, or the loader would never unload the first.
#pragma GCC visibility push(hidden)

namespace privbox::jit {
namespace without_runtime {

inline void add_module(u64 /*marked_start*/, u64 /*marked_end*/) {
  const char* setting = std::getenv("PRIVBOX_MODE");
  const std::string_view mode = setting != nullptr ? setting : "";
  if (mode != "kernel" && mode != "user") return;
  std::fputs(
      "privbox: a shared library's tags have no effect, since the program exports no runtime.\n"
      "  Link the program with privbox::compiled or privbox::c.\n",
      stderr);
}

inline constexpr ModuleServices kServices{add_module,
                                          [](void (*)()) { return 0; },
                                          [](u64) { return true; },
                                          [](u64, u64) { return 0; },
                                          [](const int*) {},
                                          [](u64) { return 0; },
                                          [](const int*) {},
                                          [] { return Mode::off; },
                                          [] { return Stats{}; },
                                          [](const char*) { return -ENODATA; }};

}  // namespace without_runtime

inline const ModuleServices& program() {
  const ModuleServices* exported = opaque(&privbox_module_services_1);
  return exported != nullptr ? *exported : without_runtime::kServices;
}

inline const bool is_added = (program().add_module(marked_start(), marked_end()), true);

inline bool prepare_or_end(u64 function) { return program().prepare_or_end(function); }
inline Mode current_mode() { return program().mode(); }
inline Stats current_statistics() { return program().statistics(); }
inline int save_images(const char* path) { return program().save_images(path); }

inline namespace in_module {

class Scope {
 public:
  Scope(int begun, void (*end)(const int*)) : begun_(begun), end_(end) {}
  Scope(const Scope&) = delete;
  ~Scope() { end_(&begun_); }

 private:
  int begun_;
  void (*end_)(const int*);
};

template <class Body>
[[gnu::noinline]] decltype(auto) run_boxed(Body& body) {
  const Scope scope(program().begin_box(address_of(&call_body<Body>), stack_pointer()),
                    program().end_box);
  return call_body(body);
}

// The program's services leave the box by themselves.
template <Marker kMarker = kLeaveFinished, class Body>
[[gnu::noinline]] decltype(auto) run_natively(Body&& body) {
  if constexpr (kMarker == kLeaveFinished) {
    return body();
  } else {
    const Scope scope(program().begin_outside(stack_pointer()), program().end_outside);
    return opaque(&call_body<std::remove_reference_t<Body>>)(body);
  }
}

}  // namespace in_module
}  // namespace privbox::jit

#pragma GCC visibility pop
