// SPDX-License-Identifier: MIT
// A lazily bound call reads its target from among the program's variables, which a domain cannot.
// The monitor makes that one jump for it. A program linked with -z now never needs this.
#pragma once

#include "../../base/symbols.hpp"
#include "run.hpp"

namespace privbox::monitor {

// The first definition is the loader's choice for the program. A library may have a scope of its
// own, so it gets none where that could matter.
inline u64 definition_for(const link_map& importer, u64 index) {
  const Symbols imports(importer);
  const std::string_view version = imports.version(index);
  const link_map* vdso = object_at(anchor.machine.vdso);
  u64 function = 0;
  for (const link_map* map = _r_debug.r_map; map != nullptr; map = map->l_next) {
    const Elf64_Sym* symbol =
        map != vdso ? Symbols(*map).find(imports.name(index), version) : nullptr;
    if (symbol == nullptr) continue;
    if (function != 0) return 0;
    function = Symbols(*map).address(*symbol);
    if (&importer == _r_debug.r_map || map == _r_debug.r_map || !version.empty()) break;
  }
  return function;
}

// The function that belongs in a slot of a PLT, or 0 if `slot` is none. Only the loader fills it.
inline u64 import_at(u64 ip, u64 slot) {
  const link_map* map = object_at(ip);
  const Elf64_Rela* import = map != nullptr ? Symbols(*map).import_for(slot) : nullptr;
  if (import == nullptr) return 0;
  const u64 type = ELF64_R_TYPE(import->r_info);
  if (type == R_X86_64_IRELATIVE) return peek<u64>(slot);
  if (type != R_X86_64_JUMP_SLOT) return 0;
  const bool bound = object_at(peek<u64>(slot)) != map;
  return bound ? peek<u64>(slot) : definition_for(*map, ELF64_R_SYM(import->r_info));
}

// Runs in the host, under the loader's lock.
inline i64 find_import(void* packet, void*) {
  const auto look = [](dl_phdr_info*, size_t, void* data) {
    auto* words = static_cast<u64*>(data);
    words[0] = import_at(words[0], words[1]);
    return 1;
  };
  dl_iterate_phdr(look, packet);
  return static_cast<i64>(*static_cast<u64*>(packet));
}

// Returns whether the fault was such a jump.
inline bool follow_import(Monitor& monitor, Thread& thread, Frame& frame, u64 slot) {
  u64& ip = frame.context.regs[REG_RIP];
  u8 code[7];
  if (frame.domain->program || !copy_in(thread, *frame.domain, code, ip, sizeof code)) return false;
  const u8* jump = code + (code[0] == 0xf2 ? 1 : 0);
  const u64 next = ip + (jump - code) + 6;
  if (jump[0] != 0xff || jump[1] != 0x25 || next + peek<i32>(address_of(jump + 2)) != slot) {
    return false;
  }
  u64 packet[] = {ip, slot};
  Frame host(monitor.domains.host(), 0);
  run_in(monitor, thread, host, address_of(&find_import), packet, sizeof packet);
  if (host.end != Frame::End::returned || host.value == 0) return false;
  ip = host.value;
  return true;
}

}  // namespace privbox::monitor
