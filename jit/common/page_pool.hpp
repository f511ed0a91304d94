// SPDX-License-Identifier: MIT
// The memory of the runtime's containers. It comes from mmap, since a side exit can come from
// inside malloc.
#pragma once

#include <atomic>
#include <bit>
#include <new>

#include "own_pages.hpp"

namespace privbox::jit {

// To throw calls malloc, so a side exit gives a buffer of __builtin_setjmp's to jump to instead.
constinit inline thread_local void** out_of_memory_escape [[gnu::tls_model("initial-exec")]] =
    nullptr;

[[noreturn, gnu::noinline]] inline void run_out_of_memory() {
  if (out_of_memory_escape != nullptr) __builtin_longjmp(out_of_memory_escape, 1);
  throw std::bad_alloc();
}

// Keeps freed blocks, by powers of two. A small translation would otherwise spend most of its time
// mapping, faulting in and unmapping its buffers.
class PagePool {
 public:
  [[gnu::noinline]] static void* take(u64 size) {
    for (std::atomic<u64>& spare : spares_[order_of(size)]) {
      if (const u64 block = spare.exchange(0)) return pointer_to<void>(block);
    }
    const u64 block = OwnPages::map(u64{1} << order_of(size));
    if (block == 0) run_out_of_memory();
    return pointer_to<void>(block);
  }

  [[gnu::noinline]] static void give(void* block, u64 size) {
    for (std::atomic<u64>& spare : spares_[order_of(size)]) {
      u64 none = 0;
      if (spare.compare_exchange_strong(none, address_of(block))) return;
    }
    OwnPages::unmap(address_of(block), u64{1} << order_of(size));
  }

  static void release() {
    for (std::size_t order = 0; order < spares_.size(); ++order) {
      for (std::atomic<u64>& spare : spares_[order]) {
        if (spare.load(std::memory_order_relaxed) == 0) continue;
        if (const u64 block = spare.exchange(0)) OwnPages::unmap(block, u64{1} << order);
      }
    }
  }

 private:
  static int order_of(u64 size) { return std::bit_width(std::max(size, kPage) - 1); }

  static inline std::array<std::array<std::atomic<u64>, 8>, 48> spares_;
};

}  // namespace privbox::jit
