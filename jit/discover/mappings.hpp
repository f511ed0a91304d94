// SPDX-License-Identifier: MIT
// Which system calls can change the code or the constants of a loaded object.
#pragma once

#include <sys/mman.h>
#include <sys/shm.h>

#include "code_source.hpp"

namespace privbox::jit {

struct SystemCall {
  i32 number;
  std::array<u64, 5> arguments;
};

// Asks the kernel, which reads a signal mask before it refuses the operation. At most a page.
inline bool can_read(u64 address, u64 size = 8) {
  const auto can_read_word = [](u64 word) {
    return word != 0 && system_call(SYS_rt_sigprocmask, ~u64{0}, word, 0, 8) != -EFAULT;
  };
  const u64 last = address + size - 8;
  return can_read_word(address) &&
         ((address + size - 1) / kPage == address / kPage || can_read_word(last));
}

// Where the object around `address` lies. Reads nothing of it.
inline Range object_range(u64 address) {
  dl_find_object found;
  if (_dl_find_object(pointer_to<void>(address), &found) != 0) return {};
  return {address_of(found.dlfo_map_start), address_of(found.dlfo_map_end)};
}

// Visits each range that may hold other code or constants after `call`. Needs no lock.
template <class Visit>
void for_each_distrusted(const SystemCall& call, Visit visit) {
  const auto check = [&](u64 start, u64 size, u64 protection = PROT_NONE) {
    const Range range{start, start + round_up(size, kPage)};
    if (range.end <= range.start) return;
    for (const u64 address : {range.start, range.end - kPage}) {
      // The loader still lists an object for a moment after it has unmapped it.
      const Range object = object_range(address);
      if (object.empty() || !can_read(object.start)) continue;
      if (Object::at(address).loses_trust(range, static_cast<int>(protection))) return visit(range);
    }
  };
  const auto [a, b, c, d, e] = call.arguments;
  switch (call.number) {
    case SYS_mprotect:
    case SYS_pkey_mprotect: check(a, b, c); break;
    case SYS_munmap: check(a, b); break;
    case SYS_mmap:
      if ((d & MAP_FIXED) != 0) check(a, b);
      break;
    case SYS_mremap:
      check(a, b);
      if ((d & MREMAP_FIXED) != 0) check(e, c);
      break;
    case SYS_shmat:
      if ((c & SHM_REMAP) != 0) check(b, object_range(b).end - b);
      break;
    default: break;
  }
}

}  // namespace privbox::jit
