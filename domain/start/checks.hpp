// SPDX-License-Identifier: MIT
// What the process must be like, before anything is changed.
#pragma once

#include <sys/personality.h>

#include "../loop/answers.hpp"
#include "../protocol/machine.hpp"

namespace privbox::monitor {

inline i64 check_process(Error& error) {
  constexpr int kGetPermittedState = 0x1022;
  constexpr u64 kTiles = u64{1} << 18;
  u64 shadow_stack = 0;
  asm volatile("rdsspq %0" : "+r"(shadow_stack));
  u64 state = 0;
  system_call(SYS_arch_prctl, kGetPermittedState, &state);
  Action action;
  system_call(SYS_rt_sigaction, SIGSYS, 0, &action, sizeof action.mask);
  u64 mark = 0;
  if (action.handler > kPage) read_memory(&mark, action.handler - sizeof mark, sizeof mark);
  if (mark == kMagic) return unsupported(error, "another copy of Privbox runs the domains here");
  // 32-bit code could reach the gates there, and would read them differently.
  if (address_of(label::start) >> 32 == 0) {
    return unsupported(error, "domains need a position-independent program. Link it with -pie");
  }
  if (shadow_stack != 0 || (state & kTiles) != 0) {
    return unsupported(error, "domains cannot be used together with a shadow stack or AMX");
  }
  if ((system_call(SYS_personality, 0xffffffff) & READ_IMPLIES_EXEC) != 0) {
    return unsupported(error, "this process makes all readable memory executable");
  }
  if (!read_memory(&mark, address_of(&state), sizeof mark)) {
    return unsupported(error, "domains need process_vm_readv, which is forbidden here");
  }
  return 0;
}

}  // namespace privbox::monitor
