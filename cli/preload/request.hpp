// SPDX-License-Identifier: MIT
// What `privbox run` asked for. The program never sees the variables that carried it.
#pragma once

#include <array>
#include <atomic>
#include <climits>

namespace privbox::preload {

struct Request {
  bool everything = false;
  bool profiled = false;
  std::array<char, PATH_MAX> library{};
  std::array<char, 64> run_entry{};  // "PRIVBOX_RUN=..."; empty if nothing was asked
};

const Request& request();

// The definition that the preloaded library hides.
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

// From now on, boxes the threads that make many system calls.
void watch_system_calls(bool only_for_gain);

// For `privbox profile`.
void start_sampling();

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
