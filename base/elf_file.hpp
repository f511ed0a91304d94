// SPDX-License-Identifier: MIT
// Reads an ELF file through its descriptor, and believes nothing in it. It allocates nothing and
// leaves errno alone, which libelf does not. What the file lacks reads as zero.
#pragma once

#include <elf.h>

#include <optional>

#include "system.hpp"

namespace privbox::base {

class ElfFile {
 public:
  using Name = std::array<char, 256>;

  // The descriptor stays the caller's. A negative one stands for an empty file.
  explicit ElfFile(i64 fd = -1) : fd_(fd), header_(read<Elf64_Ehdr>(0)) {}

  const Elf64_Ehdr& header() const { return header_; }
  bool is_elf() const { return peek<u32>(address_of(header_.e_ident)) == kMagic; }

  template <class Record>
  Record read(u64 offset) const {
    Record record{};
    if (fd_ >= 0) system_call(SYS_pread64, fd_, &record, sizeof record, offset);
    return record;
  }

  Name name_at(u64 offset) const {
    Name name = read<Name>(offset);
    name.back() = '\0';
    return name;
  }

  // Each returns the first that matches.
  template <class Matches>
  std::optional<Elf64_Phdr> segment(Matches matches) const {
    return find<Elf64_Phdr>(header_.e_phoff, header_.e_phnum, matches);
  }

  template <class Matches>
  std::optional<Elf64_Shdr> section(Matches matches) const {
    return find<Elf64_Shdr>(header_.e_shoff, header_.e_shnum, matches);
  }

  std::optional<Elf64_Phdr> segment_of_type(u32 type) const {
    return segment([type](const Elf64_Phdr& it) { return it.p_type == type; });
  }

  std::optional<Elf64_Shdr> section_of_type(u32 type) const {
    return section([type](const Elf64_Shdr& it) { return it.sh_type == type; });
  }

  Elf64_Shdr section_at(u64 index) const {
    return read<Elf64_Shdr>(header_.e_shoff + index * sizeof(Elf64_Shdr));
  }

  std::optional<u64> dynamic(i64 tag) const {
    const auto table = segment_of_type(PT_DYNAMIC);
    if (!table) return std::nullopt;
    const auto entry = find<Elf64_Dyn>(table->p_offset, table->p_filesz / sizeof(Elf64_Dyn),
                                       [tag](const Elf64_Dyn& it) { return it.d_tag == tag; });
    return entry ? std::optional(entry->d_un.d_val) : std::nullopt;
  }

  // Where the file has what is loaded at `address`, or 0.
  u64 offset_of(u64 address) const {
    const auto holder = segment([address](const Elf64_Phdr& it) {
      return it.p_type == PT_LOAD && address - it.p_vaddr < it.p_filesz;
    });
    return holder ? holder->p_offset + address - holder->p_vaddr : 0;
  }

 private:
  static constexpr u32 kMagic = 0x464c457f;

  // Records are read a few at a time, since this comes before each exec.
  template <class Record, class Matches>
  std::optional<Record> find(u64 offset, u64 count, Matches matches) const {
    std::array<Record, 512 / sizeof(Record)> some{};
    for (u64 index = 0; index < std::min<u64>(count, 0xffff); ++index) {
      if (index % some.size() == 0) some = read<decltype(some)>(offset + index * sizeof(Record));
      if (matches(some[index % some.size()])) return some[index % some.size()];
    }
    return std::nullopt;
  }

  i64 fd_;
  Elf64_Ehdr header_;
};

}  // namespace privbox::base
