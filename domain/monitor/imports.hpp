// SPDX-License-Identifier: MIT
// A lazily bound call reads its target from among the program's variables, which a domain cannot.
// The monitor makes that one jump for it. A program linked with -z now never needs this.
#pragma once

#include "../../jit/discover/imports.hpp"
#include "access.hpp"

namespace privbox::monitor {

// The function that belongs in a slot of a PLT, or 0 if `slot` is none.
inline u64 import_at(u64 ip, u64 slot) {
  const jit::Object object = jit::Object::at(ip);
  if (object.map == nullptr) return 0;
  u64 table = 0;
  for (const Elf64_Dyn* entry = object.map->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_PLTGOT) table = entry->d_un.d_ptr;
  }
  // Slots and relocations are in the same order, after three reserved slots.
  const u64 index = (slot - table) / 8 - 3;
  if (index >= u64{1} << 31) return 0;
  const std::string_view name = jit::DynamicSection(*object.map).import_name(index, slot);
  if (name.empty()) return 0;
  if (jit::Object::at(peek<u64>(slot)).map != object.map) return peek<u64>(slot);
  for (const link_map* map = _r_debug.r_map; map != nullptr; map = map->l_next) {
    const bool is_vdso = map->l_name[0] == 'l';
    const u64 function = is_vdso ? 0 : jit::DynamicSection(*map).function(name);
    if (function != 0) return function;
  }
  return 0;
}

// Runs in the host, under the loader's lock.
inline i64 find_import(void* packet, void*) {
  const auto look = [](dl_phdr_info*, size_t, void* data) {
    auto* words = static_cast<u64*>(data);
    const u64 function = import_at(words[0], words[1]);
    words[0] = function;
    // As the lazy binder would, so that the next look is short.
    if (function != 0) *pointer_to<u64>(words[1]) = function;
    return 1;
  };
  dl_iterate_phdr(look, packet);
  return static_cast<i64>(*static_cast<u64*>(packet));
}

// Returns whether the fault was such a jump.
inline bool follow_import(Thread& thread, Frame& frame, u64 slot) {
  u64& ip = frame.context.regs[REG_RIP];
  u8 code[7];
  if (frame.domain->program || !copy_in(thread, *frame.domain, code, ip, sizeof code)) return false;
  const u8* jump = code + (code[0] == 0xf2 ? 1 : 0);
  const u64 next = ip + (jump - code) + 6;
  if (jump[0] != 0xff || jump[1] != 0x25 || next + peek<i32>(address_of(jump + 2)) != slot) {
    return false;
  }
  u64 packet[] = {ip, slot};
  Frame host(the().host(), 0);
  run_in(thread, host, address_of(&find_import), packet, sizeof packet);
  if (host.end != Frame::End::returned || host.value == 0) return false;
  ip = host.value;
  return true;
}

}  // namespace privbox::monitor
