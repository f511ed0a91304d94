// SPDX-License-Identifier: MIT
// Instructions that do nothing natively and mean something to the translator. Each is an 8-byte
// `nop [base + index + disp32]` with a SIB byte that no compiler or assembler pads with.
#pragma once

#include "../../base/in_box.hpp"
#include "types.hpp"

namespace privbox::jit {

enum Marker : unsigned char {
  kJumpIfBoxed = kBoxedJumpMark,
  kLeaveFinished = 0xd2,
  kLeaveOutside = 0xd3,
};

// Returns natively, and says whether it was called from a box.
template <Marker kMarker>
[[gnu::noinline]] bool leave_box() {
  if (!in_box()) return false;
  asm volatile(".byte 0x0f, 0x1f, 0x84, %c0; .long 0" : : "i"(kMarker) : "memory");
  return true;
}

// Hides a pointer's value from the optimiser, and so from discovery.
template <class T>
[[gnu::always_inline]] inline T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer) : : "memory");
  return pointer;
}

// The barriers keep the compiler from moving any of the body's work out of its scope.
template <class Body>
[[gnu::noinline]] decltype(auto) call_body(Body& body) {
  return (*opaque(&body))();
}

[[gnu::always_inline]] inline u64 stack_pointer() {
  u64 value = 0;
  asm volatile("mov %%rsp, %0" : "=r"(value));
  return value;
}

}  // namespace privbox::jit
