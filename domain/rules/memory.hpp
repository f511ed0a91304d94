// SPDX-License-Identifier: MIT
// A domain maps memory under its own key, and changes no mapping but its own.
#pragma once

#include <sys/statvfs.h>
#include <sys/vfs.h>

#include "code.hpp"
#include "descriptors.hpp"

namespace privbox::monitor {

inline bool is_page_range(u64 address, u64 size) {
  return address % kPage == 0 && address < kUserEnd && size < kUserEnd;
}

inline bool is_protection(u64 protection) {
  return (protection & ~u64{kReadWrite | PROT_EXEC}) == 0;
}

inline bool writes_and_runs(u64 protection) {
  return (protection & PROT_EXEC) != 0 && (protection & PROT_WRITE) != 0;
}

// What the kernel would check before it maps a file as code.
inline i64 check_code_file(int descriptor, u64 offset) {
  struct statfs system {};
  if (const i64 error = system_call(SYS_fstatfs, descriptor, &system)) return error;
  if ((system.f_flags & ST_NOEXEC) != 0) return -EPERM;
  return offset % kPage == 0 ? 0 : -EINVAL;
}

inline i64 rule_mmap(Call& call) {
  constexpr int kHarmless = MAP_SHARED_VALIDATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK |
                            MAP_DENYWRITE | MAP_EXECUTABLE | MAP_32BIT | MAP_FIXED_NOREPLACE;
  constexpr int kHints = MAP_POPULATE | MAP_NONBLOCK | MAP_LOCKED;
  const int key = call.domain().key;
  const u64 size = round_up(call[1], kPage);
  const int protection = call.integer(2);
  int flags = call.integer(3);
  const int descriptor = (flags & MAP_ANONYMOUS) != 0 ? -1 : call.integer(4);
  const bool placed = (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) != 0;
  const bool shared = (flags & MAP_SHARED) != 0;
  const bool code = (protection & PROT_EXEC) != 0;
  if (!is_protection(protection)) return -EINVAL;
  if (code && shared) return deny_shared_code(call.monitor.confinement);
  if ((flags & ~(kHarmless | kHints | MAP_FIXED)) != 0 || call[1] >= kUserEnd) return -ENOMEM;
  if (placed && !is_page_range(call[0], size)) return -EINVAL;
  if (placed && call[0] < kLowestAddress) return -EPERM;
  if (descriptor < 0 && (flags & MAP_ANONYMOUS) == 0) return -EBADF;
  if (call.monitor.regions.is_stack_room(call[0], size + kPage)) return -EPERM;
  std::optional<Held> held;
  if (code && descriptor >= 0) {
    if (anchor.confines) held.emplace(call.monitor.confinement.holds, call.thread, descriptor);
    if (const i64 error = check_code_file(descriptor, call[5])) return error;
  }

  const Locked locked(call.monitor.lock);
  if (!call.monitor.regions.have_room()) return -ENOMEM;
  const bool replaces = (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED &&
                        call.monitor.regions.kinds_owned(key, call[0], call[0] + size) != 0;
  const bool asked_to_replace = (flags & MAP_FIXED_NOREPLACE) == 0;
  flags = (flags & kHarmless) | (placed && !replaces ? MAP_FIXED_NOREPLACE : 0);
  const i64 mapped =
      system_call(SYS_mmap, replaces ? 0 : call[0], size, PROT_NONE, flags, descriptor, call[5]);
  if (mapped < 0) return mapped == -EEXIST && asked_to_replace ? -EPERM : mapped;
  const u64 address = replaces ? call[0] : mapped;
  const int at_first = code ? PROT_READ | (protection & PROT_WRITE) : protection;
  i64 result = system_call(SYS_pkey_mprotect, mapped, size, at_first, key);
  if (result == 0 && replaces) {
    result = std::min<i64>(
        0, system_call(SYS_mremap, mapped, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address));
    if (result != 0) call.monitor.regions.lose(key, address, size);
  }
  if (result != 0) return system_call(SYS_munmap, mapped, size), result;
  Region::Kind kind = shared ? Region::shared : Region::plain;
  if (code) kind = writes_and_runs(protection) ? Region::written : Region::code;
  call.monitor.regions.record({address, address + size, key, kind});
  if (kind == Region::code) result = map_code(call, {address, address + size}, descriptor, call[5]);
  if (result != 0 && !replaces && system_call(SYS_munmap, address, size) == 0)
    call.monitor.regions.forget(address, address + size);
  return result != 0 ? result : static_cast<i64>(address);
}

inline i64 rule_library_mmap(Call& call) {
  Pins pins(call.monitor.descriptors, call.domain());
  return (call[3] & MAP_ANONYMOUS) != 0 || pins.add(call.integer(4)) ? rule_mmap(call) : -EBADF;
}

inline i64 rule_munmap(Call& call) {
  if (!is_page_range(call[0], call[1]) || call[1] == 0) return -EINVAL;
  const u64 stop = call[0] + round_up(call[1], kPage);
  const Locked locked(call.monitor.lock);
  if (!call.monitor.regions.have_room()) return -ENOMEM;
  i64 result = -EPERM;
  for (u64 at = call[0];
       at < stop && call.monitor.regions.from(at) != call.monitor.regions.end();) {
    const Region region = *call.monitor.regions.from(at);
    const u64 start = std::max(at, region.start);
    at = std::min(stop, region.end);
    if (start >= at || region.key != call.domain().key || region.kind == Region::fixed) continue;
    result = system_call(SYS_munmap, start, at - start);
    if (result != 0) break;
    call.monitor.regions.forget(start, at);
  }
  // To unmap a hole is no error.
  u8 resident = 0;
  return result == -EPERM && system_call(SYS_mincore, call[0], 1, &resident) == -ENOMEM ? 0
                                                                                        : result;
}

inline i64 rule_mprotect(Call& call) {
  if (!is_page_range(call[0], call[1])) return -EINVAL;
  if (call.number == SYS_pkey_mprotect && call.integer(3) != -1) return -EINVAL;
  if (!is_protection(call[2])) return -EINVAL;
  const int key = call.domain().key;
  const u64 size = round_up(call[1], kPage);
  if (size == 0) return 0;
  const Locked locked(call.monitor.lock);
  if (!call.monitor.regions.have_room()) return -ENOMEM;
  const u32 kinds = call.monitor.regions.kinds_owned(key, call[0], call[0] + size);
  if (kinds == 0) return -EPERM;
  Regions& regions = call.monitor.regions;
  const Range range{call[0], call[0] + size};
  if ((call[2] & PROT_EXEC) == 0) {
    const i64 result = system_call(SYS_pkey_mprotect, call[0], size, call[2], key);
    if (result == 0) regions.record_as_data(key, range.start, range.end);
    return result;
  }
  if ((kinds & kind_bit(Region::shared)) != 0) return deny_shared_code(call.monitor.confinement);
  if (writes_and_runs(call[2])) return open_for_writing(regions, range, key) ? 0 : -ENOMEM;
  Loaded loaded = load_code(regions, range, key, kInPlace);
  if (loaded.error == -ENOMEM && tag(call[0], size, PROT_READ, key))
    loaded = load_code(regions, range, key, kInPlace);
  if (loaded.error == 0) regions.record({range.start, range.end, key, Region::code});
  if (loaded.refused_at != 0) report_made_code(call.monitor.confinement);
  return loaded.error;
}

// Code stays where it is: moved, it would have new neighbours.
inline i64 rule_mremap(Call& call) {
  const int key = call.domain().key;
  const bool placed = (call[3] & MREMAP_FIXED) != 0;
  if (!is_page_range(call[0], call[1]) || !is_page_range(placed ? call[4] : 0, call[2]) ||
      call[1] == 0 || (call[3] & ~u64{MREMAP_MAYMOVE | MREMAP_FIXED}) != 0) {
    return -EINVAL;
  }
  const u64 size = round_up(call[1], kPage);
  const u64 new_size = round_up(call[2], kPage);
  const Locked locked(call.monitor.lock);
  if (!call.monitor.regions.have_room()) return -ENOMEM;
  const u32 kinds = call.monitor.regions.kinds_owned(key, call[0], call[0] + size);
  const bool shared = kinds == kind_bit(Region::shared);
  if (!shared && kinds != kind_bit(Region::plain)) return -EPERM;
  if (call.monitor.regions.is_stack_room(call[0], new_size)) return -ENOMEM;
  if (placed && call.monitor.regions.kinds_owned(key, call[4], call[4] + new_size) == 0)
    return -EPERM;
  const i64 moved = system_call(SYS_mremap, call[0], size, new_size, call[3], call[4]);
  if (moved < 0) {
    if (placed) call.monitor.regions.lose(key, call[4], new_size);
    if (placed && new_size < size)
      call.monitor.regions.lose(key, call[0] + new_size, size - new_size);
    return moved;
  }
  call.monitor.regions.forget(call[0], call[0] + size);
  call.monitor.regions.record(
      {word(moved), moved + new_size, key, shared ? Region::shared : Region::plain});
  return moved;
}

// Several kinds of advice discard pages, and none asks for the key.
inline i64 rule_madvise(Call& call) {
  switch (call.integer(2)) {
    case MADV_NORMAL:
    case MADV_RANDOM:
    case MADV_SEQUENTIAL:
    case MADV_WILLNEED:
    case MADV_DONTNEED:
    case MADV_FREE:
    case MADV_REMOVE:
    case MADV_HUGEPAGE:
    case MADV_NOHUGEPAGE:
    case MADV_DONTDUMP:
    case MADV_DODUMP:
    case MADV_WIPEONFORK:
    case MADV_KEEPONFORK:
    case MADV_COLD:
    case MADV_PAGEOUT:
    case MADV_POPULATE_READ:
    case MADV_POPULATE_WRITE: break;
    default: return -EINVAL;
  }
  if (!is_page_range(call[0], call[1])) return -EINVAL;
  if (call[1] == 0) return 0;
  const Locked locked(call.monitor.lock);
  const u32 kinds = call.monitor.regions.kinds_owned(call.domain().key, call[0], call[0] + call[1]);
  if (kinds == 0) return -EPERM;
  // Code is a copy, so what is discarded would not come back from its file.
  if ((kinds & kind_bit(Region::code)) != 0) return 0;
  return system_call(SYS_madvise, call[0], call[1], call[2]);
}

// The break is the host's. This answer makes malloc use mmap.
inline i64 rule_brk(Call&) { return 0; }

}  // namespace privbox::monitor
