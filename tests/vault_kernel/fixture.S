// SPDX-License-Identifier: MIT
// A vault written by hand, whose privcalls let a test do as it likes in ring 2.
#define __ASSEMBLY__
#include "fixture.h"

#define DOOR(name) fixture_code + PRIVBOX_VAULT_##name - PRIVBOX_VAULT_CODE
#define KEPT rbx, rbp, r8, r9, r12, r13, r14, r15
#define SIXTEEN 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15

.set slots, 0
.macro slot name
  .set slot_\name, slots
  .set slots, slots + 1
  .pushsection .rodata.slots, "a"
  .long 8f - fixture_code + PRIVBOX_VAULT_CODE
  .popsection
8:
  endbr64
.endm

.macro dispatch
  mov %r11d, %r11d
  not %r11
  jmp *%gs:(, %r11, 8)
.endm

.macro load_secret
  mov $FIXTURE_SECRET, %eax
  mov %gs:(%eax), %rax
.endm

// Copies rax to the registers that a door keeps.
.macro spread
  .irp register, KEPT
  mov %rax, %\register
  .endr
  vmovq %rax, %xmm0
  .irp n, SIXTEEN
  vpbroadcastq %xmm0, %ymm\n
  .endr
  movq %rax, %mm3
.endm

  .section .rodata.slots, "a"
  .globl fixture_slots, fixture_slots_end, fixture_code, fixture_code_end
  .balign 4
fixture_slots:

  .section .rodata
fixture_code:

// In the order of enum Call.
slot ring
  mov %cs, %eax
  and $3, %eax
  jmp DOOR(LEAVE)

slot digits
  xor %eax, %eax
  .irp register, rdi, rsi, rdx, rcx, r8, r9
  imul $10, %rax
  add %\register, %rax
  .endr
  jmp DOOR(LEAVE)

slot peek
  mov %gs:(%edi), %rax
  jmp DOOR(LEAVE)

slot poke
  mov %rsi, %gs:(%edi)
  jmp DOOR(LEAVE)

// Fills rdx words at rdi with the complement of rsi, which ring 3 then need never hold.
slot hide
  not %rsi
1:
  mov %rsi, %gs:-8(%edi, %edx, 8)
  dec %edx
  jnz 1b
  xor %eax, %eax
  jmp DOOR(LEAVE)

slot complement
  mov %gs:(%edi), %rax
  not %rax
  jmp DOOR(LEAVE)

slot copy_in
  mov $slot_leave, %r11d
  jmp DOOR(COPY_IN)

slot copy_out
  mov $slot_leave, %r11d
  jmp DOOR(COPY_OUT)

slot service
  mov $slot_leave, %r11d
  jmp DOOR(SERVICE)

slot jump
  mov %rdi, %r11
  dispatch

slot room
  mov %r10, %rax
  shl $32, %rax
  or %rsp, %rax
  jmp DOOR(LEAVE)

slot count
  incq %fs:-8
  mov %fs:-8, %rcx
  mov %rcx, %rax
  jmp DOOR(LEAVE)

slot far_above_fs
  movq $0, %fs:0x7ffffff0
  jmp DOOR(LEAVE)

// MXCSR, the x87 control word and the x87 status word.
slot controls
  stmxcsr %gs:-8(%esp)
  fnstcw %gs:-4(%esp)
  fnstsw %gs:-2(%esp)
  mov %gs:-8(%esp), %rax
  jmp DOOR(LEAVE)

slot abort
  ud2

slot divide
  xor %edx, %edx
  div %rdi
  jmp DOOR(LEAVE)

// Raises two counters, rdi turns of a loop apart.
slot raise_pair
  mov $FIXTURE_PAIR, %eax
  incq %gs:(%eax)
1:
  dec %rdi
  jnz 1b
  incq %gs:8(%eax)
  jmp DOOR(LEAVE)

