// SPDX-License-Identifier: MIT
// A box's twin is executable memory of the host's, which a domain can jump into. It must match the
// kernel's copy, so it is never rewritten: what could change keys does not become executable.
#pragma once

#include <gnu/libc-version.h>

#include "../../base/symbols.hpp"
#include "../core/box.hpp"
#include "host_signals.hpp"
#include "mappings.hpp"

namespace privbox::monitor {

// As find_unsafe, but passes over an XRSTOR that has its check, where 32-bit code cannot reach.
inline u64 find_unchecked(const u8* code, u64 size, u64 address, u64 at = 0) {
  const auto is_checked = [&](const u8* bytes) {
    return address >> 33 != 0 && size - at >= kStackXrstorSize + sizeof kXrstorCheck &&
           is_stack_xrstor(bytes) &&
           std::memcmp(bytes + kStackXrstorSize, kXrstorCheck, sizeof kXrstorCheck) == 0;
  };
  for (at = find_unsafe(code, size, at); at < size && is_checked(code + at);) {
    at = find_unsafe(code, size, at + 1);
  }
  return at;
}

// It ends with UD2, so no sequence starts in it and ends in what comes after it.
inline bool is_safe_for_twin(const u8* code, u64 size, u64 address) {
  return size == 0 || (size >= 2 && code[size - 2] == 0x0f && code[size - 1] == 0x0b &&
                       find_unchecked(code, size, address) == size);
}

inline bool is_twin(const Mapping& mapping) {
  const BoxServices* box = box_services;
  return box != nullptr && box->is_in_twin(mapping.start) && box->is_in_twin(mapping.end - 1);
}

// Each copy of the runtime points glibc's symbols at itself.
inline i64 check_box(Error& error) {
  const link_map* libc = object_at(address_of(&gnu_get_libc_version));
  const link_map* owner =
      libc != nullptr ? object_at(Symbols(*libc).function("pkey_mprotect")) : nullptr;
  if (!has_other_box && (owner == libc || owner == object_at(address_of(box_services.load()))))
    return 0;
  return fail(error, Cause::unsupported,
              "another copy of Privbox boxes this process, and the monitor cannot check its code. "
              "Do not use `privbox run`, and link Privbox only once");
}

// No thread runs what was translated before the host's code was patched.
inline void renew_box(const char* reason_to_end = nullptr) {
  const BoxServices* box = box_services;
  if (box == nullptr) return;
  box->drop_stale_code(reason_to_end);
  greet_other_threads();
}

// Needs the lock. For what the twin has now, and what it gets from now on.
inline i64 secure_twin(Error& error) {
  admits_code = &is_safe_for_twin;
  if (box_services == nullptr) return 0;
  patch_beside_box([] { return 1; });  // waits for code that is on its way in
  bool has_ended = false;
  return for_each_mapping(error, [&](const Mapping& mapping) -> i64 {
    if (mapping.modes[2] != 'x' || !is_twin(mapping)) return 0;
    const u8* code = pointer_to<u8>(mapping.start);
    const u64 size = mapping.end - mapping.start;
    for (u64 at = 0; (at = find_unchecked(code, size, mapping.start, at)) < size; ++at) {
      if (!std::exchange(has_ended, true))
        renew_box("the box has code that could change protection keys, which domains do not allow");
      if (protect_pages(page_of(mapping.start + at), kPage, PROT_READ) != 0)
        return fail(error, Cause::out_of_memory, "the process has too many mappings");
    }
    return 0;
  });
}

}  // namespace privbox::monitor
