// SPDX-License-Identifier: MIT
// The calls that the patched kernel offers.
#pragma once

#include "../../../base/system.hpp"
#include "../../common/types.hpp"
#include "../../common/verifier.hpp"

namespace privbox::jit::kernel {

inline i64 call(int option, const void* argument) {
  return system_call(SYS_arch_prctl, option, address_of(argument));
}

inline Failure check_support() {
  if (call(kArchVersion, nullptr) > 0) return {};
  return fail(ENOSYS, "the running kernel has no Privbox support");
}

inline Failure create(u64 twin) {
  privbox_create_args arguments{PRIVBOX_ABI_VERSION, 0, twin, {}};
  const i64 result = call(kArchCreate, &arguments);
  if (result >= 0) return {};
  return fail(result, "the kernel refused a box: ", arguments.reason, " (", error_text(result),
              ")");
}

inline Failure load(const void* image, u64 size) {
  privbox_load_args arguments{address_of(image), size, 0, 0, {}};
  const i64 result = call(kArchLoad, &arguments);
  if (result >= 0) return {};
  return fail(result, "the kernel refused an image at +", Hex{arguments.offset}, ": ",
              arguments.reason, " (", error_text(result), ")");
}

// Fills an empty box with the code that the parent's had, and sets `end` to where that ends.
inline Failure inherit(u32& end) {
  privbox_load_args arguments{0, 0, 0, PRIVBOX_LOAD_INHERITED, {}};
  const i64 result = call(kArchLoad, &arguments);
  if (result > 0) end = result;
  // A kernel that does not know the flag has loaded nothing.
  if (result >= 0 || result == -EINVAL) return {};
  return fail(result, "the kernel refused the parent's code: ", arguments.reason, " (",
              error_text(result), ")");
}

inline u64 gate_calls() {
  privbox_counts counts{};
  call(kArchCounts, &counts);
  return counts.gate_calls;
}

}  // namespace privbox::jit::kernel
