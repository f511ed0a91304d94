// SPDX-License-Identifier: MIT
// Ordinary code, which is linked into the vault and into the test, and must give the same in both.
#pragma once

#include <string>
#include <vector>

struct Workload {
  const char* name;
  std::string (*run)();
};

const std::vector<Workload>& workloads();
