// SPDX-License-Identifier: MIT
// Which key owns which memory: a sorted list without overlaps. All of this needs the lock.
#pragma once

#include <algorithm>

#include "thread.hpp"

namespace privbox::monitor::regions {

inline Region* end() { return the().regions + the().region_count; }

// The first that ends after `address`.
inline Region* from(u64 address) {
  return std::partition_point(the().regions, end(),
                              [address](const Region& region) { return region.end <= address; });
}

// One change splits and adds at most this many, so ask before the kernel is changed.
inline bool have_room() { return the().region_count + 16 < Monitor::kMaxRegions; }

inline void insert(Region* at, const Region& region) {
  if (the().region_count == Monitor::kMaxRegions) give_up("it has too many mappings");
  std::copy_backward(at, end(), end() + 1);
  *at = region;
  ++the().region_count;
}

inline void split(u64 address) {
  Region* region = from(address);
  if (region == end() || region->start >= address) return;
  insert(region, *region);
  region[0].end = region[1].start = address;
}

inline void forget(u64 start, u64 stop) {
  split(start);
  split(stop);
  Region* first = from(start);
  Region* last = from(stop);
  std::copy(last, end(), first);
  the().region_count -= last - first;
}

inline void record(const Region& region) {
  forget(region.start, region.end);
  Region* at = from(region.start);
  const bool joins = at != the().regions && at[-1].end == region.start &&
                     at[-1].key == region.key && at[-1].kind == region.kind;
  if (joins) {
    at[-1].end = region.end;
  } else {
    insert(at, region);
  }
}

constexpr u32 kind_bit(Region::Kind kind) { return 1U << kind; }

// The kinds of memory in the range, if all of it is the key's to change. Else 0.
inline u32 kinds_owned(int key, u64 start, u64 stop) {
  u32 kinds = 0;
  for (const Region* region = from(start); start < stop; start = region++->end) {
    if (region == end() || region->start > start || region->key != key) return 0;
    if (region->kind == Region::fixed) return 0;
    kinds |= kind_bit(region->kind);
  }
  return kinds;
}

// Memory that its owner can use but neither unmap nor protect, after a guard. Returns it, or 0.
inline u64 map_fixed(int key, u64 size, u64 guard = 0) {
  const u64 start = have_room() && size < kUserEnd ? reserve(guard + size, 0, the().next_fixed) : 0;
  if (start == 0) return 0;
  the().next_fixed = (the().next_fixed + guard + size) % (u64{1} << 46);
  if (!tag(start + guard, size, kReadWrite, key)) {
    system_call(SYS_munmap, start, guard + size);
    return 0;
  }
  record({start, start + guard + size, key, Region::fixed});
  return start + guard;
}

inline void unmap_all(int key) {
  const Region* last = std::remove_if(the().regions, end(), [key](const Region& region) {
    if (region.key != key) return false;
    if (system_call(SYS_munmap, region.start, region.end - region.start) != 0)
      the().lost_keys |= 1U << key;
    return true;
  });
  the().region_count = last - the().regions;
}

}  // namespace privbox::monitor::regions
