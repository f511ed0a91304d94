// SPDX-License-Identifier: MIT
// The part of the C interface that is the same in a program and in a shared library.
#include <privbox.h>

#include <privbox/box.hpp>

#include "../base/setting.hpp"

int privbox_inside() { return privbox::inside() ? 1 : 0; }

const char* privbox_mode() { return privbox::base::kModeNames[static_cast<int>(privbox::mode())]; }

void privbox_get_stats(privbox_stats* stats) {
  const privbox::Stats own = privbox::stats();
  *stats = {own.gate_calls, own.side_exits, own.translated_bytes, own.startup_us};
}

int privbox_save_image(const char* path) { return privbox::save_image(path); }
