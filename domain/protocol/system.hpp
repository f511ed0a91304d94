// SPDX-License-Identifier: MIT
// Neither the monitor nor our code in a domain can use errno, malloc or stdio.
#pragma once

#include "../../base/lock.hpp"
#include "requests.hpp"

namespace privbox::monitor {

inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
inline constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
inline constexpr u64 kLowestAddress = 0x10000;
inline constexpr u64 kUserEnd = u64{1} << 56;

constexpr u64 page_of(u64 address) { return address & ~(kPage - 1); }

// Returns the address of pages that nobody can touch yet, or 0.
inline u64 reserve(u64 size, int flags = 0, u64 at = 0) {
  const i64 address = system_call(SYS_mmap, at, size, PROT_NONE, kAnonymous | flags, -1, 0);
  return address < 0 ? 0 : address;
}

inline bool tag(u64 address, u64 size, int protection, int key) {
  return system_call(SYS_pkey_mprotect, address, size, protection, key) == 0;
}

// Returns the address of zeroed pages that were never under another key, or 0.
inline u64 map_keyed(u64 size, int key, int flags = 0) {
  const u64 address = reserve(size, flags);
  if (address == 0 || tag(address, size, kReadWrite, key)) return address;
  system_call(SYS_munmap, address, size);
  return 0;
}

// Takes the digits off the front of the text, and one byte after them. All ones if there are none.
inline u64 take_number(std::string_view& text, u64 radix) {
  const std::string_view digits(kHexDigits, radix);
  const u64 length = std::min(text.find_first_not_of(digits), text.size());
  u64 value = length != 0 ? 0 : ~u64{0};
  for (const char digit : text.substr(0, length)) value = value * radix + digits.find(digit);
  text.remove_prefix(std::min(length + 1, text.size()));
  return value;
}

// Returns what a failed request returns.
template <class... Parts>
i64 fail(Error& error, Cause cause, Parts... parts) {
  error.cause = cause;
  error.code = 0;
  error.address = nullptr;
  Writer writer(error.text);
  (writer << ... << parts);
  return -1;
}

template <class... Parts>
void say(Parts... parts) {
  complain<2 * kMaxPath>(parts...);
}

}  // namespace privbox::monitor
