// SPDX-License-Identifier: MIT
// What a program offers to the shared libraries that tag functions. The two are built apart, so a
// table with other members or meanings needs another number.
#pragma once

#include "services.hpp"

namespace privbox::jit {

struct ModuleServices {
  // Starts the runtime, and translates the library's section of marked functions.
  void (*add_module)(u64 marked_start, u64 marked_end);
  int (*load)(void (*function)());
  bool (*prepare_or_end)(u64 function);

  // `stack` lies just below the frame that holds the scope. Each result goes to its `end`.
  int (*begin_box)(u64 site, u64 stack);
  void (*end_box)(const int* scope);
  int (*begin_outside)(u64 stack);
  void (*end_outside)(const int* scope);

  Mode (*mode)();
  Stats (*statistics)();
  int (*save_images)(const char* path);
};

}  // namespace privbox::jit

extern "C" {
[[gnu::weak,
  gnu::visibility("default")]] extern const privbox::jit::ModuleServices privbox_module_services_1;
}
