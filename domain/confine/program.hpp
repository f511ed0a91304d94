// SPDX-License-Identifier: MIT
// The rest of exec, done inside the domain: map the program and its loader, lay out a stack, jump.
#pragma once

#include <alloca.h>

#include "restrict.hpp"

namespace privbox::confine {

// The Entry of a confined program.

inline i64 start_program(void* packet, void*) {
  const auto& start = *static_cast<ProgramStart*>(packet);
  const char* path = start.texts;
  inside::Elf program;
  inside::Elf loader;
  i64 error = inside::map_elf(path, program);
  const bool is_dynamic = error == 0 && program.interpreter[0] != '\0';
  if (is_dynamic) error = inside::map_elf(path = program.interpreter.data(), loader);
  if (error != 0) {
    refuse(error == -ENOENT ? kNotFound : kCannotRun, "cannot run ", path, ": ",
           strerrordesc_np(static_cast<int>(-error)));
  }

  char* text = start.texts + std::strlen(start.texts) + 1;
  const u64 facts[][2] = {{AT_PHDR, program.headers},
                          {AT_PHENT, sizeof(Elf64_Phdr)},
                          {AT_PHNUM, program.header_count},
                          {AT_ENTRY, program.entry},
                          {AT_BASE, is_dynamic ? loader.base : 0},
                          {AT_PAGESZ, kPage},
                          {AT_CLKTCK, 100},
                          {AT_UID, start.ids[0]},
                          {AT_EUID, start.ids[1]},
                          {AT_GID, start.ids[2]},
                          {AT_EGID, start.ids[3]},
                          {AT_SECURE, 0},
                          {AT_RANDOM, address_of(start.random)},
                          {AT_EXECFN, address_of(text)},
                          {AT_PLATFORM, address_of("x86_64")},
                          {AT_SYSINFO_EHDR, anchor.machine.vdso},
                          {AT_HWCAP, anchor.machine.features},
                          {AT_HWCAP2, anchor.machine.more_features},
                          {AT_MINSIGSTKSZ, anchor.machine.signal_stack},
                          {AT_NULL, 0}};
  const u64 words = start.argument_count + start.variable_count + 3;
  auto* const stack = static_cast<u64*>(alloca(8 * words + sizeof facts));
  u64* next = stack;
  *next++ = start.argument_count;
  for (const u64 count : {start.argument_count, start.variable_count}) {
    for (u64 index = 0; index < count; ++index) {
      text += std::strlen(text) + 1;
      *next++ = address_of(text);
    }
    *next++ = 0;
  }
  std::memcpy(next, facts, sizeof facts);
  asm volatile("mov %0, %%rsp; xor %%edx, %%edx; xor %%ebp, %%ebp; jmp *%1"
               :
               : "S"(stack), "a"(is_dynamic ? loader.entry : program.entry)
               : "memory");
  __builtin_unreachable();
}

}  // namespace privbox::confine
