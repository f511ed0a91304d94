// SPDX-License-Identifier: MIT
// Where the functions of some code lie, by its unwind tables. A file may be a domain's, so it is
// only ever copied from, and nothing in it is believed to be in bounds.
#pragma once

#include <sys/uio.h>

#include <string_view>

#include "../../../base/elf_file.hpp"
#include "flow.hpp"

namespace privbox::monitor {

// Whatever its key. Fails where nothing readable is mapped.
inline bool read_memory(void* to, u64 from, u64 size) {
  const iovec local{to, size};
  const iovec remote{pointer_to<void>(from), size};
  return system_call(SYS_process_vm_readv, system_call(SYS_gettid), &local, 1, &remote, 1, 0) ==
         static_cast<i64>(size);
}

// A loaded segment of one of the host's objects. All zeros if the address is in none.
struct HostSegment {
  explicit HostSegment(u64 address) {
    const Object object = Object::at(address);
    for (const Elf64_Phdr& segment : object.headers) {
      const u64 start = object.map->l_addr + segment.p_vaddr;
      if (segment.p_type == PT_GNU_EH_FRAME) unwind_index = start;
      if (segment.p_type != PT_LOAD || address - start >= segment.p_memsz) continue;
      span = {start, start + segment.p_memsz};
      zeros = {start + segment.p_filesz, span.end};
      flags = segment.p_flags;
    }
  }

  Code code() const { return {span, pointer_to<u8>(span.start)}; }

  Range span;
  Range zeros;  // the part that starts out so
  u32 flags = 0;
  u64 unwind_index = 0;
};

class Functions {
 public:
  explicit Functions(const HostSegment& segment) : index_(segment.unwind_index) {}

  // For a file whose byte at `offset` is to lie at `address`.
  Functions(int file, u64 offset, u64 address) : file_(file) {
    const ElfFile elf(file);
    if (!elf.is_elf()) return;
    const auto loaded = elf.segment([offset](const Elf64_Phdr& segment) {
      return segment.p_type == PT_LOAD && offset - segment.p_offset < segment.p_filesz;
    });
    if (!loaded) return;
    base_ = address - (loaded->p_vaddr + offset - loaded->p_offset);
    find_sections(elf);
    if (const auto index = elf.segment_of_type(PT_GNU_EH_FRAME)) {
      index_ = base_ + index->p_vaddr;
      shift_ = index_ - index->p_offset;
    }
  }

  // Empty if no function is known there.
  Range around(u64 address) const {
    const Range function = index_ != 0 ? search_index(address) : search_entries(address);
    return !function.empty() ? function : search_go_table(address);
  }

 private:
  template <class T>
  bool read_file(u64 offset, T& value) const {
    return system_call(SYS_pread64, file_, &value, sizeof value, offset) == sizeof value;
  }

  // From the unwind tables.
  template <class T>
  bool read(u64 address, T& value) const {
    return file_ < 0 ? read_memory(&value, address, sizeof value)
                     : read_file(address - shift_, value);
  }

  // A static program has no index, and Go has a table of its own.
  void find_sections(const ElfFile& elf) {
    const u64 names = elf.section_at(elf.header().e_shstrndx).sh_offset;
    elf.section([&](const Elf64_Shdr& section) {
      const ElfFile::Name text = elf.name_at(names + section.sh_name);
      const std::string_view name = text.data();
      if (name.ends_with(".gopclntab")) go_table_ = section.sh_offset;
      if (name == ".text") text_ = section.sh_addr;
      if (name != ".eh_frame") return false;
      entries_ = {base_ + section.sh_addr, base_ + section.sh_addr + section.sh_size};
      shift_ = entries_.start - section.sh_offset;
      return false;
    });
  }

  // The last of `count` rows for which `starts_by(row)` holds, or `count`.
  template <class StartsBy>
  static u64 last_row(u64 count, StartsBy starts_by) {
    u64 low = 0;
    for (u64 high = count; low < high;) {
      const u64 middle = low + (high - low) / 2;
      if (starts_by(middle)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low != 0 ? low - 1 : count;
  }

  // As of Go 1.18. A row has its function's offset in the text, and a last row has the end.
  Range search_go_table(u64 address) const {
    struct {
      u32 magic, sizes;
      u64 count, files, text, other_tables[4], rows;
    } head{};
    if (go_table_ == 0 || !read_file(go_table_, head) || (head.magic | 1) != 0xfffffff1) return {};
    const auto start_of = [&](u64 row) {
      u32 offset = 0;
      read_file(go_table_ + head.rows + 8 * row, offset);
      return base_ + (head.text != 0 ? head.text : text_) + offset;
    };
    const u64 row = last_row(head.count, [&](u64 each) { return start_of(each) <= address; });
    const Range function{start_of(row), start_of(row + 1)};
    return row < head.count && function.contains(address) ? function : Range{};
  }

  Range search_entries(u64 address) const {
    u32 length = 0;
    for (u64 entry = entries_.start; entry < entries_.end && read(entry, length) && length != 0;
         entry += sizeof length + length) {
      if (const Range function = described_by(entry); function.contains(address)) return function;
    }
    return {};
  }

  // In the encoding that every toolchain uses here: 32 bits, relative to the field.
  Range described_by(u64 entry) const {
    struct {
      u32 length, parent;
      i32 start;
      u32 size;
    } fields{};
    if (!read(entry, fields) || fields.parent == 0) return {};
    const u64 start = entry + 8 + fields.start;
    return {start, start + fields.size};
  }

  Range search_index(u64 address) const {
    constexpr u32 kVersionAndEncodings = 0x3b031b01;
    u32 head[3] = {};
    if (!read(index_, head) || head[0] != kVersionAndEncodings) return {};
    const auto field = [&](u64 row, u64 column) {
      i32 offset = 0;
      read(index_ + sizeof head + 8 * row + 4 * column, offset);
      return index_ + offset;
    };
    const u64 row = last_row(head[2], [&](u64 each) { return field(each, 0) <= address; });
    const Range function = row < head[2] ? described_by(field(row, 1)) : Range{};
    return function.contains(address) ? function : Range{};
  }

  int file_ = -1;
  u64 base_ = 0;
  u64 text_ = 0;
  u64 go_table_ = 0;  // its offset in the file
  u64 shift_ = 0;     // from an offset in the file to an address
  u64 index_ = 0;     // .eh_frame_hdr
  Range entries_;     // .eh_frame
};

}  // namespace privbox::monitor
