// SPDX-License-Identifier: MIT
#pragma once

#include <string>
#include <vector>

#include "comparison.hpp"

namespace bench {

void print_table(const Server& server, const Shape& shape, const std::vector<SideFigures>& sides);

// One object on one line.
void print_json(const Server& server, const Shape& shape, const std::vector<SideFigures>& sides);

}  // namespace bench
