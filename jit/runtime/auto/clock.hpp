// SPDX-License-Identifier: MIT
// The time, straight from the kernel. A program can replace clock_gettime with one that fakes the
// time, or that allocates, which the holder of the runtime's lock must not.
#pragma once

#include <sys/syscall.h>

#include <atomic>
#include <ctime>

#include "../../../base/symbols.hpp"
#include "../../common/types.hpp"

namespace privbox::jit {

using ClockReader = int(clockid_t, timespec*);

inline ClockReader* find_clock_reader() {
  if (const link_map* vdso = Object::at(getauxval(AT_SYSINFO_EHDR)).map) {
    if (const u64 function = Symbols(*vdso).function("__vdso_clock_gettime")) {
      return pointer_to<ClockReader>(function);
    }
  }
  return [](clockid_t clock, timespec* now) {
    return static_cast<int>(system_call(SYS_clock_gettime, clock, address_of(now)));
  };
}

inline i64 nanoseconds(clockid_t clock) {
  // A guarded static could be left half made by a fork or a signal.
  constinit static std::atomic<ClockReader*> reader = nullptr;
  if (reader.load(std::memory_order_relaxed) == nullptr) reader = find_clock_reader();
  timespec now{};
  reader.load(std::memory_order_relaxed)(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace privbox::jit
