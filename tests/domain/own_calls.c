// SPDX-License-Identifier: MIT
// A library that makes system calls by instructions of its own. With UNHOOKABLE, one leaves no room
// for a jump.
#define BEGIN(name) ".text; .globl " #name "; .type " #name ", @function; " #name ":\n"

#ifdef UNHOOKABLE
__asm__(BEGIN(any_call) ".cfi_startproc; mov %rdi, %rax; 1: syscall; test %rax, %rax; js 1b; ret\n"
                        ".cfi_endproc");
#else
long any_call(long number, long first, long second, long third, long fourth) {
  register long r10 __asm__("r10") = fourth;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(first), "S"(second), "d"(third), "r"(r10)
                   : "rcx", "r11", "memory");
  return number;
}

// mprotect, in a function that has no unwind tables.
__asm__(BEGIN(protect) "call 1f; ret; 1: mov $10, %eax; xor %r8d, %r8d; syscall; ret");

// getpid twice. There is no room for a jump, and no need for one.
__asm__(BEGIN(harmless) ".cfi_startproc; mov $39, %edx; mov $2, %esi\n"
                        "1: mov %edx, %eax; syscall; dec %esi; jnz 1b; ret; .cfi_endproc");

// mprotect. Returns 0 if that works and the upper half of ymm0 keeps its ones.
__asm__(BEGIN(protect_with_vectors) ".cfi_startproc; vpcmpeqb %ymm0, %ymm0, %ymm0\n"
                                    "mov $10, %eax; syscall; vpmovmskb %ymm0, %ecx; not %ecx\n"
                                    "or %rcx, %rax; vzeroupper; ret; .cfi_endproc");
#endif
