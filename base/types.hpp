// SPDX-License-Identifier: MIT
// Integers, and addresses held in them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace privbox::base {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

inline constexpr u64 kPage = 4096;

constexpr u64 round_up(u64 value, u64 unit) { return (value + unit - 1) / unit * unit; }

template <class T>
u64 address_of(T* pointer) {
  return reinterpret_cast<u64>(pointer);
}

// A pointer or a number, as a register holds it.
template <class T>
[[gnu::always_inline]] inline u64 word(T value) {
  if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) {
    return reinterpret_cast<u64>(value);
  } else {
    return static_cast<u64>(value);
  }
}

template <class T>
T* pointer_to(u64 address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <class T>
T peek(u64 address) {
  T value;
  std::memcpy(&value, pointer_to<const void>(address), sizeof value);
  return value;
}

}  // namespace privbox::base
