// SPDX-License-Identifier: MIT
// How a preloaded library reaches the functions that it hides.
#pragma once

#include "../../base/next.hpp"

namespace privbox::preload {

// Each library defines this for itself.
void* find_next(const char* name);

template <class Name>
struct Hidden {
  static void* find() { return find_next(Name::get()); }
  static std::atomic<void*>& place() { return function; }

  constinit static inline std::atomic<void*> function;
};

template <class Name>
using Next = base::Next<Hidden<Name>>;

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
