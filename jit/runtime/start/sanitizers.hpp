// SPDX-License-Identifier: MIT
// A sanitizer's interceptors run inside every call to libc, the runtime's too, and keep state about
// stacks and signals that a side exit would falsify.
#pragma once

#include "../../../base/system.hpp"
#include "../../common/hints.hpp"
#include "../../common/types.hpp"

namespace privbox::jit {

[[gnu::weak]] void address_sanitizer() asm("__asan_get_report_pc");
[[gnu::weak]] void thread_sanitizer() asm("__tsan_acquire");
[[gnu::weak]] void memory_sanitizer() asm("__msan_unpoison");

inline Failure check_sanitizers() {
  const char* name = nullptr;
  if (opaque(&address_sanitizer) != nullptr) name = "AddressSanitizer";
  if (opaque(&thread_sanitizer) != nullptr) name = "ThreadSanitizer";
  if (opaque(&memory_sanitizer) != nullptr) name = "MemorySanitizer";
  return name == nullptr ? Failure{} : fail(EOPNOTSUPP, "it is built with ", name);
}

}  // namespace privbox::jit
