// SPDX-License-Identifier: MIT
// The dynamic symbols of a loaded object, with their versions. dlvsym would allocate, and
// would pass over a definition without a version, which the loader takes.
#pragma once

#include <string_view>

#include "objects.hpp"

namespace privbox::base {

class Symbols {
 public:
  explicit Symbols(const link_map& map) : map_(map) {}

  // The relocation that fills this slot of the PLT, or null.
  const Elf64_Rela* import_for(u64 slot) const {
    const auto* imports = table<Elf64_Rela>(DT_JMPREL);
    for (u64 left = value(DT_PLTRELSZ) / sizeof *imports; left != 0; --left, ++imports) {
      if (map_.l_addr + imports->r_offset == slot) return imports;
    }
    return nullptr;
  }

  // The name that import number `index` binds, if that is what fills `slot`.
  std::string_view import_name(u32 index, u64 slot) const {
    const auto* imports = table<Elf64_Rela>(DT_JMPREL);
    const bool fills = index < value(DT_PLTRELSZ) / sizeof *imports &&
                       map_.l_addr + imports[index].r_offset == slot;
    return fills ? name(ELF64_R_SYM(imports[index].r_info)) : "";
  }

  const char* name(u64 index) const { return text(table<Elf64_Sym>(DT_SYMTAB)[index].st_name); }

  // Empty if the symbol has none.
  std::string_view version(u64 index) const {
    const u32 number = version_word(index) & ~kHidden;
    if (number <= VER_NDX_GLOBAL) return {};
    for (const auto* own = table<Elf64_Verdef>(DT_VERDEF); own != nullptr;
         own = after<Elf64_Verdef>(own, own->vd_next)) {
      if (own->vd_ndx == number) return text(after<Elf64_Verdaux>(own, own->vd_aux)->vda_name);
    }
    for (const auto* file = table<Elf64_Verneed>(DT_VERNEED); file != nullptr;
         file = after<Elf64_Verneed>(file, file->vn_next)) {
      for (const auto* need = after<Elf64_Vernaux>(file, file->vn_aux); need != nullptr;
           need = after<Elf64_Vernaux>(need, need->vna_next)) {
        if ((need->vna_other & ~kHidden) == number) return text(need->vna_name);
      }
    }
    return {};
  }

  // The definition in that version, or else the default one if none is asked for. Or null.
  const Elf64_Sym* find(std::string_view wanted, std::string_view wanted_version = {}) const {
    const auto* hashes = table<u32>(DT_GNU_HASH);
    if (hashes == nullptr || hashes[0] == 0) return nullptr;
    u32 hash = 5381;
    for (const char letter : wanted) hash = hash * 33 + static_cast<u8>(letter);
    const u32* buckets = hashes + 4 + u64{2} * hashes[2];
    const u32* chains = buckets + hashes[0];
    u32 index = buckets[hash % hashes[0]];
    if (index < hashes[1]) return nullptr;
    do {
      if ((chains[index - hashes[1]] | 1) != (hash | 1)) continue;
      const Elf64_Sym* symbol = table<Elf64_Sym>(DT_SYMTAB) + index;
      if (symbol->st_shndx == SHN_UNDEF || wanted != name(index)) continue;
      const bool either_has_none = wanted_version.empty() || version(index).empty();
      if (either_has_none ? (version_word(index) & kHidden) == 0 : version(index) == wanted_version)
        return symbol;
    } while ((chains[index++ - hashes[1]] & 1) == 0);
    return nullptr;
  }

  // Runs the resolver, if the symbol has one.
  u64 address(const Elf64_Sym& symbol) const {
    const u64 place = map_.l_addr + symbol.st_value;
    return ELF64_ST_TYPE(symbol.st_info) == STT_GNU_IFUNC ? pointer_to<u64()>(place)() : place;
  }

  // The default version of an exported function, or 0.
  u64 function(std::string_view wanted) const {
    const Elf64_Sym* symbol = find(wanted);
    return symbol != nullptr ? address(*symbol) : 0;
  }

 private:
  static constexpr u32 kHidden = 0x8000;

  template <class T>
  static const T* after(const void* entry, u32 distance) {
    return distance != 0 ? pointer_to<const T>(address_of(entry) + distance) : nullptr;
  }

  u64 value(i64 tag) const {
    for (const Elf64_Dyn* entry = map_.l_ld; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  }

  // The loader relocates some of these in place, and not in every object.
  template <class T>
  const T* table(i64 tag) const {
    const u64 place = value(tag);
    return pointer_to<const T>(place != 0 && place < map_.l_addr ? map_.l_addr + place : place);
  }

  const char* text(u32 offset) const { return table<char>(DT_STRTAB) + offset; }

  u32 version_word(u64 index) const {
    const auto* words = table<Elf64_Half>(DT_VERSYM);
    return words != nullptr ? words[index] : 0;
  }

  const link_map& map_;
};

}  // namespace privbox::base
