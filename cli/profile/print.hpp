// SPDX-License-Identifier: MIT
#pragma once

#include <ostream>

#include "../../base/host.hpp"
#include "loops.hpp"

namespace privbox::cli {

inline constexpr uint64_t kFewestCalls = 1000;

// `blind_spots` has a line for each thing that the loops leave out.
void print_profile(std::ostream& out, const std::vector<Loop>& loops, const base::Host& host,
                   const std::string& blind_spots);

}  // namespace privbox::cli
