// SPDX-License-Identifier: MIT
// Finds the code that a vault can reach. Nothing is translated later, so this errs on the side of
// too much: every code address that the program's data holds counts as reached.
#pragma once

#include <set>

#include "elf_file.hpp"

namespace privbox::vault {

struct Case {
  Address table;
  Address target;
};

struct Reachable {
  std::set<Address> instructions;
  // Where an indirect branch, an exception or a privcall may arrive.
  std::set<Address> indirect_targets;
  std::set<Address> landing_pads;
  // The start and the end of each function that takes the address of a label of its own.
  std::map<Address, Address> functions_with_labels;

  // The code addresses that the program holds, each by the place that holds it.
  std::map<Address, Address> constants;  // in an instruction
  std::map<Address, Address> pointers;   // in 8 bytes of data
  std::map<Address, Case> offsets;       // in 4 bytes of a switch's table
};

Reachable discover(const ElfFile& file, const std::vector<Address>& roots);

}  // namespace privbox::vault
