// SPDX-License-Identifier: MIT
// What the children of a process had to translate, so that it can do that once for those to come.
// They tell it through shared pages. A child may be less trusted than its parent, so those hold
// nothing but addresses, each of which the parent checks and translates for itself.
#pragma once

#include "../../common/address_map.hpp"

namespace privbox::jit {

// Needs the runtime's lock.
class ChildNeeds {
 public:
  // Before a fork. Without the pages, each child translates for itself.
  void open() {
    if (ring_ != nullptr) return;
    const i64 pages = system_call(SYS_mmap, 0, sizeof(Ring), PROT_READ | PROT_WRITE,
                                  MAP_SHARED | MAP_ANONYMOUS, ~u64{0});
    if (pages > 0) ring_ = pointer_to<Ring>(pages);
  }

  void note_fork() { is_child_ = true; }

  void report(u64 pc) {
    if (!is_child_ || ring_ == nullptr) return;
    ring_->addresses[ring_->count++ % kSize] = pc;
  }

  // The next address that a second child has reported, or 0. A single child says little of others.
  template <class IsWanted>
  u64 next(IsWanted is_wanted) {
    if (ring_ == nullptr) return 0;
    const u64 count = ring_->count;
    if (count - read_ > kSize) read_ = count - kSize;
    while (read_ != count) {
      const u64 pc = ring_->addresses[read_++ % kSize];
      if (is_wanted(pc) && std::exchange(reported_[pc], true)) return pc;
    }
    return 0;
  }

 private:
  static constexpr u64 kSize = 2047;

  struct Ring {
    std::atomic<u64> count;
    std::atomic<u64> addresses[kSize];
  };

  Ring* ring_ = nullptr;
  u64 read_ = 0;
  AddressMap<bool> reported_;
  bool is_child_ = false;
};

}  // namespace privbox::jit
