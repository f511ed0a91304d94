// SPDX-License-Identifier: MIT
// The system calls that leave the box.
#pragma once

#include <sys/syscall.h>

#include <algorithm>
#include <array>

#include "region.hpp"

namespace privbox::jit {

// The first six make a thread that must not share this one's context, read the real stack, or move
// TLS. The others set a handler or can change code, as mmap can with MAP_FIXED.
inline constexpr std::array<i32, 12> kNativeSystemCalls = {
    SYS_clone,        SYS_clone3,   SYS_fork,          SYS_vfork,  SYS_rt_sigreturn, SYS_arch_prctl,
    SYS_rt_sigaction, SYS_mprotect, SYS_pkey_mprotect, SYS_munmap, SYS_mremap,       SYS_shmat};

// Has a bit for each of those and mmap, modulo 64. One test clears nearly all other calls.
inline constexpr u64 kSuspectSystemCalls = [] {
  u64 bits = u64{1} << SYS_mmap;
  for (const i32 call : kNativeSystemCalls) bits |= u64{1} << call % 64;
  return bits;
}();

inline bool is_native_system_call(u64 number) {
  if ((kSuspectSystemCalls >> number % 64 & 1) == 0) return false;
  const auto call = static_cast<i32>(number);
  return call == SYS_mmap || std::ranges::count(kNativeSystemCalls, call) != 0;
}

// Spares the test for those where the number was set just before, with no label in between.
inline void find_ordinary_system_calls(Region& region) {
  bool ordinary = false;
  for (const Run& run : region.runs) {
    for (u32 index = run.first; index < run.end; ++index) {
      Instruction& instruction = region.instructions[index];
      // The table may lead to the call itself, but only so as to restart it.
      const bool entered = instruction.may_leave() ? instruction.hot_entry : instruction.entry;
      if (instruction.jumped_to || entered || instruction.role != Role::none) ordinary = false;
      instruction.checked_call = !ordinary;
      if ((instruction.writes & bit(rax)) != 0 || instruction.is_call() ||
          instruction.may_leave()) {
        ordinary = instruction.ordinary_number;
      }
    }
  }
}

}  // namespace privbox::jit
