// SPDX-License-Identifier: MIT
// Sends the host's system calls that could undo a domain to on_host_call. It patches glibc's code,
// and does not interpose on its symbols, because the calls that matter most have none: dlopen maps
// code by the loader's own mmap, signal() and pthread_cancel install handlers by an internal
// sigaction, and fclose and closedir close by an internal close.
#pragma once

#include "../../base/symbols.hpp"
#include "../core/code/install.hpp"
#include "call_sites.hpp"
#include "objects.hpp"

namespace privbox::monitor {

// glibc must have a place for each of the first so many in kHooked, and the loader for two.
inline constexpr u32 kNeededInLibc = 8;
inline constexpr u8 kMoveToEax = 0xb8;

constexpr bool takes_protection(i64 number) {
  return number == SYS_mmap || number == SYS_mprotect || number == SYS_pkey_mprotect;
}

// Afterwards ZF is set if the call is still to be made.
inline void call_hook(Stub& out, const char* entry = label::host_hook) {
  const u64 hook = address_of(entry);
  out.bytes({0x48, 0x8d, 0x64, 0x24, 0x80, 0x49, 0xbb});  // lea rsp, [rsp-128]; mov r11,
  out.bytes(&hook, sizeof hook);
  out.bytes({0x41, 0xff, 0xd3, 0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0});  // call r11; lea back
  out.bytes({0x85, 0xc9});                                               // test ecx, ecx
}

// Jumps five bytes on if eax is in kHooked.
inline void select_by_number(Stub& out) {
  u64 left = std::size(kHooked);
  for (const u32 number : kHooked) {
    out.bytes({0x3d});  // cmp eax, number; je
    out.bytes(&number, sizeof number);
    out.bytes({0x74, static_cast<u8>(--left * 7 + 5)});
  }
}

// Goes on at the SYSCALL. From five bytes on it asks the hook first, which may make the call
// itself.
inline void finish_hook(Stub& out, Range call, const char* entry) {
  out.jump(call.start);
  call_hook(out, entry);
  out.bytes({0x75, 0x05});  // jnz +5
  out.jump(call.start);
  out.jump(call.end);
}

// Needs the lock. `site` is an instruction of five bytes before a SYSCALL. `select` writes the code
// that jumps five bytes on if the hook is wanted.
template <class Select>
bool hook_site(Regions& regions, u64 site, Select select) {
  return divert(regions, {site, site + 5}, 0, [&](Stub& out) {
    out.bytes(pointer_to<u8>(site), 5);
    select(out);
    finish_hook(out, {site + 5, site + 7}, label::host_hook);
  });
}

// Needs the lock. Hooks each `mov eax, number; syscall`. Returns a bit for each kind that it found.
inline u32 hook_calls(Regions& regions, u64 start, u64 end) {
  const auto number_at = [](const u8* call) { return peek<u32>(address_of(call - 4)); };
  const auto wanted = [&](const u8* call) {
    return call[-5] == kMoveToEax && is_hooked(number_at(call));
  };
  u32 found = 0;
  const u8* code = pointer_to<u8>(start);
  for (u64 at = 5; (at = find_opcode(code, end - start, at, 5, 5, 2, wanted)) < end - start;
       at += 2) {
    const u32 number = number_at(code + at);
    found |= 1U << hooked_kind(number);
    const auto select = [number](Stub& out) {
      if (!takes_protection(number)) return out.bytes({0xeb, 0x05});  // jmp +5
      out.bytes({0xf6, 0xc2, PROT_EXEC, 0x75, 0x05});                 // test dl, PROT_EXEC; jnz +5
    };
    if (!hook_site(regions, start + at - 5, select)) return 0;
  }
  return found;
}

// Visits the instructions of one of glibc's functions.
template <class Visit>
void for_each_step(const char* name, Visit visit) {
  const Symbols symbols(*object_at(anchor.restorer));
  const Elf64_Sym* symbol = symbols.find(name);
  if (symbol == nullptr) return;
  const u64 entry = symbols.address(*symbol);
  const Code code{{entry, entry + symbol->st_size}, pointer_to<u8>(entry)};
  Instruction instruction;
  for (u64 at = entry; instruction.decode(code, at); at = instruction.span.end) visit(instruction);
}

// Needs the lock. In syscall(), the number is a variable. A box's runtime may have pointed that
// symbol at a function of its own, so this goes by the code.
inline bool hook_any_call(Regions& regions) {
  // mov r8, r9; mov r9, [rsp+8]; syscall
  constexpr u8 kEnding[] = {0x4d, 0x89, 0xc8, 0x4c, 0x8b, 0x4c, 0x24, 0x08, 0x0f, 0x05};
  constexpr u64 kBefore = sizeof kEnding - 2;
  const auto is_ending = [&](const u8* call) {
    return std::memcmp(call - kBefore, kEnding, sizeof kEnding) == 0;
  };
  const Code code = HostSegment(anchor.restorer).code();
  const u64 size = code.span.size();
  bool hooked = false;
  for (u64 at = kBefore; (at = find_opcode(code.bytes, size, at, 5, 5, 2, is_ending)) < size;
       at += 2) {
    hooked = hook_site(regions, code.span.start + at - 5, select_by_number);
    if (!hooked) break;
  }
  return hooked;
}

// Needs the lock. Since glibc 2.41, close() calls a function that makes any call which can be
// cancelled. The hook goes between the two.
inline bool hook_close(Regions& regions) {
  bool makes_it_itself = false;
  u64 site = 0;
  u64 callee = 0;
  for_each_step("close", [&](const Instruction& instruction) {
    makes_it_itself = makes_it_itself || instruction.mnemonic == ZYDIS_MNEMONIC_SYSCALL;
    if (instruction.meta.category != ZYDIS_CATEGORY_CALL || site != 0) return;
    site = instruction.span.start;
    callee = instruction.branch_target();
  });
  const auto write = [callee](Stub& out) {
    out.bytes({kMoveToEax, SYS_close, 0, 0, 0});
    call_hook(out);
    out.bytes({0x74, 0x01, 0xc3});  // jz +1; ret
    out.jump(callee);
  };
  return makes_it_itself ||
         (callee != 0 && divert(regions, {site, site + kJumpSize}, 0, write, kCallOpcode));
}

// Needs the lock.
inline i64 hook_glibc(Regions& regions, Error& error) {
  u32 in_libc = 0;
  u32 in_loader = 0;
  for_each_object([&](const HostObject& object) {
    if (!object.is_libc() && !object.is_loader()) return;
    object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
      if ((header.p_flags & PF_X) == 0) return;
      (object.is_libc() ? in_libc : in_loader) |= hook_calls(regions, start, end);
    });
  });
  const auto has_first = [](u32 found, u32 count) { return (~found & ((1U << count) - 1)) == 0; };
  if (has_first(in_libc, kNeededInLibc) && has_first(in_loader, 2) && hook_any_call(regions) &&
      hook_close(regions)) {
    return 0;
  }
  return fail(error, Cause::unsupported,
              "this C library maps memory, sets handlers or closes files in a way that the "
              "monitor does not know. Domains need a dynamically linked glibc");
}

}  // namespace privbox::monitor
