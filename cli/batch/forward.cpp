// SPDX-License-Identifier: MIT
// The body of each PRIVBOX_BEFORE function. Its frame is a Call:
//
//     0   rdi, rsi, rdx, rcx, r8, r9
//    48   rax, which counts a variadic call's vector registers
//    64   xmm0 to xmm7
//   200   the return address
#include <cstddef>

#include "batching.hpp"

static_assert(offsetof(privbox::preload::Call, caller) == 200);

// r11 is a function that takes the Call, and returns where to go on.
asm(R"(
  .pushsection .text
  .globl privbox_forward
  .hidden privbox_forward
  .type privbox_forward, @function
privbox_forward:
  .cfi_startproc
  sub $200, %rsp
  .cfi_adjust_cfa_offset 200
  .set .Lslot, 0
  .irp register, rdi, rsi, rdx, rcx, r8, r9, rax
    mov %\register, .Lslot(%rsp)
    .set .Lslot, .Lslot + 8
  .endr
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
    movups %xmm\number, 64 + 16 * \number(%rsp)
  .endr
  mov %rsp, %rdi
  call *%r11
  mov %rax, %r11
  .set .Lslot, 0
  .irp register, rdi, rsi, rdx, rcx, r8, r9, rax
    mov .Lslot(%rsp), %\register
    .set .Lslot, .Lslot + 8
  .endr
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
    movups 64 + 16 * \number(%rsp), %xmm\number
  .endr
  add $200, %rsp
  .cfi_adjust_cfa_offset -200
  jmp *%r11
  .cfi_endproc
  .size privbox_forward, . - privbox_forward
  .popsection
)");
