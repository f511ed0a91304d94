// SPDX-License-Identifier: MIT
// A table of small functions, for callers that pass no word of ours: the kernel and the loader.
// Each puts its own index in r8d, the fifth argument, and jumps to code that they share.
#pragma once

#include <optional>

#include "types.hpp"

// The shared code finds the table's `words` at `name##_words`.
#define PRIVBOX_STUBS(name, words, shared)                                                      \
  asm(".ifndef " #name "\n.pushsection .text." #name ", \"axG\", @progbits, " #name             \
      ", comdat\n.weak " #name "\n.hidden " #name "\n.type " #name                              \
      ", @function\n.p2align 4\n" #name ":\n.cfi_startproc\n.set .L" #name                      \
      ", 0\n.rept 1024\nmov $.L" #name                                                          \
      ", %r8d\n.byte 0xe9\n.long 9f - . - 4\n"                                                  \
      ".fill 5, 1, 0xcc\n.set .L" #name ", .L" #name " + 1\n.endr\n9:" shared                   \
      "\n.cfi_endproc\n.size " #name ", . - " #name "\n.section .bss." #name                    \
      ", \"awG\", @nobits, " #name ", comdat\n.weak " #name "_words\n.hidden " #name            \
      "_words\n.p2align 3\n" #name "_words:\n.zero 8 * " #words "\n.popsection\n.endif");       \
  extern "C" [[gnu::visibility("hidden")]] const char name[]; /* NOLINT(*-macro-parentheses) */ \
  extern "C" [[gnu::visibility("hidden")]] std::uint64_t name##_words[]

namespace privbox::jit {

inline constexpr u32 kStubs = 1024;
inline constexpr u64 kStubSize = 16;

inline u64 stub_address(const char* table, u32 index) {
  return address_of(table) + kStubSize * index;
}

inline std::optional<u32> stub_index(const char* table, u64 address) {
  const u64 offset = address - address_of(table);
  if (offset >= kStubs * kStubSize || offset % kStubSize != 0) return std::nullopt;
  return offset / kStubSize;
}

}  // namespace privbox::jit
