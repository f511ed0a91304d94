// SPDX-License-Identifier: MIT
// The environment variables. A setuid program ignores them all.
#pragma once

#include <charconv>
#include <cstdlib>

#include "system.hpp"
#include "yes_or_no.hpp"

namespace privbox::base {

// Null if the variable is unset or empty.
inline const char* setting(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

[[noreturn]] inline void refuse_setting(const char* name, const char* remedy) {
  complain("cannot use ", name, "=\"", Clipped{setting(name), 200}, "\".\n  ", remedy);
  end_process(2);
}

inline bool switch_setting(const char* name, bool fallback) {
  const char* value = setting(name);
  const std::optional<bool> is_on = value != nullptr ? yes_or_no(value) : fallback;
  if (!is_on) refuse_setting(name, kYesOrNoRemedy);
  return *is_on;
}

inline constexpr std::array<const char*, 4> kModeNames = {"off", "user", "kernel", "auto"};

// The place in kModeNames of a value of PRIVBOX_MODE.
inline u8 mode_index(const char* value) {
  const auto* found = std::ranges::find(kModeNames, std::string_view(value));
  if (found != kModeNames.end()) return found - kModeNames.begin();
  complain("unknown PRIVBOX_MODE \"", Clipped{value, 200}, "\".\n  Use auto, kernel, user or off.");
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
