// SPDX-License-Identifier: MIT
// What a program may turn on in the CPU at any time, and the runtime's own code cannot run under.
#pragma once

#include "../../common/types.hpp"

namespace privbox::jit {

inline constexpr u64 kTrapFlag = 0x100;
inline constexpr u64 kAlignmentCheck = 0x40000;

// Returns whether it was on. Not for a leaf function, whose red zone this overwrites.
[[gnu::always_inline]] inline bool set_alignment_check(bool on) {
  asm volatile("" ::: "memory");
  const u64 flags = __builtin_ia32_readeflags_u64();
  const bool was_on = (flags & kAlignmentCheck) != 0;
  if (was_on != on) __builtin_ia32_writeeflags_u64(flags ^ kAlignmentCheck);
  asm volatile("" ::: "memory");
  return was_on;
}

// Natively only. Without one, the instruction does nothing.
[[gnu::always_inline]] inline bool has_shadow_stack() {
  u64 pointer = 0;
  asm volatile("rdsspq %0" : "+r"(pointer));
  return pointer != 0;
}

}  // namespace privbox::jit
