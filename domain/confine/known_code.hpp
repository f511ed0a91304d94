// SPDX-License-Identifier: MIT
// What the first launcher finds out to spare the later ones a scan or a copy. It runs before any
// confined code, and only the monitor writes a launcher's arguments.
#pragma once

#include <gnu/libc-version.h>

#include "restrict.hpp"

namespace privbox::confine {

inline const link_map* own_libc() { return object_at(address_of(gnu_get_libc_version())); }

inline ScannedFile scan_own_libc() {
  ScannedFile found{};
  Error ignored;
  for_each_mapping(ignored, [&](const Mapping& mapping) {
    struct stat status {};
    // The inode shows that no upgrade has come between the loader and the stat.
    if (mapping.modes[2] != 'x' || object_at(mapping.start) != own_libc() ||
        stat(own_libc()->l_name, &status) != 0 || status.st_ino != mapping.file.inode) {
      return 0;
    }
    const u8* bytes = pointer_to<u8>(mapping.start);
    const u64 size = mapping.end - mapping.start;
    const Range code{mapping.offset, mapping.offset + size};
    found = {FileVersion::of(status), code, {code.start, code.start}};
    for (u64 at = find_unsafe(bytes, size); at < size; at = find_unsafe(bytes, size, at + 1)) {
      const Range pages = pages_around(code.start + at, code);
      found.unsafe = {found.unsafe.empty() ? pages.start : found.unsafe.start, pages.end};
    }
    return 0;
  });
  return found;
}

// If the path led to that file then and does now, it did when this launcher was loaded.
inline bool is_own_libc(const FileVersion& version) {
  struct stat status {};
  return stat(own_libc()->l_name, &status) == 0 && FileVersion::of(status) == version;
}

// With no_new_privs, such a process and its children can never write a file that only root may.
inline u64 time_if_unprivileged() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct sets[2] = {};
  uid_t users[3] = {};
  timespec now{};
  const bool has_powers =
      system_call(SYS_capget, &header, sets) != 0 || (sets[0].permitted | sets[1].permitted) != 0 ||
      getresuid(users, users + 1, users + 2) != 0 || std::ranges::count(users, 0U) != 0;
  // The clock of files' times.
  if (has_powers || clock_gettime(CLOCK_REALTIME_COARSE, &now) != 0) return 0;
  return word(now.tv_sec) * 1000000000 + word(now.tv_nsec);
}

}  // namespace privbox::confine
