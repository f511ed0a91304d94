// SPDX-License-Identifier: MIT
// What the loaded objects' program headers say of an address. _dl_find_object takes no lock.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/auxv.h>

#include <span>

#include "system.hpp"

namespace privbox::base {

struct Range {
  u64 start = 0;
  u64 end = 0;

  u64 size() const { return end - start; }
  bool empty() const { return start == end; }
  bool contains(u64 address) const { return address >= start && address < end; }
  bool contains(u64 address, u64 size) const { return contains(address) && size <= end - address; }
  bool overlaps(Range other) const { return start < other.end && other.start < end; }
};

// Null if the address is in no object. Reads nothing of the object, which may be on its way out.
inline const link_map* object_at(u64 address) {
  dl_find_object found{};
  return _dl_find_object(pointer_to<void>(address), &found) == 0 ? found.dlfo_link_map : nullptr;
}

struct Object {
  const link_map* map = nullptr;
  std::span<const Elf64_Phdr> headers;

  static Object at(u64 address) {
    dl_find_object found;
    if (_dl_find_object(pointer_to<void>(address), &found) != 0) return {};
    const link_map* map = found.dlfo_link_map;
    if (map == _r_debug.r_map) {
      return {map, {pointer_to<const Elf64_Phdr>(getauxval(AT_PHDR)), getauxval(AT_PHNUM)}};
    }
    const auto* elf = static_cast<const Elf64_Ehdr*>(found.dlfo_map_start);
    if (std::memcmp(elf->e_ident, ELFMAG, SELFMAG) != 0) return {};
    return {map, {pointer_to<const Elf64_Phdr>(address_of(elf) + elf->e_phoff), elf->e_phnum}};
  }

  // The segment of this type around `address`, if its flags within `mask` are `flags`.
  Range segment(u64 address, u32 type, u32 mask = 0, u32 flags = 0) const {
    for (const Elf64_Phdr& header : headers) {
      const u64 start = map->l_addr + header.p_vaddr;
      const Range range{start, start + header.p_memsz};
      if (header.p_type == type && range.contains(address) && (header.p_flags & mask) == flags) {
        return range;
      }
    }
    return {};
  }

  // Whether giving `range` this protection could change code or constants, or make code fault.
  bool loses_trust(Range range, int protection) const {
    return std::ranges::any_of(headers, [&](const Elf64_Phdr& header) {
      const u64 start = map->l_addr + header.p_vaddr;
      const bool loaded = header.p_type == PT_LOAD;
      const bool constant =
          header.p_type == PT_GNU_RELRO || (loaded && (header.p_flags & PF_W) == 0);
      const bool code = loaded && (header.p_flags & PF_X) != 0;
      const int needed = PROT_READ | (code ? PROT_EXEC : 0);
      return constant && range.overlaps({start, start + header.p_memsz}) &&
             (protection & (needed | PROT_WRITE)) != needed;
    });
  }
};

}  // namespace privbox::base
