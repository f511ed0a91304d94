// SPDX-License-Identifier: MIT
// General registers by their hardware numbers, and their roles in docs/internals/sandbox.md.
#pragma once

#include "types.hpp"

namespace privbox::jit {

enum Reg : u8 { rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, no_reg = 16 };

using RegSet = u16;

constexpr RegSet bit(Reg reg) { return static_cast<RegSet>(1U << reg); }

inline constexpr Reg kContext = r9;
inline constexpr Reg kStack = r10;
inline constexpr Reg kScratch = r11;

// The program's registers that live in the context while it is boxed.
inline constexpr RegSet kDisplaced = bit(r9) | bit(r10) | bit(r11);

// What a clamp makes of a pointer with bit 63 set.
inline constexpr u64 kClamped = 1;

constexpr bool is_displaced(Reg reg) { return (bit(reg) & kDisplaced) != 0; }

// A memory operand.
struct Address {
  Reg base = no_reg;
  Reg index = no_reg;
  u8 shift = 0;
  i32 displacement = 0;
};

constexpr Address at(Reg base, i64 displacement = 0) {
  return {base, no_reg, 0, static_cast<i32>(displacement)};
}

constexpr bool fits_i32(i64 value) { return value == static_cast<i32>(value); }

}  // namespace privbox::jit
