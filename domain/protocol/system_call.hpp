// SPDX-License-Identifier: MIT
// A system call as a filter sees it. This runs with the rights of whoever installed the filter.
#pragma once

#include <cerrno>

#include "kept.hpp"

namespace privbox::monitor {

// Results are the kernel's: a failure is -errno.
class SystemCall {
 public:
  explicit SystemCall(const CallPacket& packet) : packet_(packet) {}
  SystemCall(const SystemCall&) = delete;

  long number() const { return packet_.number; }

  // Arguments count from 0 to 5. A pointer is the caller's word: never follow it directly.
  // Where the kernel takes an int, compare argument<int>(): the caller chooses the other bits.
  template <class Integer = long>
  Integer argument(int index) const {
    return static_cast<Integer>(is_argument(index) ? packet_.arguments[index] : 0);
  }

  template <class T>
  void set(int index, T value) {
    if (!is_argument(index)) return;
    packet_.arguments[index] = word(value);
    unseen_ &= ~(1U << index);
  }

  // These two copy what an argument points to, if the caller can read it. From then on the argument
  // is a second copy, which no thread can change: the kernel gets what the filter saw.
  //
  // Null if it is unreadable, or longer than a path. It lasts until the second text() after it.
  const char* text(int index) {
    char* buffer = texts_[turn_++ % 2];
    return use_copy(index, ask(request::FreezeText{word(argument(index)), address_of(buffer)}))
               ? buffer
               : nullptr;
  }
  bool read(int index, void* to, u64 size) {
    return use_copy(index, ask(request::FreezeBytes{word(argument(index)), address_of(to), size}));
  }

  // Copies the filter's data to where the kernel can read it for this call. Null if it has no room.
  const void* stage(const void* data, u64 size) {
    const i64 staged = ask(request::Stage{address_of(data), size});
    return staged < 0 ? nullptr : pointer_to<void>(staged);
  }
  const void* stage(const char* text) {
    const volatile char* end = text;
    while (*end != '\0') ++end;
    return stage(text, end - text + 1);
  }

  // Writes where an argument points, if the caller can.
  bool write(int index, const void* data, u64 size) {
    return ask(request::WriteBack{word(argument(index)), address_of(data), size}) == 0;
  }

  // Passes the call on, through the remaining filters and the base rules, to the kernel.
  // After a copy has failed it is EFAULT, or the caller could still make that memory appear.
  long proceed() { return unseen_ != 0 ? -EFAULT : ask(request::Proceed{address_of(&packet_)}); }

  // Makes another call in the same way: as the caller, with its keys, files and descriptors.
  template <class... Arguments>
  long impersonate(long other, Arguments... arguments) {
    static_assert(sizeof...(Arguments) <= 6, "A system call has at most six arguments.");
    const CallPacket packet{other, {word(arguments)...}};
    return ask(request::Proceed{address_of(&packet)});
  }

 private:
  static bool is_argument(int index) { return index >= 0 && index < 6; }

  bool use_copy(int index, i64 frozen) {
    if (frozen >= 0) set(index, frozen);
    if (frozen < 0 && argument(index) != 0) unseen_ |= 1U << index;
    return frozen >= 0;
  }

  CallPacket packet_;
  unsigned turn_ = 0;
  unsigned unseen_ = 0;
  char texts_[2][kMaxPath];
};

// The Entry of a filter.
template <class Filter>
i64 enter_filter(void* packet, void* filter) {
  SystemCall call(*static_cast<CallPacket*>(packet));
  return unless_thrown(-EPERM, [&]() -> i64 { return (*static_cast<Filter*>(filter))(call); });
}

}  // namespace privbox::monitor
