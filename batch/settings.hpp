// SPDX-License-Identifier: MIT
// The batching loop's environment variables.
#pragma once

#include <optional>
#include <string_view>

#include "../base/setting.hpp"

namespace privbox::batch::core {

using namespace base;

enum class Choice : u8 { off, calls, uring, automatic };

inline constexpr std::array<const char*, 4> kChoiceNames = {"off", "calls", "uring", "auto"};

inline const char* name_of(Choice choice) { return kChoiceNames[static_cast<u8>(choice)]; }

inline std::optional<Choice> choice_named(std::string_view name) {
  const auto* found = std::ranges::find(kChoiceNames, name);
  if (found == kChoiceNames.end()) return std::nullopt;
  return static_cast<Choice>(found - kChoiceNames.begin());
}

// `mode` is the box's, or null.
inline Choice requested_choice(const char* mode = setting("PRIVBOX_MODE")) {
  const bool is_off = mode != nullptr && mode_index(mode) == mode_index("off");
  const char* value = setting("PRIVBOX_BATCH");
  if (value == nullptr) return is_off ? Choice::off : Choice::automatic;
  const std::optional<Choice> choice = choice_named(value);
  if (!choice) refuse_setting("PRIVBOX_BATCH", "Use auto, uring, calls or off.");
  return *choice;
}

// How many descriptors must be ready for a turn to be batched.
inline u32 requested_least() { return count_setting("PRIVBOX_BATCH_LEAST", 2); }

}  // namespace privbox::batch::core
