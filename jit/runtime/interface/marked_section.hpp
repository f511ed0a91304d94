// SPDX-License-Identifier: MIT
// Where PRIVBOX_MARKER put the functions of this program or library.
#pragma once

#include "../../common/hints.hpp"

// The linker defines these if the section exists.
extern "C" {
// NOLINTBEGIN(bugprone-reserved-identifier)
[[gnu::weak, gnu::visibility("hidden")]] extern const char __start_privbox_marked[];
[[gnu::weak, gnu::visibility("hidden")]] extern const char __stop_privbox_marked[];
// NOLINTEND(bugprone-reserved-identifier)
}

namespace privbox::jit {

[[gnu::visibility("hidden")]] inline u64 marked_start() {
  return address_of(opaque(&__start_privbox_marked[0]));
}
[[gnu::visibility("hidden")]] inline u64 marked_end() {
  return address_of(opaque(&__stop_privbox_marked[0]));
}

}  // namespace privbox::jit
