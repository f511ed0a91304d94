// SPDX-License-Identifier: MIT
// Holds a side to what it claims, by the lines that its processes wrote to PRIVBOX_STATS.
#pragma once

#include <string>
#include <vector>

#include "catalogue.hpp"

namespace bench {

struct Account {
  std::string back_end = "off";
  double batched_calls = 0;
  double gate_calls = 0;
};

// Throws if the back end or the mode is not the one that the side's variables name.
Account checked_account(const Side& side, const std::vector<std::string>& lines);

}  // namespace bench
