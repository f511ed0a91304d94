// SPDX-License-Identifier: MIT
#pragma once

#include <ostream>

#include "../../base/host.hpp"
#include "loops.hpp"

namespace privbox::cli {

void print_profile(std::ostream& out, const std::vector<Loop>& loops, const base::Host& host);

}  // namespace privbox::cli
