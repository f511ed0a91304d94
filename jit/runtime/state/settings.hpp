// SPDX-License-Identifier: MIT
// The box's environment variables.
#pragma once

#include <string_view>

#include "../../../base/setting.hpp"
#include "../interface/services.hpp"

namespace privbox::jit {

inline const char* name_of(Mode mode) { return kModeNames[static_cast<u8>(mode)]; }

// `privbox run` sets these before the runtime starts.
constinit inline bool is_preloaded = false;
constinit inline bool boxes_everything = false;
constinit inline const char* mode_override = nullptr;

inline Mode requested_mode() {
  const char* value = mode_override != nullptr ? mode_override : setting("PRIVBOX_MODE");
  return value != nullptr ? static_cast<Mode>(mode_index(value)) : Mode::automatic;
}

struct Tuning {
  u32 warm_up = 400000;  // ticks before hot code is first optimised
  u64 pace = 0;          // the bytes that an event loop translates in one turn, or 0 for any number
  bool guards_data = true;
  bool weighs = false;  // what the box saves against what it costs
};

inline Tuning requested_tuning() {
  Tuning tuning;
  tuning.weighs = requested_mode() == Mode::automatic && !boxes_everything;
  tuning.warm_up = count_setting("PRIVBOX_WARM_UP", tuning.warm_up);
  constexpr u32 kAutoPaceKib = 32;
  const u32 pace_kib = requested_mode() == Mode::automatic ? kAutoPaceKib : 0;
  tuning.pace = u64{count_setting("PRIVBOX_PACE", pace_kib)} << 10;
  if (const char* value = setting("PRIVBOX_GUARDS")) {
    tuning.guards_data = std::string_view(value) == "full";
    const bool may_reach_ring_0 = requested_mode() != Mode::user && requested_mode() != Mode::off;
    if (!tuning.guards_data && (std::string_view(value) != "control" || may_reach_ring_0)) {
      refuse_setting("PRIVBOX_GUARDS", "Use full, or with PRIVBOX_MODE=user control.");
    }
  }
  return tuning;
}

}  // namespace privbox::jit
