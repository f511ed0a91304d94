// SPDX-License-Identifier: MIT
// A hash map from addresses. Its entries lie in the order of their making, apart from the small
// table that finds them. So the child of a fork goes on sharing its parent's, and growing copies
// none of a large map's.
#pragma once

#include "vector.hpp"

namespace privbox::jit {

template <class Value>
class AddressMap {
 public:
  const Value* find(u64 address) const {
    if (cells_.empty()) return nullptr;
    const u32 cell = cells_[position(address)];
    return cell > kGone ? &entry(number_in(cell)).value : nullptr;
  }

  Value& operator[](u64 address) {
    if (4 * used_cells_ >= 3 * cells_.size()) make_room();
    u32& cell = cells_[position(address)];
    if (cell == kEmpty) ++used_cells_;
    if (cell <= kGone) cell = cell_for(address, add_entry(address));
    return entry(number_in(cell)).value;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (u32 number = 0; number < entry_count(); ++number) {
      if (const Entry& each = entry(number); each.address != kFree) visit(each.address, each.value);
    }
  }
  template <class Visit>
  void for_each(Visit visit) {
    std::as_const(*this).for_each(
        [&](u64 address, const Value& value) { visit(address, const_cast<Value&>(value)); });
  }

  // The addresses in [start, end), in a time that does not depend on the others.
  void move_to(AddressMap& other, u64 start, u64 end) {
    for (u64 address = start; address != end && !cells_.empty(); ++address) {
      u32& cell = cells_[position(address)];
      if (cell <= kGone) continue;
      const u32 number = free_.push_back(number_in(std::exchange(cell, kGone)));
      other[address] = std::exchange(entry(number), {kFree, {}}).value;
    }
  }

 private:
  struct Entry {
    u64 address;
    Value value;
  };

  static constexpr u64 kFree = 0x5a5a5a5a5a5a5aff;  // no address
  static constexpr u32 kInChunk = std::bit_floor(32 * kPage / sizeof(Entry));

  // Any other cell has an entry's number, and a tag that spares a search most of the wrong entries.
  static constexpr u32 kEmpty = 0;
  static constexpr u32 kGone = 1;  // a search goes on past it
  static constexpr u32 kTagBits = 7;
  static constexpr u32 kMostEntries = (~u32{0} >> kTagBits) - 1;

  static u64 mixed(u64 value) { return value * 0x9e3779b97f4a7c15; }
  static u32 tag_of(u64 address) { return mixed(address) >> (64 - kTagBits); }
  static u32 cell_for(u64 address, u32 number) {
    return (number + 1) << kTagBits | tag_of(address);
  }
  static u32 number_in(u32 cell) { return (cell >> kTagBits) - 1; }

  u32 entry_count() const { return full_.size() * kInChunk + newest_.size(); }
  const Entry& entry(u32 number) const {
    const u32 chunk = number / kInChunk;
    return (chunk < full_.size() ? full_[chunk] : newest_)[number % kInChunk];
  }
  Entry& entry(u32 number) { return const_cast<Entry&>(std::as_const(*this).entry(number)); }

  u32 add_entry(u64 address) {
    if (!free_.empty()) {
      const u32 number = free_.back();
      free_.pop_back();
      entry(number).address = address;
      return number;
    }
    if (entry_count() == kMostEntries) run_out_of_memory();
    if (newest_.size() == kInChunk) {
      full_.push_back(std::exchange(newest_, vector_with_room<Entry>(kInChunk)));
    }
    newest_.push_back({address, {}});
    return entry_count() - 1;
  }

  // Neighbours stay neighbours, since code is decoded in runs.
  std::size_t first_position(u64 address) const {
    return ((mixed(address >> 6) >> 32) + (address & 63) / 2) & (cells_.size() - 1);
  }

  // Of the cell that has `address`, or else of one that may take it.
  std::size_t position(u64 address) const {
    const u32 tag = tag_of(address);
    std::size_t at = first_position(address);
    std::size_t gone = cells_.size();
    for (u64 step = 1; cells_[at] != kEmpty; at = (at + step++) & (cells_.size() - 1)) {
      const u32 cell = cells_[at];
      if (cell == kGone) {
        gone = at;
      } else if (cell % (1U << kTagBits) == tag && entry(number_in(cell)).address == address) {
        return at;
      }
    }
    return gone != cells_.size() ? gone : at;
  }

  void make_room() {
    used_cells_ = entry_count() - free_.size();
    cells_ = Vector<u32>(std::max<u64>(kPage / sizeof(u32), std::bit_ceil(2 * used_cells_)));
    for (u32 number = 0; number < entry_count(); ++number) {
      const u64 address = entry(number).address;
      if (address != kFree) cells_[position(address)] = cell_for(address, number);
    }
  }

  Vector<u32> cells_;
  std::size_t used_cells_ = 0;
  Vector<Vector<Entry>> full_;
  Vector<Entry> newest_;
  Vector<u32> free_;
};

}  // namespace privbox::jit
