// SPDX-License-Identifier: MIT
// The bytes that can change protection keys. The monitor looks for them, and a box avoids them.
#pragma once

#include "types.hpp"

namespace privbox::base {

inline constexpr u64 kUnsafeSize = 3;

// WRPKRU, 0f 01 ef, or XRSTOR, 0f ae /5 with a memory operand.
inline bool is_unsafe(const u8* bytes) {
  if (bytes[0] != 0x0f) return false;
  // Volatile, or a comparison with memory could itself be encoded with these bytes.
  const volatile u8* rest = bytes + 1;
  const u8 second = rest[0];
  const u8 third = rest[1];
  return second == 0x01 ? third == 0xef : second == 0xae && (third & 0x38) == 0x28 && third < 0xc0;
}

// XRSTOR loads PKRU only if eax has bit 9. So this follows it: test eax, 0x200; jz +2; ud2.
inline constexpr u8 kXrstorCheck[] = {0xa9, 0x00, 0x02, 0x00, 0x00, 0x74, 0x02, 0x0f, 0x0b};

// `xrstor [rsp + offset]`, whose length no prefix changes.
inline constexpr u64 kStackXrstorSize = 5;

inline bool is_stack_xrstor(const u8* bytes) {
  return is_unsafe(bytes) && bytes[2] == 0x6c && bytes[3] == 0x24;
}

}  // namespace privbox::base
