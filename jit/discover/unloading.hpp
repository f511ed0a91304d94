// SPDX-License-Identifier: MIT
// Has the loader say when it unloads an object, whoever asked it to and in whichever thread: a stub
// takes the place of the object's DT_FINI, which the loader calls last before it unmaps the object.
#pragma once

#include <algorithm>
#include <array>

#include "../common/stubs.hpp"
#include "code_source.hpp"

PRIVBOX_STUBS(privbox_fini_stubs, 1, "mov %r8d, %edi; jmp *privbox_fini_stubs_words(%rip)");

namespace privbox::jit {

// The members that change it need the runtime's lock.
class UnloadWatch {
 public:
  static void call_at_unload(void (*function)(u32 slot)) {
    privbox_fini_stubs_words[0] = address_of(function);
  }

  // False if the object around `pc` could go unnoticed, so that its code must run natively.
  static bool watch(u64 pc) {
    dl_find_object found;
    if (_dl_find_object(pointer_to<void>(pc), &found) != 0) return false;
    auto& map = *reinterpret_cast<LoaderMap*>(found.dlfo_link_map);
    if (address_of(map.entries[DT_FINI]) - address_of(slots_.data()) < sizeof slots_) return true;
    const auto slot = std::ranges::find(slots_, nullptr, &Slot::map);
    if (slot == slots_.end() || !is_as_loaded(map)) return false;
    const Elf64_Dyn* own = map.entries[DT_FINI];
    const u64 stub = stub_address(privbox_fini_stubs, slot - slots_.begin());
    *slot = {{DT_FINI, {stub - map.known.l_addr}},
             &map,
             own != nullptr ? map.known.l_addr + own->d_un.d_ptr : 0,
             {address_of(found.dlfo_map_start), address_of(found.dlfo_map_end)}};
    __atomic_store_n(&map.entries[DT_FINI], &slot->entry, __ATOMIC_RELEASE);
    return true;
  }

  static void run_own_fini(u32 slot) {
    if (slots_[slot].own_fini != 0) pointer_to<void()>(slots_[slot].own_fini)();
  }

  // Returns where the object lies. It is never watched again, and the loader is done with the
  // entry.
  static Range release(u32 slot) {
    static constexpr Elf64_Dyn kReleased{};
    std::exchange(slots_[slot].map, nullptr)->entries[DT_FINI] = &kReleased;
    return slots_[slot].range;
  }

  // For an object that goes without its DT_FINI, as one does whose dlopen fails. Empty if none.
  static Range release_within(Range range) {
    const auto slot = std::ranges::find_if(slots_, [range](const Slot& watched) {
      return watched.map != nullptr && watched.range.overlaps(range);
    });
    return slot != slots_.end() ? release(slot - slots_.begin()) : Range{};
  }

 private:
  // How glibc's link_map goes on after its public part.
  struct LoaderMap {
    link_map known;
    const LoaderMap* real;
    Lmid_t name_space;
    const void* names;
    std::array<const Elf64_Dyn*, DT_FINI + 1> entries;  // by tag
  };

  struct Slot {
    Elf64_Dyn entry;
    LoaderMap* map;  // null if the slot is free
    u64 own_fini;
    Range range;
  };

  // Which also shows that this glibc has that layout.
  static bool is_as_loaded(const LoaderMap& map) {
    decltype(map.entries) expected{};
    for (const Elf64_Dyn* entry = map.known.l_ld; entry->d_tag != DT_NULL; ++entry) {
      if (static_cast<u64>(entry->d_tag) < expected.size()) expected[entry->d_tag] = entry;
    }
    return map.real == &map &&
           std::ranges::all_of(std::array{DT_STRTAB, DT_SYMTAB, DT_FINI},
                               [&](int tag) { return map.entries[tag] == expected[tag]; });
  }

  static inline std::array<Slot, kStubs> slots_;
};

}  // namespace privbox::jit
