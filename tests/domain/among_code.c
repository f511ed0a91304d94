// SPDX-License-Identifier: MIT
// A library with the bytes of WRPKRU among its code, where they decode cleanly. PLACE says where.
#define BYTES ".fill 600, 1, 0x90; 2: .byte 0xb8, 0x0f, 0x01, 0xef, 0x2a, 0xc3\n"
#define BEGIN ".text; .globl value; .type value, @function; value: .cfi_startproc\n"
#define READ "mov 2f + 1(%rip), %eax; ret\n"
#define END ".cfi_endproc\n"
// Its constant looks like a displacement that leads to the bytes.
#define DECOY ".cfi_startproc; .byte 0x3d; .long 2b - 4f; 4: ret\n" END

#if PLACE == 0  // in an instruction that only an indirect jump leads to
__asm__(BEGIN "jmp *3f(%rip)\n" BYTES END DECOY ".data; 3: .quad 2b; .text");
#elif PLACE == 1  // in a table after a function
__asm__(BEGIN READ END BYTES);
#elif PLACE == 2  // in a table within the function that reads it
__asm__(BEGIN READ BYTES END);
#else             // in a table within another function
__asm__(BEGIN READ END ".cfi_startproc; ret\n" BYTES END);
#endif
