// SPDX-License-Identifier: MIT
// Containers that take their memory from mmap: a side exit can come from inside malloc.
#pragma once

#include <atomic>
#include <span>
#include <utility>

#include "vector.hpp"

namespace privbox::jit {

// An array that only grows and never moves, so a signal handler can read it without a lock.
template <class T>
class Log {
 public:
  explicit Log(std::size_t capacity)
      : capacity_(capacity), items_(pointer_to<T>(OwnPages::map(capacity * sizeof(T), PROT_NONE))) {
    if (items_ == nullptr) run_out_of_memory();
  }

  std::span<T> items() const { return {items_, size_.load(std::memory_order_acquire)}; }
  u64 address_of_size() const { return address_of(&size_); }

  // Zeroed room at the end, which readers see only after commit().
  std::span<T> extend(std::size_t count) {
    const std::size_t size = size_.load(std::memory_order_relaxed);
    const u64 bytes = (size + count) * sizeof(T);
    if (size + count > capacity_) run_out_of_memory();
    if (bytes > writable_) {
      const u64 grown = std::min(round_up(bytes, 16 * kPage), capacity_ * sizeof(T));
      if (protect_pages(address_of(items_), grown, PROT_READ | PROT_WRITE) != 0) {
        run_out_of_memory();
      }
      writable_ = grown;
    }
    return {items_ + size, count};
  }
  void commit(std::size_t count) { size_.fetch_add(count, std::memory_order_release); }

  void append(std::span<const T> more) {
    std::copy_n(more.data(), more.size(), extend(more.size()).data());
    commit(more.size());
  }

 private:
  std::size_t capacity_;
  T* items_;
  u64 writable_ = 0;
  std::atomic<std::size_t> size_ = 0;
};

// A hash map from addresses, with open addressing.
template <class Value>
class AddressMap {
 public:
  const Value* find(u64 address) const {
    if (cells_.empty()) return nullptr;
    const Cell& cell = cells_[position(address)];
    return cell.is_taken() ? &cell.value : nullptr;
  }

  Value& operator[](u64 address) {
    if (2 * used_ >= cells_.size()) grow();
    Cell& cell = cells_[position(address)];
    if (cell.key == 0) ++used_;
    cell.key = address ^ kNever;
    return cell.value;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Cell& cell : cells_) {
      if (cell.is_taken()) visit(cell.key ^ kNever, cell.value);
    }
  }
  template <class Visit>
  void for_each(Visit visit) {
    for (Cell& cell : cells_) {
      if (cell.is_taken()) visit(cell.key ^ kNever, cell.value);
    }
  }

  // The addresses in [start, end), in a time that does not depend on the others.
  void move_to(AddressMap& other, u64 start, u64 end) {
    for (u64 address = start; address != end && !cells_.empty(); ++address) {
      Cell& cell = cells_[position(address)];
      if (cell.is_taken()) other[address] = std::exchange(cell, {kGone, {}}).value;
    }
  }

 private:
  // This address and the one before cannot be keys, so that zeroed cells are empty and 0 can be
  // one.
  static constexpr u64 kNever = 0x5a5a5a5a5a5a5aff;
  static constexpr u64 kGone = 1;  // a search goes on past such a cell

  struct Cell {
    u64 key;
    Value value;

    bool is_taken() const { return key > kGone; }
  };

  std::size_t position(u64 address) const {
    // Neighbours stay neighbours, since code is decoded in runs.
    const u64 hash = ((address >> 6) * 0x9e3779b97f4a7c15 >> 32) + (address & 63) / 2;
    const std::size_t mask = cells_.size() - 1;
    std::size_t at = hash & mask;
    std::size_t gone = cells_.size();
    for (u64 step = 1; cells_[at].key != 0 && cells_[at].key != (address ^ kNever); ++step) {
      if (cells_[at].key == kGone) gone = at;
      at = (at + step) & mask;
    }
    return cells_[at].key == 0 && gone != cells_.size() ? gone : at;
  }

  void grow() {
    // Small maps are made often and thrown away. Large ones stay, in each child of a fork.
    const std::size_t factor = cells_.size() < 4096 ? 4 : 2;
    Vector<Cell> old(std::max<std::size_t>(256, factor * cells_.size()));
    old.swap(cells_);
    for (const Cell& cell : old) {
      if (cell.is_taken()) cells_[position(cell.key ^ kNever)] = cell;
    }
  }

  Vector<Cell> cells_;
  std::size_t used_ = 0;
};

}  // namespace privbox::jit
