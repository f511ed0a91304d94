// SPDX-License-Identifier: MIT
// The kernel knows one signal stack, the monitor's. Those of the host and the domains are records.
#pragma once

#include "../thread.hpp"

namespace privbox::monitor {

inline bool is_within(const stack_t& stack, u64 sp) {
  return sp - address_of(stack.ss_sp) - 1 < stack.ss_size;
}

inline bool is_on(const stack_t& stack, u64 sp) {
  return (stack.ss_flags & kAutoDisarm) == 0 && is_within(stack, sp);
}

inline stack_t real_signal_stack(const Thread& thread) {
  return {pointer_to<void>(thread.slot() + kSlotSignalStack), 0, kSignalStackSize};
}

inline stack_t described(stack_t stack, u64 sp) {
  if (is_on(stack, sp)) stack.ss_flags |= SS_ONSTACK;
  if (stack.ss_size == 0) stack.ss_flags |= SS_DISABLE;
  return stack;
}

inline i64 set_alternate(stack_t& own, const stack_t& wanted, u64 sp) {
  if (is_on(own, sp)) return -EPERM;
  const int mode = wanted.ss_flags & ~kAutoDisarm;
  if (mode != 0 && mode != SS_ONSTACK && mode != SS_DISABLE) return -EINVAL;
  if (mode != SS_DISABLE && wanted.ss_size < 2048) return -ENOMEM;
  own = mode == SS_DISABLE ? stack_t{} : wanted;
  own.ss_flags = wanted.ss_flags & kAutoDisarm;
  return 0;
}

}  // namespace privbox::monitor
