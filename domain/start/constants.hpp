// SPDX-License-Identifier: MIT
// Lets domains read the program's code and constants, less the one secret among them.
#pragma once

#include "../core/code/install.hpp"
#include "objects.hpp"

namespace privbox::monitor {

// Needs the lock. Points each `xor register, [rip + from]` in the code at a copy of that word.
inline bool move_operand(Regions& regions, Range code, u64 from, u64 to) {
  constexpr u64 kSize = 7;
  for (u64 at = code.start; at + kSize <= code.end; ++at) {
    const u8* bytes = pointer_to<u8>(at);
    if (bytes[1] != 0x33 || (bytes[0] & 0xf8) != 0x48 || (bytes[2] & 0xc7) != 0x05 ||
        at + kSize + peek<i32>(at + 3) != from) {
      continue;
    }
    const auto edit = [&](u8* copy, Stubs&) { return store32(copy + 3, to - (at + kSize)), true; };
    if (!patch(regions, at, kSize, 0, edit)) return false;
  }
  return true;
}

// Needs the lock. The loader keeps glibc's pointer guard among the constants that become public.
inline i64 hide_pointer_guard(Regions& regions, Error& error) {
  constexpr u64 kGuardInControlBlock = 0x30;
  const u64 guard = peek<u64>(address_of(__builtin_thread_pointer()) + kGuardInControlBlock);
  const Range code = HostSegment(_r_debug.r_brk).span;
  bool hidden = true;
  for_each_object([&](const HostObject& object) {
    if (!object.is_loader()) return;
    object.for_each(PT_GNU_RELRO, [&](const auto&, u64 start, u64 end) {
      for (u64 at = round_up(start, 8); hidden && at < page_of(end); at += 8) {
        if (peek<u64>(at) != guard) continue;
        const u64 copy = map_near(at);
        if (copy != 0) *pointer_to<u64>(copy) = guard;
        hidden = copy != 0 && move_operand(regions, code, at, copy) &&
                 tag(page_of(at), kPage, kReadWrite, 0);
        if (hidden) *pointer_to<u64>(at) = 0;
      }
    });
  });
  return hidden ? 0 : fail(error, Cause::out_of_memory, "there is no room for the pointer guard");
}

// Needs the lock. Code and constants become public. No domain can write any of it.
inline void publish_constants(Regions& regions) {
  const auto publish = [](u64 start, u64 end, int protection) {
    if (start < end) tag(start, end - start, protection, anchor.keys.constants);
  };
  for_each_object([&](const HostObject& object) {
    object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
      if ((header.p_flags & PF_W) != 0) return;
      const int protection = (header.p_flags & PF_X) != 0 ? PROT_READ | PROT_EXEC : PROT_READ;
      start = page_of(start);
      end = round_up(end, kPage);
      // These are the parts that withdraw_data has left unscanned.
      for (const Region* data = regions.from(start); data != regions.end() && data->start < end;
           ++data) {
        if (data->kind != Region::plain) continue;
        publish(start, data->start, protection);
        publish(std::max(start, data->start), std::min(end, data->end), PROT_READ);
        start = data->end;
      }
      publish(start, end, protection);
    });
    object.for_each(PT_GNU_RELRO, [&](const auto&, u64 start, u64 end) {
      publish(page_of(start), page_of(end), PROT_READ);
    });
  });
}

}  // namespace privbox::monitor
