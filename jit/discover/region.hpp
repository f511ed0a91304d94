// SPDX-License-Identifier: MIT
// What discovery hands to translation, and what earlier translations left for both.
#pragma once

#include "../common/address_map.hpp"
#include "instruction.hpp"

namespace privbox::jit {

// Straight-line instructions, [first, end) of a region.
struct Run {
  u64 pc;
  u32 first;
  u32 end;
};

// The instructions that one image will hold.
struct Region {
  // Real code grows to a third of what PRIVBOX_IMAGE_MAX_CODE allows for this many.
  static constexpr u32 kMaxInstructions = 140000;

  Vector<Instruction> instructions = vector_with_room<Instruction>(kMaxInstructions);
  Vector<Run> runs = vector_with_room<Run>(8192);  // in the order of the image
  // Known already, but not yet reachable through the table.
  Vector<u64> new_entries;
  // Hot code that seldom calls the kernel. It is worth longer guards that the CPU runs faster.
  bool computes = false;
};

// A native address that an earlier image translated. Offsets are from the start of the box.
struct Translated {
  u32 label;
  FlagSet live_flags;
  u8 landing_size;  // it lies just before the label; 0 if it has none
  bool entry : 1;
  bool return_site : 1;
};

using Translations = AddressMap<Translated>;

struct Options {
  i32 context_tls_offset = 0;
  // Discovery follows no more calls once it has this many instructions.
  u32 budget = 8000;
  // With this many it starts no more blocks, even of a function that it has begun.
  u32 limit = Region::kMaxInstructions;
  // The ABI lets a call and a return destroy the flags. Some assembly code does not.
  bool flags_cross_calls = false;
  bool counts_system_calls = false;
  bool checks_keep_zero_flag = true;
  // A check of the base alone is cheaper than one of the sum, but fails if only the sum is valid.
  bool checks_bases = true;
  // Without, the verifier rejects the code. It shows what hardware like SPAP would save.
  bool guards_data = true;
};

}  // namespace privbox::jit
