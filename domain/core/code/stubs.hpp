// SPDX-License-Identifier: MIT
// A page near some code, for the instructions that had to move out of it.
#pragma once

#include <initializer_list>

#include "../../../base/box_and_domains.hpp"
#include "../layout.hpp"
#include "../regions.hpp"
#include "scan.hpp"

namespace privbox::monitor {

inline void store32(u8* at, u64 value) { std::memcpy(at, &value, 4); }

// Returns a writable page under key 0 that a displacement reaches from `near`, or 0.
inline u64 map_near(u64 near) {
  constexpr u64 kReach = u64{15} << 27;
  const auto try_at = [](u64 at) { return reserve(kPage, MAP_FIXED_NOREPLACE, page_of(at)); };
  u64 page = 0;
  for (u64 distance = u64{4} << 20; page == 0 && distance < kReach; distance += distance / 8) {
    if (near > distance + kLowestAddress) page = try_at(near - distance);
    if (page == 0) page = try_at(near + distance);
  }
  if (page == 0 || tag(page, kPage, kReadWrite, 0)) return page;
  system_call(SYS_munmap, page, kPage);
  return 0;
}

class Stub {
 public:
  static constexpr u64 kMaxSize = 192;

  explicit Stub(u8* start) : start_(start), next_(start) {}

  u8* bytes(const void* from, u64 size) {
    std::memcpy(next_, from, size);
    next_ += size;
    return next_ - size;
  }

  void bytes(std::initializer_list<u8> list) { bytes(list.begin(), list.size()); }

  // Fills in a displacement of the last instruction.
  void relative(u8* field, u64 target) {
    const auto distance = static_cast<i64>(target - address_of(next_));
    reaches_ = reaches_ && distance == static_cast<i32>(distance);
    store32(field, distance);
  }

  void jump(u64 target) {
    bytes({0xe9, 0, 0, 0, 0});
    relative(next_ - 4, target);
  }

  void checked_xrstor(const u8* instruction, u64 size) {
    const u64 opcode = find_unsafe(instruction, size);
    checked_ = bytes(instruction, size) + opcode;
    bytes(kXrstorCheck, sizeof kXrstorCheck);
  }

  u64 here() const { return address_of(next_); }
  u64 size() const { return next_ - start_; }

  bool is_sound() const {
    u64 unsafe = find_unsafe(start_, size());
    if (start_ + unsafe == checked_) unsafe = find_unsafe(start_, size(), unsafe + 1);
    return reaches_ && unsafe == size();
  }

 private:
  u8* start_;
  u8* next_;
  const u8* checked_ = nullptr;
  bool reaches_ = true;
};

// Needs the lock.
class Stubs {
 public:
  Stubs(Regions& regions, int key) : regions_(regions), key_(key) {}
  Stubs(const Stubs&) = delete;
  ~Stubs() {
    if (page_ != 0) system_call(SYS_munmap, page_, kPage);
  }

  // Returns the address of what `write(stub)` made, or 0. INT3s lie on both sides of it.
  template <class Write>
  u64 add(u64 near, Write write) {
    if (page_ == 0 && !open(near)) return 0;
    for (int attempt = 0; attempt < 4 && used_ + Stub::kMaxSize < kPage; ++attempt, ++used_) {
      const u64 start = page_ + used_;
      Stub stub(pointer_to<u8>(start));
      write(stub);
      if (stub.is_sound()) {
        used_ += stub.size() + 1;
        return start;
      }
      std::memset(pointer_to<u8>(start), 0xcc, stub.size());
    }
    return 0;
  }

  // Makes them executable. They last as long as the key does.
  bool seal() {
    if (page_ == 0) return true;
    if (!tag(page_, kPage, PROT_READ | PROT_EXEC, key_)) return false;
    regions_.record({page_, page_ + kPage, key_, Region::fixed});
    if (key_ == 0 || key_ == anchor.keys.constants) moved_code.add(page_);
    page_ = 0;
    return true;
  }

 private:
  // Under key 0 while it is written, where no domain reaches it.
  bool open(u64 near) {
    page_ = map_near(near);
    if (page_ == 0) return false;
    std::memset(pointer_to<u8>(page_), 0xcc, kPage);
    used_ = 1;
    return true;
  }

  Regions& regions_;
  int key_;
  u64 page_ = 0;
  u64 used_ = 0;
};

}  // namespace privbox::monitor
