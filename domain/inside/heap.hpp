// SPDX-License-Identifier: MIT
// A domain's heap. Blocks lie end to end, each knows its neighbours, and free neighbours merge.
// What follows the last block has never been touched, or has been given back. Zeros are an empty
// heap.
//
// It runs in the domain, whose bugs can spoil these records. Then it stops allocating. It must not
// fault, since that would leave its lock held and the host waiting.
#pragma once

#include "../protocol/home.hpp"

namespace privbox::monitor::inside {

class Heap {
 public:
  explicit Heap(Home& home) : home_(home), locked_(home.heap_lock) {}

  void* allocate(u64 size) {
    if (size > home_.heap_size) return nullptr;
    const u64 room = std::max(round_up(size, kHeader) + kHeader, sizeof(Block));
    u64 place = take_fit(room, kQuickTries);
    if (place == 0) place = take_larger(room);
    if (place == 0) place = take_new(room);
    if (place == 0) place = take_fit(room, home_.heap_used / sizeof(Block));
    if (place != 0) trim(place, room);
    return place != 0 && !home_.heap_is_spoiled ? pointer_to<void>(base() + place + kHeader)
                                                : nullptr;
  }

  // Ignores what is plainly no live block.
  void release(void* memory) {
    u64 place = address_of(memory) - kHeader - base();
    if (!is_block(place) || at(place).is_free != 0 || home_.heap_is_spoiled) return;
    u64 stop = place + at(place).size;
    at(place).is_free = 1;
    if (stop != end() && at(stop).is_free != 0) stop += unlink(stop);
    const u64 before = at(place).before;
    if (before != 0 && at(before).is_free != 0) unlink(place = before);
    if (stop != end()) return link(place, stop);
    home_.last_block = at(place).before;
    home_.heap_used = place - kHomeSize;
  }

 private:
  // A place counts from the Home, so that 0 is none.
  struct Block {
    u64 before;
    u64 size : 63;  // with these two words
    u64 is_free : 1;
    u64 next_free;
    u64 previous_free;
  };

  static constexpr u64 kHeader = 16;
  static constexpr u64 kQuickTries = 8;

  // A free block is in the list for its highest bit.
  static int list_of(u64 size) { return 63 - __builtin_clzll(size | 1); }

  u64 base() const { return address_of(&home_); }
  u64 end() const { return kHomeSize + home_.heap_used; }

  bool is_block(u64 place) const {
    return place % kHeader == 0 && place >= kHomeSize && place < end() &&
           end() - place >= sizeof(Block);
  }

  Block& at(u64 place) {
    if (is_block(place)) return *pointer_to<Block>(base() + place);
    home_.heap_is_spoiled = true;
    return nowhere_;
  }

  // Makes a free block, which is not the last.
  void link(u64 place, u64 stop) {
    const int list = list_of(stop - place);
    Block& block = at(place);
    block.size = stop - place;
    block.is_free = 1;
    block.previous_free = 0;
    block.next_free = home_.free_blocks[list];
    if (block.next_free != 0) at(block.next_free).previous_free = place;
    home_.free_blocks[list] = place;
    at(stop).before = place;
  }

  // Returns its size.
  u64 unlink(u64 place) {
    const Block& block = at(place);
    u64& way_in = block.previous_free != 0 ? at(block.previous_free).next_free
                                           : home_.free_blocks[list_of(block.size)];
    way_in = block.next_free;
    if (block.next_free != 0) at(block.next_free).previous_free = block.previous_free;
    return block.size;
  }

  u64 take_fit(u64 room, u64 tries) {
    u64 place = home_.free_blocks[list_of(room)];
    for (; place != 0 && tries != 0; place = at(place).next_free, --tries) {
      if (at(place).size >= room) return unlink(place), place;
    }
    return 0;
  }

  u64 take_larger(u64 room) {
    for (int list = list_of(room) + 1; list <= list_of(home_.heap_used); ++list) {
      if (const u64 place = home_.free_blocks[list]) return unlink(place), place;
    }
    return 0;
  }

  u64 take_new(u64 room) {
    if (room > home_.heap_size - home_.heap_used) return 0;
    const u64 place = end();
    home_.heap_used += room;
    at(place).before = home_.last_block;
    at(place).size = room;
    return home_.last_block = place;
  }

  void trim(u64 place, u64 room) {
    Block& block = at(place);
    block.is_free = 0;
    if (block.size < room + sizeof(Block)) return;
    link(place + room, place + block.size);
    at(place + room).before = place;
    block.size = room;
  }

  Home& home_;
  const Locked locked_;
  Block nowhere_{};
};

}  // namespace privbox::monitor::inside
