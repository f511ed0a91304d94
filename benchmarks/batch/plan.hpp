// SPDX-License-Identifier: MIT
// What the command line asks of bench-batch.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "catalogue.hpp"

namespace bench {

extern const char* const usage;

struct Plan {
  std::vector<Server> servers;
  std::vector<Shape> shapes;
  std::vector<Side> sides;  // "stock" first
  std::string nginx = "/usr/sbin/nginx";
  int starts = 3;
  int rounds = 20;
  int slice_ms = 50;
  int warm_ms = 300;
  bool json = false;
  bool help = false;
};

// Throws std::invalid_argument.
Plan parse_plan(std::span<char*> arguments);

}  // namespace bench
