// SPDX-License-Identifier: MIT
// What .eh_frame tells of a program: where its functions lie, even those that have no symbol, and
// where exceptions land.
#pragma once

#include <map>
#include <vector>

#include "elf_file.hpp"

namespace privbox::vault {

struct Function {
  Address end;
  std::vector<Address> landing_pads;
};

std::map<Address, Function> read_unwind_tables(const ElfFile& file);

}  // namespace privbox::vault
