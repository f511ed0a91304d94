// SPDX-License-Identifier: MIT
// The box's environment variables.
#pragma once

#include <string_view>

#include "../../base/setting.hpp"
#include "services.hpp"

namespace privbox::jit {

inline constexpr std::array<const char*, 4> kModeNames = {"off", "user", "kernel", "auto"};

inline const char* name_of(Mode mode) { return kModeNames[static_cast<u8>(mode)]; }

// `privbox run` sets these before the runtime starts.
constinit inline bool is_preloaded = false;
constinit inline const char* mode_override = nullptr;

inline Mode requested_mode() {
  const char* value = mode_override != nullptr ? mode_override : setting("PRIVBOX_MODE");
  if (value == nullptr) return Mode::automatic;
  for (std::size_t mode = 0; mode < kModeNames.size(); ++mode) {
    if (std::string_view(value) == kModeNames[mode]) return static_cast<Mode>(mode);
  }
  print(2, "privbox: unknown PRIVBOX_MODE \"%.200s\".\n  Use auto, kernel, user or off.\n", value);
  end_process(2);
}

struct Tuning {
  u32 warm_up = 400000;  // ticks before hot code is first optimised
  bool guards_data = true;
  bool weighs = false;  // tagged functions; `privbox run` weighs for itself
};

inline Tuning requested_tuning() {
  Tuning tuning;
  tuning.weighs = requested_mode() == Mode::automatic && !is_preloaded;
  tuning.warm_up = count_setting("PRIVBOX_WARM_UP", tuning.warm_up);
  if (const char* value = setting("PRIVBOX_GUARDS")) {
    tuning.guards_data = std::string_view(value) == "full";
    if (!tuning.guards_data &&
        (std::string_view(value) != "control" || requested_mode() != Mode::user)) {
      refuse_setting("PRIVBOX_GUARDS", "Use full, or with PRIVBOX_MODE=user control.");
    }
  }
  return tuning;
}

}  // namespace privbox::jit
