// SPDX-License-Identifier: MIT
// How a preloaded library reaches the functions that it hides.
#pragma once

#include <atomic>

namespace privbox::preload {

// Each library defines this for itself.
void* find_next(const char* name);

template <class Name>
struct Next {
  static void* get() {
    (void)&found_at_start;
    void* known = function.load(std::memory_order_relaxed);
    // Through a pointer, or the translator would follow it into the loader.
    void* (*volatile find)() = resolve;
    return known != nullptr ? known : find();
  }

  static void* resolve() { return function = find_next(Name::get()); }

  constinit static inline std::atomic<void*> function;
  // Later, dlsym would clear dlerror's message, and may be in a signal handler.
  static inline const bool found_at_start = resolve() != nullptr;
};

}  // namespace privbox::preload

#define PRIVBOX_EXPORT extern "C" [[gnu::visibility("default")]]

#define PRIVBOX_NAME(type, name)               \
  struct type {                                \
    static const char* get() { return #name; } \
  }

#define PRIVBOX_NEXT(type, name)                                             \
  ([] {                                                                      \
    PRIVBOX_NAME(Name, name);                                                \
    using Function = type;                                                   \
    return reinterpret_cast<Function*>(privbox::preload::Next<Name>::get()); \
  }())