// Leaves the secret everywhere, and then returns or, if rdi is not 0, faults.
slot litter
  load_secret
  spread
  test %rdi, %rdi
  .irp register, rcx, rdx, rsi, rdi, r10, r11, rsp
  mov %rax, %\register
  .endr
  mov $0, %eax
  movl $0x7fbf, %fs:-16
  ldmxcsr %fs:-16
  fldcw %fs:-16
  std
  stc
  jz DOOR(LEAVE)
  ud2

// Holds the secret in registers from when it sets Flags::inside at rdi until Flags::release
// is set. Returns 1 if they still have it.
slot hold
  mov %rdi, %fs:-24
  load_secret
  spread
  movl $1, %gs:-8(%esp)
  lea -8(%rsp), %esi
  mov $4, %edx
  mov $slot_holding, %r11d
  jmp DOOR(COPY_OUT)

  .set calls, slots

slot holding
  mov $200, %ecx
1:
  dec %ecx
  jnz 1b
  lea -8(%rsp), %edi
  mov %fs:-24, %rsi
  add $4, %rsi
  mov $4, %edx
  mov $slot_polled, %r11d
  jmp DOOR(COPY_IN)

slot polled
  mov $slot_holding, %r11d
  cmpl $0, %gs:-8(%esp)
  jne 1f
  dispatch
1:
  load_secret
  .irp register, KEPT
  cmp %rax, %\register
  jne 2f
  .endr
  .irp n, SIXTEEN
  vextracti128 $1, %ymm\n, %xmm\n
  vmovq %xmm\n, %rcx
  cmp %rax, %rcx
  jne 2f
  .endr
  movq %mm3, %rcx
  cmp %rax, %rcx
2:
  sete %al
  movzbl %al, %eax
slot leave
  jmp DOOR(LEAVE)

fixture_code_end:

  .globl fixture_calls
  .balign 4
fixture_calls:
  .long calls

  .section .rodata.slots, "a"
fixture_slots_end:

  .section .rodata
  .globl fixture_gate
fixture_gate:
  .long 0
  .word PRIVBOX_VAULT_GATE

  .text
// void hold_in_ring3(Flags*, uint64_t complement): what `hold` does, with no vault.
  .globl hold_in_ring3
hold_in_ring3:
  .irp register, KEPT
  push %\register
  .endr
  mov %rsi, %rax
  not %rax
  spread
  movl $1, (%rdi)
1:
  cmpl $0, 4(%rdi)
  je 1b
  .irp register, r15, r14, r13, r12, r9, r8, rbp, rbx
  pop %\register
  .endr
  emms
  vzeroall
  xor %eax, %eax
  ret

// void privcall_with(Registers*, void* xsave_area): loads all but rsp, and stores them after.
  .globl privcall_with, privcall_returned
privcall_with:
  .irp register, rbx, rbp, r12, r13, r14, r15, rsi, rdi
  push %\register
  .endr
  mov %rdi, %r11
  .set at, 0
  .irp register, rax, rcx, rdx, rbx, r10, rbp, rsi, rdi, r8, r9, r10, r10, r12, r13, r14, r15
  mov at(%r11), %\register
  .set at, at + 8
  .endr
  pushq 128(%r11)
  popfq
  lcall *fixture_gate(%rip)
privcall_returned:
  pushfq
  .irp register, r15, r14, r13, r12, r11, r10, r9, r8, rdi, rsi, rbp, rsp, rbx, rdx, rcx, rax
  push %\register
  .endr
  pushq $0x202
  popfq
  mov %rsp, %rsi
  mov 136(%rsp), %rdi
  mov $17, %ecx
  rep movsq
  add $144, %rsp
  pop %rsi
  mov $0xe7, %eax
  xor %edx, %edx
  xsave64 (%rsi)
  .irp register, r15, r14, r13, r12, rbp, rbx
  pop %\register
  .endr
  ret

  .section .note.GNU-stack, "", @progbits
