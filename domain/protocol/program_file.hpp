// SPDX-License-Identifier: MIT
// Which ELF files a domain can map as a program or a loader.
#pragma once

#include "../../base/elf_file.hpp"
#include "system.hpp"

namespace privbox::monitor {

// For a file whose code has bytes that could change protection keys.
inline constexpr char kCodeRemedy[] =
    "Build it with -z separate-code, with unwind tables and with no data in .text";

inline bool is_runnable(int descriptor, const ElfFile& file) {
  constexpr u64 kMaxHeaders = 64;
  const Elf64_Ehdr& header = file.header();
  const u64 end = header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr);
  char last = 0;
  return file.is_elf() && header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_machine == EM_X86_64 &&
         (header.e_type == ET_DYN || header.e_type == ET_EXEC) &&
         header.e_phentsize == sizeof(Elf64_Phdr) && header.e_phnum != 0 &&
         header.e_phnum <= kMaxHeaders &&
         system_call(SYS_pread64, descriptor, &last, 1, end - 1) == 1;
}

// The path that a PT_INTERP holds. False if it is too long.
inline bool read_interpreter(const ElfFile& file, const Elf64_Phdr& segment, ElfFile::Name& path) {
  if (segment.p_filesz >= path.size()) return false;
  path = file.name_at(segment.p_offset);
  path[segment.p_filesz] = '\0';
  return true;
}

}  // namespace privbox::monitor
