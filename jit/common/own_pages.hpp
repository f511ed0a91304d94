// SPDX-License-Identifier: MIT
// The runtime's mappings. They are large and mostly unused, so the program's mlockall has to pass
// them over.
#pragma once

#include <atomic>

#include "../../base/system.hpp"
#include "types.hpp"

namespace privbox::jit {

class OwnPages {
 public:
  // Returns the address of fresh zeroed pages, or 0.
  static u64 map(u64 size, int protection = PROT_READ | PROT_WRITE) {
    const u64 address = locks_future ? map_unlocked(size, protection) : map_pages(size, protection);
    if (address != 0 && size >= kLeastListed) exchange(0, packed(address, size));
    return address;
  }

  static void unmap(u64 address, u64 size) {
    if (size >= kLeastListed) exchange(packed(address, size), 0);
    unmap_pages(address, size);
  }

  // Visits the start and size of each piece of [start, end) that is not the runtime's.
  template <class Visit>
  static void for_each_gap(u64 start, u64 end, Visit visit) {
    while (start < end) {
      u64 own_start = end;
      u64 own_end = end;
      for (const u64 entry : listed_) {
        const u64 first = (entry >> kCountBits) * kPage;
        const u64 last = first + entry % (u64{1} << kCountBits) * kPage;
        if (last <= start || first >= own_start) continue;
        own_start = first;
        own_end = last;
      }
      if (own_start > start) visit(start, own_start - start);
      start = own_end;
    }
  }

  // Whether MCL_FUTURE may be in force.
  static inline std::atomic<bool> locks_future;

 private:
  static constexpr u64 kLeastListed = 8 * kPage;
  static constexpr int kCountBits = 28;

  static u64 packed(u64 address, u64 size) {
    return address / kPage << kCountBits | round_up(size, kPage) / kPage;
  }

  static void exchange(u64 from, u64 to) {
    for (std::atomic<u64>& entry : listed_) {
      if (u64 seen = entry; seen == from && entry.compare_exchange_strong(seen, to)) return;
    }
  }

  // A new mapping is locked and charged in full, but one that grows keeps its state.
  static u64 map_unlocked(u64 size, int protection) {
    const u64 seed = map_pages(kPage, protection);
    if (seed == 0) return 0;
    system_call(SYS_munlock, seed, kPage);
    const i64 grown = system_call(SYS_mremap, seed, kPage, size, MREMAP_MAYMOVE);
    if (grown < 0) unmap_pages(seed, kPage);
    return std::max<i64>(grown, 0);
  }

  static inline std::array<std::atomic<u64>, 512> listed_;
};

}  // namespace privbox::jit
