// SPDX-License-Identifier: MIT
// Puts translated code and the program's data together, as the kernel takes them.
#pragma once

#include "translate.hpp"

namespace privbox::vault {

Code build_image(const ElfFile& file, const Reachable& reachable, const Translation& translation,
                 std::uint64_t heap_size);

}  // namespace privbox::vault
