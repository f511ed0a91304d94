// SPDX-License-Identifier: MIT
// Linked as LLVM is, with its constants in the executable segment. Among them, pages away from the
// code: xor eax, eax; xor ecx, ecx; xor edx, edx; wrpkru; mov byte [rdi], 1; ud2
static const struct {
  unsigned char before[4096], bytes[4096];
} kTable = {{1},
            {0x31, 0xc0, 0x31, 0xc9, 0x31, 0xd2, 0x0f, 0x01, 0xef, 0xc6, 0x07, 0x01, 0x0f, 0x0b}};

// The loader's first mapping has this too, and is executable.
unsigned char variable[8192] = {[4096] = 0x0f, 0x01, 0xef};

const unsigned char* table(void) { return kTable.bytes; }
