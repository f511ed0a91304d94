// SPDX-License-Identifier: MIT
// Finds the bytes of WRPKRU and XRSTOR, wherever an instruction may start.
#pragma once

#include "../../../base/key_instructions.hpp"
#include "../../protocol/system.hpp"

namespace privbox::monitor {

// The first offset at or after `at` where `matches` holds, or `size`. It is tried only where the
// first byte is 0f and the second is `one` or `other`, and may read `width` bytes.
template <class Matches>
u64 find_opcode(const u8* code, u64 size, u64 at, u8 one, u8 other, u64 width, Matches matches) {
  using Block = char __attribute__((vector_size(16)));
  const auto equal = [code](u64 offset, u8 byte) {
    return peek<Block>(address_of(code + offset)) == static_cast<char>(byte);
  };
  for (; at + 16 + width <= size; at += 16) {
    const auto starts = equal(at, 0x0f) & (equal(at + 1, one) | equal(at + 1, other));
    u32 found = __builtin_ia32_pmovmskb128(reinterpret_cast<Block>(starts));
    for (; found != 0; found &= found - 1) {
      if (matches(code + at + __builtin_ctz(found))) return at + __builtin_ctz(found);
    }
  }
  for (; at + width <= size; ++at) {
    if (code[at] == 0x0f && (code[at + 1] == one || code[at + 1] == other) && matches(code + at)) {
      return at;
    }
  }
  return size;
}

inline u64 find_unsafe(const u8* code, u64 size, u64 at = 0) {
  return find_opcode(code, size, at, 0x01, 0xae, kUnsafeSize, is_unsafe);
}

}  // namespace privbox::monitor
