// SPDX-License-Identifier: MIT
// Maps a program or its loader, as exec does. The monitor sees only the system calls.
#pragma once

#include <fcntl.h>

#include "../protocol/program_file.hpp"

namespace privbox::monitor::inside {

struct Elf {
  u64 base;  // what was added to each address
  u64 entry;
  u64 headers;
  u64 header_count;
  ElfFile::Name interpreter;  // empty if it has none
};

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
  const ElfFile source(file);
  const Elf64_Ehdr& header = source.header();
  if (!is_runnable(file, source)) return -ENOEXEC;
  u64 low = ~u64{0};
  u64 high = 0;
  source.segment([&](const Elf64_Phdr& segment) {
    if (segment.p_type != PT_LOAD) return false;
    low = std::min(low, page_of(segment.p_vaddr));
    high = std::max(high, segment.p_vaddr + segment.p_memsz);
    return false;
  });
  if (low >= high) return -ENOEXEC;
  const u64 start = header.e_type == ET_EXEC ? reserve(high - low, MAP_FIXED_NOREPLACE, low)
                                             : reserve(high - low);
  if (start == 0) return -ENOMEM;
  elf.base = start - low;
  elf.entry = elf.base + header.e_entry;
  elf.headers = start + header.e_phoff;
  elf.header_count = header.e_phnum;
  elf.interpreter[0] = '\0';
  i64 result = 0;
  source.segment([&](const Elf64_Phdr& segment) {
    if (segment.p_type == PT_LOAD) result = map_segment(file, segment, elf.base);
    if (segment.p_type == PT_PHDR) elf.headers = elf.base + segment.p_vaddr;
    if (segment.p_type == PT_INTERP && !read_interpreter(source, segment, elf.interpreter))
      result = -ENOEXEC;
    return result < 0;
  });
  return std::min<i64>(result, 0);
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
