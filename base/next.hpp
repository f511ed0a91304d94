// SPDX-License-Identifier: MIT
// How a function of ours reaches the one of the same name that it hides.
#pragma once

#include <atomic>

namespace privbox::base {

// `Hidden::find()` asks the loader, and `Hidden::place()` keeps the answer.
template <class Hidden, class Function = void>
struct Next {
  static Function* get() {
    (void)&found_at_start;
    void* known = Hidden::place().load(std::memory_order_relaxed);
    if (known == nullptr) {
      // Through a pointer, or the translator would follow it into the loader.
      void* (*volatile find)() = resolve;
      known = find();
    }
    return reinterpret_cast<Function*>(known);
  }

  template <class... Arguments>
  auto operator()(Arguments... arguments) const {
    return get()(arguments...);
  }

  static void* resolve() { return Hidden::place() = Hidden::find(); }

  // Later, dlsym would clear dlerror's message, and may be in a signal handler.
  static inline const bool found_at_start = Hidden::place() != nullptr || resolve() != nullptr;
};

}  // namespace privbox::base
