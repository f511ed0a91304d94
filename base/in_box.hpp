// SPDX-License-Identifier: MIT
// How code finds out that it runs translated: by an 8-byte NOP that the translator takes for a
// jump.
#pragma once

namespace privbox::base {

// Its SIB byte, after 0f 1f 84. The displacement follows, and is relative as a jump's is.
inline constexpr unsigned char kBoxedJumpMark = 0xd1;

// Discovery does not follow the native side of this test, which keeps the runtime out of the box.
[[gnu::always_inline]] inline bool in_box() {
  asm goto(".byte 0x0f, 0x1f, 0x84, %c0; .long %l[boxed] - . - 4"
           :
           : "i"(kBoxedJumpMark)
           :
           : boxed);
  return false;
boxed:
  return true;
}

}  // namespace privbox::base
