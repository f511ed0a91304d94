// SPDX-License-Identifier: MIT
// A system call, with the copies of its arguments that no domain can change.
#pragma once

#include "monitor.hpp"

namespace privbox::monitor {

// A system call on its way through the filters and the rules.
struct Call : CallPacket {
  Monitor& monitor;
  Thread& thread;
  Frame& frame;  // the caller's
  u64 floor;     // where its frozen arguments start

  Domain& domain() const { return *frame.domain; }
  u64& operator[](int index) { return arguments[index]; }
  int integer(int index) const { return static_cast<int>(arguments[index]); }
  u64 frozen_start() const { return thread.slot() + kSlotFrozen + floor; }
  u64 frozen_end() const { return thread.slot() + kSlotFrozen + thread.frozen; }

  bool is_frozen(u64 address, u64 size = 1) const {
    return address >= frozen_start() && address < frozen_end() && size <= frozen_end() - address;
  }

  // Zeroed room that the kernel can read and no domain can change, or null.
  char* make_room(u64 size) {
    if (size > kFrozenSize - thread.frozen) return nullptr;
    char* room = pointer_to<char>(frozen_end());
    thread.frozen += round_up(size, 8);
    return room;
  }

  // Returns the address of the copy, or -errno.
  i64 stage(const void* data, u64 size) {
    char* room = make_room(size);
    if (room == nullptr) return -E2BIG;
    std::memcpy(room, data, size);
    return static_cast<i64>(address_of(room));
  }

  // Both return the address of a copy of what the caller can read at `address`, or -errno.
  i64 freeze(u64 address, u64 size) {
    if (is_frozen(address, size)) return static_cast<i64>(address);
    char* room = make_room(size);
    if (room == nullptr) return -E2BIG;
    return copy_in(thread, domain(), room, address, size) ? static_cast<i64>(address_of(room))
                                                          : -EFAULT;
  }

  i64 freeze_text(u64 address, u64 limit = kMaxPath) {
    if (is_frozen(address)) {
      const u64 size = std::min(limit, frozen_end() - address);
      const bool ends = std::memchr(pointer_to<char>(address), 0, size) != nullptr;
      return ends ? static_cast<i64>(address) : -ENAMETOOLONG;
    }
    const u64 before = thread.frozen;
    const u64 capacity = std::min(limit, kFrozenSize - before);
    char* room = make_room(capacity);
    const i64 length = copy_text_in(thread, domain(), room, address, capacity);
    if (length < 0) return length;
    thread.frozen = before + round_up(length + 1, 8);
    return static_cast<i64>(address_of(room));
  }

  bool read(u64 address, void* to, u64 size) {
    if (!is_frozen(address, size)) return copy_in(thread, domain(), to, address, size);
    std::memmove(to, pointer_to<void>(address), size);
    return true;
  }

  template <class T>
  bool read(u64 address, T& value) {
    return read(address, &value, sizeof value);
  }

  template <class T>
  bool write(u64 address, const T& value) {
    return copy_out(thread, domain(), address, &value, sizeof value);
  }

  void thaw() {
    if (thread.frozen == floor) return;
    std::memset(pointer_to<char>(frozen_start()), 0, thread.frozen - floor);
    thread.frozen = floor;
  }

  enum class Copies { readable, writable };

  // Makes the call with the caller's keys.
  i64 impersonate(Copies copies = Copies::readable) {
    u32 cleared = anchor.keys.untrusted_mark();
    if (thread.frozen != floor) {
      for (const u64 argument : arguments) {
        if (argument - anchor.arena >= kArenaSize) continue;
        if (!is_frozen(argument)) return -EFAULT;
        cleared |= copies == Copies::writable ? both_bits(anchor.keys.arguments)
                                              : no_access(anchor.keys.arguments);
      }
    }
    take_rights(thread, domain(), cleared);
    return borrow_call(&thread, this);
  }
};

}  // namespace privbox::monitor
