// SPDX-License-Identifier: MIT
// Code outside the loaded objects can change at any time, so it runs natively. To get the thread
// back afterwards, its return address is swapped for a trampoline that stands for that address for
// good. The trampolines keep no state and have unwind tables, so longjmp and exceptions pass them.
#pragma once

#include <algorithm>
#include <span>

#include "../../common/types.hpp"

// Trampoline i is `nop; call common; .long target_i - .` in 16 bytes. The escapes say that its
// return address is at rip + 5 + *(u32 *)(rip + 5), and that rsp is the CFA minus 8: it claims a
// slot that it does not have, since the unwinder tells frames apart by their CFA.
asm(R"(
.ifndef privbox_return_trampolines
.pushsection .text.privbox_returns, "axG", @progbits, privbox_return_trampolines, comdat
.weak privbox_return_trampolines
.hidden privbox_return_trampolines
.type privbox_return_trampolines, @function
.p2align 4
privbox_return_trampolines:
  .cfi_startproc
  .cfi_escape 0x16, 7, 2, 0x38, 0x1c
  .cfi_escape 0x10, 16, 6, 0x80, 5, 0x12, 0x94, 4, 0x22
  .set .Lprivbox_index, 0
  .rept 512
  nop
  call .Lprivbox_return_common
  .long privbox_return_targets + 8 * .Lprivbox_index - .
  .fill 6, 1, 0xcc
  .set .Lprivbox_index, .Lprivbox_index + 1
  .endr
  .cfi_endproc
.Lprivbox_return_common:
  push %rax
  push %rcx
  mov 16(%rsp), %rax
  mov (%rax), %ecx
  mov (%rax, %rcx), %rax
  mov %rax, 16(%rsp)
  pop %rcx
  pop %rax
  jmp *privbox_return_targets + 8 * 512(%rip)
.size privbox_return_trampolines, . - privbox_return_trampolines
.section .bss.privbox_returns, "awG", @nobits, privbox_return_trampolines, comdat
.weak privbox_return_targets
.hidden privbox_return_targets
.p2align 3
privbox_return_targets:
  .zero 8 * 513
.popsection
.endif
)");

extern "C" {
[[gnu::visibility("hidden")]] extern const char privbox_return_trampolines[];
// 512 return addresses, then the door that a trampoline goes on to.
[[gnu::visibility("hidden")]] extern std::uint64_t privbox_return_targets[];
}

namespace privbox::jit {

// Needs the runtime's lock. Returns `address` itself once all the trampolines are taken.
inline u64 return_trampoline_for(u64 address, u64 door) {
  const std::span targets(privbox_return_targets, 512);
  const auto target =
      std::ranges::find_if(targets, [&](u64 taken) { return taken == address || taken == 0; });
  if (target == targets.end()) return address;
  *target = address;
  privbox_return_targets[targets.size()] = door;
  return address_of(privbox_return_trampolines) + 16 * (target - targets.begin()) + 1;
}

}  // namespace privbox::jit
