// SPDX-License-Identifier: MIT
// Which domain owns each descriptor. One that is in use stays open until the call ends, or its
// number could come to mean a file of the host's.
#pragma once

#include <fcntl.h>

#include <utility>

#include "domain.hpp"

namespace privbox::monitor {

inline bool is_stream(const Domain& domain, int descriptor) {
  return domain.standard_streams && descriptor >= 0 && descriptor <= 2;
}

// Under key 0, since every close by the host looks here. Zeros are an empty one.
class Descriptors {
 public:
  static constexpr u32 kLimit = 1 << 20;

  // An entry is the owner's key, these two bits, and a count of users.
  static constexpr u32 kOwner = 0xf;
  static constexpr u32 kClosing = 0x10;
  static constexpr u32 kFolder = 0x20;  // only the monitor uses it
  static constexpr u32 kUser = 0x100;

  u32 highest() const { return highest_; }

  // Passes on a failure.
  i64 adopt(const Domain& domain, i64 descriptor, u32 kind = 0) {
    if (descriptor < 0) return descriptor;
    if (descriptor >= kLimit) {
      system_call(SYS_close, descriptor);
      return -EMFILE;
    }
    system_call(SYS_fcntl, descriptor, F_SETFD, FD_CLOEXEC);
    entries_[descriptor] = domain.key | kind;
    for (u32 seen = highest(); seen < descriptor;) highest_.compare_exchange_weak(seen, descriptor);
    return descriptor;
  }

  bool pin(const Domain& domain, int descriptor, u32 kind = 0) {
    if (static_cast<u32>(descriptor) >= kLimit) return false;
    std::atomic<u32>& entry = entries_[descriptor];
    for (u32 seen = entry;;) {
      const int owner = static_cast<int>(seen & kOwner);
      if (owner == 0 || !domain.rules(owner) || (seen & (kClosing | kFolder)) != kind) return false;
      if (kind == kFolder && owner != domain.key) return false;
      if (entry.compare_exchange_weak(seen, seen + kUser)) return true;
    }
  }

  void unpin(int descriptor) {
    std::atomic<u32>& entry = entries_[descriptor];
    const u32 left = entry -= kUser;
    if (left >= kUser || (left & kClosing) == 0) return;
    entry = 0;
    system_call(SYS_close, descriptor);
  }

  // The last user closes it. False if it is not the domain's.
  bool close(const Domain& domain, int descriptor) {
    if (!pin(domain, descriptor)) return false;
    entries_[descriptor] |= kClosing;
    unpin(descriptor);
    return true;
  }

  void close_all(int key) {
    for (u32 descriptor = 0; descriptor <= highest(); ++descriptor) {
      std::atomic<u32>& entry = entries_[descriptor];
      u32 seen = entry;
      const auto is_open = [&] { return static_cast<int>(seen & (kOwner | kClosing)) == key; };
      // An ancestor may be using it, and must not find it under the key's next owner.
      while (is_open() && !entry.compare_exchange_weak(seen, (seen | kClosing) + kUser)) {
      }
      if (is_open()) unpin(static_cast<int>(descriptor));
    }
  }

  bool any_owned(u32 first, u32 last) {
    for (u32 descriptor = first; descriptor <= std::min(last, highest()); ++descriptor) {
      if (entries_[descriptor] != 0) return true;
    }
    return false;
  }

  // For the host. False if a call is using it, which will close it when it ends.
  bool take_back(u32 descriptor) {
    std::atomic<u32>& entry = entries_[descriptor];
    for (u32 seen = entry;;) {
      const u32 next = seen < kUser && (seen & kClosing) == 0 ? 0 : seen | kClosing;
      if (entry.compare_exchange_weak(seen, next)) return next == 0;
    }
  }

  // In the child of a fork, where their threads are gone.
  void forget_users() {
    for (u32 descriptor = 0; descriptor <= highest(); ++descriptor) {
      std::atomic<u32>& entry = entries_[descriptor];
      if (entry < kUser) continue;
      entry = entry % kUser + kUser;
      unpin(static_cast<int>(descriptor));
    }
  }

 private:
  std::atomic<u32> highest_;
  std::atomic<u32> entries_[kLimit];
};

// The descriptors of one call.
class Pins {
 public:
  Pins(Descriptors& descriptors, const Domain& domain)
      : descriptors_(descriptors), domain_(domain) {}
  Pins(const Pins&) = delete;
  ~Pins() {
    while (count_ != 0) descriptors_.unpin(pinned_[--count_]);
  }

  bool add(int descriptor, bool stream_will_do = true) {
    if (descriptors_.pin(domain_, descriptor)) {
      pinned_[count_++] = descriptor;
      return true;
    }
    if (domain_.is_host()) return true;
    return stream_will_do && is_stream(domain_, descriptor);
  }

  bool add_folder() {
    if (!descriptors_.pin(domain_, domain_.folder, Descriptors::kFolder)) return false;
    pinned_[count_++] = domain_.folder;
    return true;
  }

 private:
  Descriptors& descriptors_;
  const Domain& domain_;
  int pinned_[3] = {};
  int count_ = 0;
};

// One of the monitor's own, for the length of a call.
class Descriptor {
 public:
  explicit Descriptor(i64 number = -EBADF) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { reset(-EBADF); }

  void reset(i64 number) {
    if (number_ >= 0) system_call(SYS_close, number_);
    number_ = number;
  }

  // Or -errno.
  int get() const { return static_cast<int>(number_); }
  i64 release() { return std::exchange(number_, -EBADF); }

 private:
  i64 number_;
};

}  // namespace privbox::monitor
