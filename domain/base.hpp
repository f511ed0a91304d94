// SPDX-License-Identifier: MIT
// Neither the monitor nor our code in a domain can use errno, malloc or stdio.
#pragma once

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <atomic>
#include <cerrno>
#include <type_traits>

#include "requests.hpp"

namespace privbox::monitor {

template <class T>
[[gnu::always_inline]] inline u64 word(T value) {
  if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) {
    return reinterpret_cast<u64>(value);
  } else {
    return static_cast<u64>(value);
  }
}

inline i64 raw_call(i64 number, u64 a = 0, u64 b = 0, u64 c = 0, u64 d = 0, u64 e = 0, u64 f = 0) {
  register u64 r10 asm("r10") = d;
  register u64 r8 asm("r8") = e;
  register u64 r9 asm("r9") = f;
  asm volatile("syscall"
               : "+a"(number)
               : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
               : "rcx", "r11", "cc", "memory");
  return number;
}

// Returns the result, or -errno.
template <class... Arguments>
i64 sys(i64 number, Arguments... arguments) {
  return raw_call(number, word(arguments)...);
}

inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
inline constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
inline constexpr u64 kLowestAddress = 0x10000;
inline constexpr u64 kUserEnd = u64{1} << 56;

constexpr u64 page_of(u64 address) { return address & ~(kPage - 1); }

// Returns the address of pages that nobody can touch yet, or 0.
inline u64 reserve(u64 size, int flags = 0, u64 at = 0) {
  const i64 address = sys(SYS_mmap, at, size, PROT_NONE, kAnonymous | flags, -1, 0);
  return address < 0 ? 0 : address;
}

inline bool tag(u64 address, u64 size, int protection, int key) {
  return sys(SYS_pkey_mprotect, address, size, protection, key) == 0;
}

// Returns the address of zeroed pages that were never under another key, or 0.
inline u64 map_keyed(u64 size, int key, int flags = 0) {
  const u64 address = reserve(size, flags);
  if (address == 0 || tag(address, size, kReadWrite, key)) return address;
  sys(SYS_munmap, address, size);
  return 0;
}

class Lock {
 public:
  void lock() {
    u32 seen = 0;
    if (state_.compare_exchange_strong(seen, 1)) return;
    while (state_.exchange(2) != 0) sys(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, 2, 0);
  }

  void unlock() {
    if (state_.exchange(0) == 2) sys(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
  }

 private:
  std::atomic<u32> state_ = 0;
};

class Locked {
 public:
  explicit Locked(Lock& lock) : lock_(lock) { lock_.lock(); }
  Locked(const Locked&) = delete;
  ~Locked() { lock_.unlock(); }

 private:
  Lock& lock_;
};

struct Hex {
  u64 value;
};

// Appends to a buffer, and cuts off what does not fit.
class Writer {
 public:
  template <u64 kSize>
  explicit Writer(char (&buffer)[kSize]) : start_(buffer), next_(buffer), end_(buffer + kSize - 1) {
    *next_ = '\0';
  }

  Writer& operator<<(char letter) {
    if (next_ != end_) *next_++ = letter;
    *next_ = '\0';
    return *this;
  }

  Writer& operator<<(const char* text) {
    while (*text != '\0') *this << *text++;
    return *this;
  }

  Writer& operator<<(Hex number) { return (*this << "0x").digits(number.value, 16); }
  Writer& operator<<(i64 number) { return digits(number, 10); }
  Writer& operator<<(int number) { return digits(number, 10); }

  u64 size() const { return next_ - start_; }

 private:
  Writer& digits(u64 number, u64 base) {
    u64 unit = 1;
    while (number / unit >= base) unit *= base;
    for (; unit != 0; unit /= base) *this << "0123456789abcdef"[number / unit % base];
    return *this;
  }

  char* start_;
  char* next_;
  char* end_;
};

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
  char line[2 * kMaxPath];
  Writer writer(line);
  ((writer << "privbox: ") << ... << parts) << '\n';
  sys(SYS_write, 2, line, writer.size());
}

}  // namespace privbox::monitor
