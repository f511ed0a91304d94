// SPDX-License-Identifier: MIT
// The environment variables. A setuid program ignores them all.
#pragma once

#include <charconv>
#include <cstdlib>

#include "system.hpp"

namespace privbox::base {

// Null if the variable is unset or empty.
inline const char* setting(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

[[noreturn]] inline void refuse_setting(const char* name, const char* remedy) {
  print(2, "privbox: cannot use %s=\"%.200s\".\n  %s\n", name, setting(name), remedy);
  end_process(2);
}

inline u32 count_setting(const char* name, u32 fallback) {
  const char* value = setting(name);
  if (value == nullptr) return fallback;
  const char* end = value + std::strlen(value);
  u32 count = 0;
  const auto [stop, error] = std::from_chars(value, end, count);
  if (error != std::errc() || stop != end || count == 0) {
    refuse_setting(name, "Use a number from 1 to 4294967295.");
  }
  return count;
}

}  // namespace privbox::base
