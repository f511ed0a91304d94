// SPDX-License-Identifier: MIT
// Where the functions of some code lie, by its unwind tables. A file may be a domain's, so it is
// only ever copied from, and nothing in it is believed to be in bounds.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/uio.h>

#include <span>
#include <string_view>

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
    dl_find_object found{};
    if (_dl_find_object(pointer_to<void>(address), &found) != 0) return;
    // The loader gives a program with gaps a range for each segment.
    const link_map& map = *found.dlfo_link_map;
    const u64 first = &map == _r_debug.r_map ? map.l_addr : address_of(found.dlfo_map_start);
    Elf64_Ehdr header{};
    if (!read_memory(&header, first, sizeof header) ||
        std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) {
      return;
    }
    for (const auto& segment :
         std::span(pointer_to<const Elf64_Phdr>(first + header.e_phoff), header.e_phnum)) {
      const u64 start = map.l_addr + segment.p_vaddr;
      if (segment.p_type != PT_LOAD || address - start >= segment.p_memsz) continue;
      span = {start, start + segment.p_memsz};
      zeros = {start + segment.p_filesz, span.end};
      flags = segment.p_flags;
      unwind_index = address_of(found.dlfo_eh_frame);
    }
  }

  Code code() const { return {span, pointer_to<u8>(span.start)}; }

  Span span;
  Span zeros;  // the part that starts out so
  u32 flags = 0;
  u64 unwind_index = 0;
};

class Functions {
 public:
  explicit Functions(const HostSegment& segment) : index_(segment.unwind_index) {}

  // For a file whose byte at `offset` is to lie at `address`.
  Functions(int file, u64 offset, u64 address) : file_(file) {
    Elf64_Ehdr header{};
    if (!read_file(0, header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return;
    Elf64_Phdr index{};
    bool loaded = false;
    for (u64 number = 0; number < header.e_phnum; ++number) {
      Elf64_Phdr segment{};
      if (!read_file(header.e_phoff + number * sizeof segment, segment)) return;
      if (segment.p_type == PT_GNU_EH_FRAME) index = segment;
      if (segment.p_type != PT_LOAD || offset - segment.p_offset >= segment.p_filesz) continue;
      base_ = address - (segment.p_vaddr + offset - segment.p_offset);
      loaded = true;
    }
    if (!loaded) return;
    find_sections(header);
    if (index.p_type == PT_NULL) return;
    index_ = base_ + index.p_vaddr;
    shift_ = index_ - index.p_offset;
  }

  // Empty if no function is known there.
  Span around(u64 address) const {
    const Span function = index_ != 0 ? search_index(address) : search_entries(address);
    return function.size() != 0 ? function : search_go_table(address);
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
  void find_sections(const Elf64_Ehdr& header) {
    Elf64_Shdr names{};
    if (!read_file(header.e_shoff + header.e_shstrndx * sizeof names, names)) return;
    for (u64 number = 0; number < header.e_shnum; ++number) {
      Elf64_Shdr section{};
      char text[32] = {};
      if (!read_file(header.e_shoff + number * sizeof section, section)) return;
      system_call(SYS_pread64, file_, text, sizeof text - 1, names.sh_offset + section.sh_name);
      const std::string_view name = text;
      if (name.ends_with(".gopclntab")) go_table_ = section.sh_offset;
      if (name == ".text") text_ = section.sh_addr;
      if (name != ".eh_frame") continue;
      entries_ = {base_ + section.sh_addr, base_ + section.sh_addr + section.sh_size};
      shift_ = entries_.start - section.sh_offset;
    }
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
  Span search_go_table(u64 address) const {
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
    const Span function{start_of(row), start_of(row + 1)};
    return row < head.count && function.contains(address) ? function : Span{};
  }

  Span search_entries(u64 address) const {
    u32 length = 0;
    for (u64 entry = entries_.start; entry < entries_.end && read(entry, length) && length != 0;
         entry += sizeof length + length) {
      if (const Span function = described_by(entry); function.contains(address)) return function;
    }
    return {};
  }

  // In the encoding that every toolchain uses here: 32 bits, relative to the field.
  Span described_by(u64 entry) const {
    struct {
      u32 length, parent;
      i32 start;
      u32 size;
    } fields{};
    if (!read(entry, fields) || fields.parent == 0) return {};
    const u64 start = entry + 8 + fields.start;
    return {start, start + fields.size};
  }

  Span search_index(u64 address) const {
    constexpr u32 kVersionAndEncodings = 0x3b031b01;
    u32 head[3] = {};
    if (!read(index_, head) || head[0] != kVersionAndEncodings) return {};
    const auto field = [&](u64 row, u64 column) {
      i32 offset = 0;
      read(index_ + sizeof head + 8 * row + 4 * column, offset);
      return index_ + offset;
    };
    const u64 row = last_row(head[2], [&](u64 each) { return field(each, 0) <= address; });
    const Span function = row < head[2] ? described_by(field(row, 1)) : Span{};
    return function.contains(address) ? function : Span{};
  }

  int file_ = -1;
  u64 base_ = 0;
  u64 text_ = 0;
  u64 go_table_ = 0;  // its offset in the file
  u64 shift_ = 0;     // from an offset in the file to an address
  u64 index_ = 0;     // .eh_frame_hdr
  Span entries_;      // .eh_frame
};

}  // namespace privbox::monitor
