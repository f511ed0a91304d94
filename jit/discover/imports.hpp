// SPDX-License-Identifier: MIT
// Predicts what lazy binding will put in a GOT slot. dlsym would take locks and allocate. The
// answer is only a guess, which the translated code checks, so scopes and versions are simplified.
#pragma once

#include <string_view>

#include "../../base/objects.hpp"

namespace privbox::jit {

class DynamicSection {
 public:
  explicit DynamicSection(const link_map& map) : map_(map) {
    for (const Elf64_Dyn* entry = map.l_ld; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
      // The loader relocates some of these in place, and not in every object.
      const u64 value = entry->d_un.d_val;
      const u64 address = value < map.l_addr ? map.l_addr + value : value;
      switch (entry->d_tag) {
        case DT_SYMTAB: symbols_ = pointer_to<const Elf64_Sym>(address); break;
        case DT_STRTAB: names_ = pointer_to<const char>(address); break;
        case DT_GNU_HASH: hash_ = pointer_to<const u32>(address); break;
        case DT_VERSYM: versions_ = pointer_to<const Elf64_Half>(address); break;
        case DT_JMPREL: imports_ = pointer_to<const Elf64_Rela>(address); break;
        case DT_PLTRELSZ: import_count_ = value / sizeof(Elf64_Rela); break;
        default: break;
      }
    }
  }

  // The name that import number `index` binds, if that is what fills `slot`.
  std::string_view import_name(u32 index, u64 slot) const {
    if (imports_ == nullptr || symbols_ == nullptr || index >= import_count_) return {};
    if (map_.l_addr + imports_[index].r_offset != slot) return {};
    return names_ + symbols_[ELF64_R_SYM(imports_[index].r_info)].st_name;
  }

  // The default version of an exported function, or 0.
  u64 function(std::string_view name) const {
    const Elf64_Sym* found = symbol(name);
    if (found == nullptr) return 0;
    const u64 address = map_.l_addr + found->st_value;
    return ELF64_ST_TYPE(found->st_info) == STT_GNU_IFUNC ? pointer_to<u64()>(address)() : address;
  }

  const Elf64_Sym* symbol(std::string_view name) const {
    if (hash_ == nullptr || symbols_ == nullptr || hash_[0] == 0) return nullptr;
    u32 hash = 5381;
    for (const char letter : name) hash = hash * 33 + static_cast<u8>(letter);
    const u32* buckets = hash_ + 4 + u64{2} * hash_[2];
    const u32* chains = buckets + hash_[0];
    u32 index = buckets[hash % hash_[0]];
    if (index < hash_[1]) return nullptr;
    do {
      const Elf64_Sym& entry = symbols_[index];
      const bool hidden = versions_ != nullptr && (versions_[index] & 0x8000) != 0;
      if (!hidden && entry.st_shndx != SHN_UNDEF && name == names_ + entry.st_name) return &entry;
    } while ((chains[index++ - hash_[1]] & 1) == 0);
    return nullptr;
  }

 private:
  const link_map& map_;
  const Elf64_Sym* symbols_ = nullptr;
  const char* names_ = nullptr;
  const u32* hash_ = nullptr;
  const Elf64_Half* versions_ = nullptr;
  const Elf64_Rela* imports_ = nullptr;
  u64 import_count_ = 0;
};

}  // namespace privbox::jit
