// SPDX-License-Identifier: MIT
// An array that only grows and never moves, so a signal handler can read it without a lock.
#pragma once

#include <atomic>
#include <span>

#include "vector.hpp"

namespace privbox::jit {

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

}  // namespace privbox::jit
