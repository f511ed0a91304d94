// SPDX-License-Identifier: MIT
// Which key owns which memory: a sorted list without overlaps. All of this needs the lock.
#pragma once

#include <algorithm>

#include "../../base/objects.hpp"
#include "keys.hpp"

namespace privbox::monitor {

// Memory that belongs to a key.
struct Region {
  // The last two are memory that its owner asked to both write and run, by what it can do now.
  enum Kind : u8 { plain, shared, code, fixed, written, running };

  u64 start;
  u64 end;
  int key;
  Kind kind;
};

constexpr u32 kind_bit(Region::Kind kind) { return 1U << kind; }

class Regions {
 public:
  static constexpr u32 kMost = 65536;

  Regions(Region* list, u64 first_fixed, Range stack_room)
      : list_(list), next_fixed_(first_fixed), stack_room_(stack_room) {}

  // A bit for each key that may still be on a page which is not in the list.
  u32 lost_keys() const { return lost_keys_; }

  // The host would not notice if its stack grew into a domain's memory.
  bool is_stack_room(u64 address, u64 size) const {
    return stack_room_.overlaps({address, address + size});
  }

  // Whether one region has all of the range.
  bool covers(u64 start, u64 stop) {
    const Region* region = from(start);
    return region != end() && region->start <= start && stop <= region->end;
  }

  Region* end() { return list_ + count_; }

  // The first that ends after `address`.
  Region* from(u64 address) {
    return std::partition_point(list_, end(),
                                [address](const Region& region) { return region.end <= address; });
  }

  // One change splits and adds at most this many, so ask before the kernel is changed.
  bool have_room() { return count_ + 16 < kMost; }

  void forget(u64 start, u64 stop) {
    split(start);
    split(stop);
    Region* first = from(start);
    Region* last = from(stop);
    std::copy(last, end(), first);
    count_ -= last - first;
  }

  void record(const Region& region) {
    forget(region.start, region.end);
    Region* at = from(region.start);
    const bool joins = at != list_ && at[-1].end == region.start && at[-1].key == region.key &&
                       at[-1].kind == region.kind;
    if (joins) {
      at[-1].end = region.end;
    } else {
      insert(at, region);
    }
  }

  // The kinds of memory in the range, if all of it is the key's to change. Else 0.
  u32 kinds_owned(int key, u64 start, u64 stop) {
    u32 kinds = 0;
    for (const Region* region = from(start); start < stop; start = region++->end) {
      if (region == end() || region->start > start || region->key != key) return 0;
      if (region->kind == Region::fixed) return 0;
      kinds |= kind_bit(region->kind);
    }
    return kinds;
  }

  // The range is the key's, and no longer executable.
  void record_as_data(int key, u64 start, u64 stop) {
    for (u64 next = 0; start < stop; start = next) {
      const Region& region = *from(start);
      next = std::min(stop, region.end);
      if (region.kind != Region::shared) record({start, next, key, Region::plain});
    }
  }

  // Memory that its owner can use but neither unmap nor protect, after a guard. Returns it, or 0.
  u64 map_fixed(int key, u64 size, u64 guard = 0) {
    const u64 start = have_room() && size < kUserEnd ? reserve(guard + size, 0, next_fixed_) : 0;
    if (start == 0) return 0;
    next_fixed_ = (next_fixed_ + guard + size) % (u64{1} << 46);
    if (!tag(start + guard, size, kReadWrite, key)) {
      system_call(SYS_munmap, start, guard + size);
      return 0;
    }
    record({start, start + guard + size, key, Region::fixed});
    return start + guard;
  }

  void unmap_all(int key) {
    const Region* last = std::remove_if(list_, end(), [&](const Region& region) {
      if (region.key != key) return false;
      if (system_call(SYS_munmap, region.start, region.end - region.start) != 0)
        lost_keys_ |= 1U << key;
      return true;
    });
    count_ = last - list_;
  }

  // The kernel may have unmapped the target before it failed, so the range is nobody's now.
  void lose(int key, u64 start, u64 size) {
    forget(start, start + size);
    lost_keys_ |= 1U << key;
  }

 private:
  void insert(Region* at, const Region& region) {
    if (count_ == kMost) give_up("it has too many mappings");
    std::copy_backward(at, end(), end() + 1);
    *at = region;
    ++count_;
  }

  void split(u64 address) {
    Region* region = from(address);
    if (region == end() || region->start >= address) return;
    insert(region, *region);
    region[0].end = region[1].start = address;
  }

  Region* const list_;
  u32 count_ = 0;
  u32 lost_keys_ = 0;
  u64 next_fixed_;  // a hint for the next heap or stack
  const Range stack_room_;
};

}  // namespace privbox::monitor
