// SPDX-License-Identifier: MIT
// Maps a program or its loader, as exec does. The monitor sees only the system calls.
#pragma once

#include <elf.h>
#include <fcntl.h>

#include "../protocol/system.hpp"

namespace privbox::monitor::inside {

inline constexpr u64 kMaxHeaders = 64;

struct Elf {
  u64 base;  // what was added to each address
  u64 entry;
  u64 headers;
  u64 header_count;
  char interpreter[256];
};

inline bool is_runnable(const Elf64_Ehdr& header) {
  return peek<u32>(address_of(header.e_ident)) == 0x464c457f &&
         header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_machine == EM_X86_64 &&
         (header.e_type == ET_DYN || header.e_type == ET_EXEC) &&
         header.e_phentsize == sizeof(Elf64_Phdr) && header.e_phnum <= kMaxHeaders;
}

inline i64 map_segment(int file, const Elf64_Phdr& segment, u64 base) {
  const u64 start = page_of(base + segment.p_vaddr);
  const u64 file_end = base + segment.p_vaddr + segment.p_filesz;
  const u64 mapped_end = segment.p_filesz != 0 ? round_up(file_end, kPage) : start;
  const u64 end = round_up(base + segment.p_vaddr + segment.p_memsz, kPage);
  const int protection = PROT_READ | ((segment.p_flags & PF_W) != 0 ? PROT_WRITE : 0) |
                         ((segment.p_flags & PF_X) != 0 ? PROT_EXEC : 0);
  i64 result = 0;
  if (mapped_end > start) {
    result = system_call(SYS_mmap, start, mapped_end - start, protection, MAP_PRIVATE | MAP_FIXED,
                         file, page_of(segment.p_offset));
  }
  if (result < 0 || segment.p_memsz == segment.p_filesz) return result;
  for (u64 at = file_end; at < mapped_end && (protection & PROT_WRITE) != 0; ++at) {
    *pointer_to<volatile u8>(at) = 0;
  }
  if (end == mapped_end) return 0;
  return system_call(SYS_mmap, mapped_end, end - mapped_end, protection, kAnonymous | MAP_FIXED, -1,
                     0);
}

inline i64 map_file(int file, Elf& elf) {
  Elf64_Ehdr header;
  Elf64_Phdr segments[kMaxHeaders];
  if (system_call(SYS_pread64, file, &header, sizeof header, 0) != sizeof header ||
      !is_runnable(header)) {
    return -ENOEXEC;
  }
  const i64 size = header.e_phnum * static_cast<i64>(sizeof(Elf64_Phdr));
  if (system_call(SYS_pread64, file, segments, size, header.e_phoff) != size) return -ENOEXEC;
  u64 low = ~u64{0};
  u64 high = 0;
  for (u64 index = 0; index < header.e_phnum; ++index) {
    const Elf64_Phdr& segment = segments[index];
    if (segment.p_type != PT_LOAD) continue;
    if (segment.p_vaddr < low) low = page_of(segment.p_vaddr);
    if (segment.p_vaddr + segment.p_memsz > high) high = segment.p_vaddr + segment.p_memsz;
  }
  if (low >= high) return -ENOEXEC;
  const u64 start = header.e_type == ET_EXEC ? reserve(high - low, MAP_FIXED_NOREPLACE, low)
                                             : reserve(high - low);
  if (start == 0) return -ENOMEM;
  elf.base = start - low;
  elf.entry = elf.base + header.e_entry;
  elf.headers = start + header.e_phoff;
  elf.header_count = header.e_phnum;
  elf.interpreter[0] = '\0';
  for (u64 index = 0; index < header.e_phnum; ++index) {
    const Elf64_Phdr& segment = segments[index];
    i64 result = 0;
    if (segment.p_type == PT_LOAD) result = map_segment(file, segment, elf.base);
    if (segment.p_type == PT_PHDR) elf.headers = elf.base + segment.p_vaddr;
    if (segment.p_type == PT_INTERP) {
      if (segment.p_filesz >= sizeof elf.interpreter) return -ENOEXEC;
      result = system_call(SYS_pread64, file, elf.interpreter, segment.p_filesz, segment.p_offset);
      elf.interpreter[segment.p_filesz] = '\0';
    }
    if (result < 0) return result;
  }
  return 0;
}

// Returns 0, or -errno.
inline i64 map_elf(const char* path, Elf& elf) {
  const i64 file = system_call(SYS_open, path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return file;
  const i64 result = map_file(static_cast<int>(file), elf);
  system_call(SYS_close, file);
  return result;
}

}  // namespace privbox::monitor::inside
