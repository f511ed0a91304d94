// SPDX-License-Identifier: MIT
// Finds the functions that PRIVBOX_MARKER put in their section.
#pragma once

#include "process.hpp"

namespace privbox::jit {

// A function starts at the first instruction that the ones before it do not reach, padding aside.
inline void prepare_marked_functions(u64 start, u64 end) {
  if (Runtime::get() == nullptr) return;
  Decoder decoder;
  u64 reached = 0;
  bool runs_on = false;
  for (u64 pc = start; pc < end;) {
    const Instruction instruction = decoder.decode(pc, end);
    const ZydisMnemonic mnemonic = decoder.details().mnemonic;
    if (instruction.length == 0) return;
    if (mnemonic != ZYDIS_MNEMONIC_NOP && mnemonic != ZYDIS_MNEMONIC_INT3) {
      if (!runs_on && pc > reached) Process::get().prepare(pc);
      if (instruction.kind == Kind::branch && instruction.target < end) {
        reached = std::max(reached, instruction.target);
      }
      runs_on = instruction.falls_through();
    }
    pc = instruction.next();
  }
}

}  // namespace privbox::jit
