// SPDX-License-Identifier: MIT
// The runtime interrupts the program anywhere, inside malloc or stdio too. So it calls the kernel
// directly, and leaves errno and the program's locks alone.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "text.hpp"

namespace privbox::base {

// In a NOP after each of our calls. By it the domains' monitor tells them from the program's own.
inline constexpr u32 kOwnCallMark = 0x70627863;

inline i64 raw_call(i64 number, u64 a = 0, u64 b = 0, u64 c = 0, u64 d = 0, u64 e = 0, u64 f = 0) {
  register u64 r10 asm("r10") = d;
  register u64 r8 asm("r8") = e;
  register u64 r9 asm("r9") = f;
  asm volatile("syscall; nopl %c7(%%rax)"
               : "+a"(number)
               : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9), "i"(kOwnCallMark)
               : "rcx", "r11", "cc", "memory");
  return number;
}

// Returns the result, or -errno.
template <class... Arguments>
[[gnu::always_inline]] inline i64 system_call(i64 number, Arguments... arguments) {
  return raw_call(number, word(arguments)...);
}

// Returns the address of fresh zeroed pages, or 0.
inline u64 map_pages(u64 size, int protection = PROT_READ | PROT_WRITE) {
  const i64 result = system_call(SYS_mmap, 0, size, protection,
                                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, ~u64{0});
  return result < 0 ? 0 : result;
}

inline void unmap_pages(u64 address, u64 size) { system_call(SYS_munmap, address, size); }

inline i64 protect_pages(u64 address, u64 size, int protection) {
  return system_call(SYS_mprotect, address, size, protection);
}

// Returns 0, or -errno.
inline i64 write_all(int fd, const void* data, u64 size) {
  for (u64 done = 0; done < size;) {
    const i64 written = system_call(SYS_write, fd, address_of(data) + done, size - done);
    if (written < 0 && written != -EINTR) return written;
    done += std::max<i64>(written, 0);
  }
  return 0;
}

// One message on stderr, in one write.
template <u64 kLongest = 1024, class... Parts>
[[gnu::cold]] void complain(Parts... parts) {
  const Text<kLongest> message("privbox: ", parts..., '\n');
  write_all(2, message.data(), message.size());
}

[[noreturn]] inline void end_process(int status) {
  for (;;) system_call(SYS_exit_group, status);
}

// An errno with its explanation. False when there was no failure.
struct Failure {
  int code = 0;
  std::array<char, 256> reason{};

  explicit operator bool() const { return code != 0; }
};

template <class... Parts>
[[gnu::cold]] Failure fail(i64 code, Parts... parts) {
  Failure failure{static_cast<int>(code < 0 ? -code : code)};
  Writer reason(failure.reason.data(), failure.reason.size());
  (reason << ... << parts);
  return failure;
}

// Unlike strerror, this reads no message catalogue.
inline const char* error_text(i64 code) {
  const char* text = strerrordesc_np(static_cast<int>(code < 0 ? -code : code));
  return text != nullptr ? text : "unknown error";
}

}  // namespace privbox::base
