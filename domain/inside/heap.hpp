// SPDX-License-Identifier: MIT
// A domain's heap: blocks in sizes of a power of two, each after a header that names its size.
#pragma once

#include "../protocol/home.hpp"

namespace privbox::monitor::inside {

inline constexpr u64 kBlockHeader = 16;

inline void* allocate(Home& home, u64 size) {
  if (size > home.heap_size) return nullptr;
  const int order = size <= 16 ? 4 : 64 - __builtin_clzll(size - 1);
  const u64 room = kBlockHeader + (u64{1} << order);
  const Locked locked(home.heap_lock);
  if (void* block = home.free_blocks[order]) {
    home.free_blocks[order] = *static_cast<void**>(block);
    return block;
  }
  if (room > home.heap_size - home.heap_used) return nullptr;
  const u64 header = address_of(&home) + kHomeSize + home.heap_used;
  home.heap_used += room;
  *pointer_to<u64>(header) = order;
  return pointer_to<void>(header + kBlockHeader);
}

inline void release(Home& home, void* block) {
  const u64 order = *pointer_to<u64>(address_of(block) - kBlockHeader) % 64;
  const Locked locked(home.heap_lock);
  *static_cast<void**>(block) = home.free_blocks[order];
  home.free_blocks[order] = block;
}

}  // namespace privbox::monitor::inside
