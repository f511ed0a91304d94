// SPDX-License-Identifier: MIT
// The image from which each thread in a domain gets its variables.
#pragma once

#include <cctype>
#include <clocale>

#include "../../base/box_and_domains.hpp"
#include "objects.hpp"

namespace privbox::monitor {

// The host's locale is among its variables, and the C locale is a constant. `control` is where the
// thread variables of a domain end.
inline void give_c_locale(u64 control) {
  const u64 distance = control - address_of(__builtin_thread_pointer());
  const auto copy = [distance](const void* variable) {
    *pointer_to<u64>(address_of(variable) + distance) = peek<u64>(address_of(variable));
  };
  const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  const locale_t before = uselocale(plain);
  copy(__ctype_b_loc());
  copy(__ctype_tolower_loc());
  copy(__ctype_toupper_loc());
  for_each_object([&](const HostObject& object) {
    if (!object.is_libc()) return;
    object.for_each(PT_TLS, [&](const Elf64_Phdr& header, u64, u64) {
      for (const u64& variable : std::span(pointer_to<u64>(object.tls), header.p_memsz / 8)) {
        if (variable == address_of(plain)) copy(&variable);
      }
    });
  });
  uselocale(before);
}

// A domain's threads start with the thread variables of a new thread of the program.
inline bool copy_thread_variables() {
  constexpr u64 kStaticReach = u64{16} << 20;
  const u64 control = address_of(__builtin_thread_pointer());
  u64 size = control - address_of(&runs_in_domain);
  for_each_object([&](const HostObject& object) {
    if (control - object.tls < kStaticReach) size = std::max(size, control - object.tls);
  });
  size = round_up(size, 64);
  const u64 image = map_keyed(size, anchor.keys.constants);
  if (image == 0) return false;
  for_each_object([&](const HostObject& object) {
    if (control - object.tls > size) return;
    object.for_each(PT_TLS, [&](const Elf64_Phdr& header, u64 start, u64) {
      std::memcpy(pointer_to<void>(image + size - (control - object.tls)), pointer_to<void>(start),
                  header.p_filesz);
    });
  });
  *pointer_to<bool>(image + size - (control - address_of(&runs_in_domain))) = true;
  give_c_locale(image + size);
  anchor.tls_image = image;
  anchor.tls_size = size;
  return true;
}

}  // namespace privbox::monitor
