// SPDX-License-Identifier: MIT
// Finds the functions that PRIVBOX_MARKER put in their section.
#pragma once

#include "process.hpp"

// The linker defines these if the section exists.
extern "C" {
// NOLINTBEGIN(bugprone-reserved-identifier)
[[gnu::weak, gnu::visibility("hidden")]] extern const char __start_privbox_marked[];
[[gnu::weak, gnu::visibility("hidden")]] extern const char __stop_privbox_marked[];
// NOLINTEND(bugprone-reserved-identifier)
}

namespace privbox::jit {

// A function starts at the first instruction that the ones before it do not reach, padding aside.
inline void prepare_marked_functions() {
  if (Runtime::get() == nullptr) return;
  const u64 end = address_of(opaque(&__stop_privbox_marked[0]));
  Decoder decoder;
  u64 reached = 0;
  bool runs_on = false;
  for (u64 pc = address_of(opaque(&__start_privbox_marked[0])); pc < end;) {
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
