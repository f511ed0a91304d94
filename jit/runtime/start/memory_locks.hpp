// SPDX-License-Identifier: MIT
// mlockall for the program's memory alone. The kernel's would charge the address space that a box
// reserves, which is far beyond an ordinary user's limit.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>

#include <span>

#include "../../common/own_pages.hpp"

namespace privbox::jit {

// Visits the start and size of each piece of the program's memory. False without /proc.
template <class Visit>
bool for_each_program_mapping(Visit visit) {
  const i64 fd = system_call(SYS_open, address_of("/proc/self/maps"), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return false;
  std::array<char, 1024> text{};
  std::array<u64, 2> bounds{};
  std::size_t field = 0;
  for (i64 size = 0; (size = system_call(SYS_read, fd, address_of(&text), text.size())) > 0;) {
    for (const char letter : std::span(text.data(), size)) {
      if (letter == '\n') {
        OwnPages::for_each_gap(bounds[0], bounds[1], visit);
        bounds = {};
        field = 0;
      } else if (letter == '-' || letter == ' ') {
        ++field;
      } else if (field < bounds.size()) {
        bounds[field] = 16 * bounds[field] + (letter <= '9' ? letter - '0' : letter - 'a' + 10);
      }
    }
  }
  system_call(SYS_close, fd);
  return true;
}

// Returns 0, or -errno. Beyond the limit it takes a capability, which only the kernel can judge.
inline i64 check_lock_limit(u64 size) {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (size <= limit.rlim_cur) return 0;
  const u64 too_much = round_up(limit.rlim_cur, kPage) + kPage;
  const u64 probe = map_pages(too_much, PROT_READ);
  if (probe == 0) return -ENOMEM;
  const i64 result = system_call(SYS_mlock2, probe, too_much, MLOCK_ONFAULT);
  unmap_pages(probe, too_much);
  return result;
}

// Returns 0, or -errno.
inline i64 lock_program_memory(int flags) {
  const bool is_valid = (flags & ~(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT)) == 0;
  if (is_valid && (flags & MCL_FUTURE) != 0) OwnPages::locks_future = true;
  u64 total = 0;
  if (!is_valid || (flags & MCL_CURRENT) == 0 ||
      !for_each_program_mapping([&](u64, u64 size) { total += size; })) {
    return system_call(SYS_mlockall, flags);
  }
  if (const i64 error = check_lock_limit(total)) return error;
  if ((flags & MCL_FUTURE) != 0) {
    if (const i64 error = system_call(SYS_mlockall, flags & ~MCL_CURRENT)) return error;
  } else if (OwnPages::locks_future.exchange(false)) {
    system_call(SYS_munlockall);
  }
  // As in the kernel, a mapping that cannot be locked or filled is no failure.
  const u64 lazily = (flags & MCL_ONFAULT) != 0 ? MLOCK_ONFAULT : 0;
  for_each_program_mapping(
      [&](u64 start, u64 size) { system_call(SYS_mlock2, start, size, lazily); });
  return 0;
}

}  // namespace privbox::jit
