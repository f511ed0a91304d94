// SPDX-License-Identifier: MIT
// No domain can read glibc's variables, yet even memcpy and write look at some. When such an
// instruction faults, it moves to a stub in which a domain reads a stand-in that tells no secret.
#pragma once

#include <optional>

#include "../../base/symbols.hpp"
#include "../core/box.hpp"
#include "../core/code/install.hpp"

namespace privbox::monitor {

struct StandIn {
  u64 value = 0;
  bool suits_host = false;  // the variable never changes
};

inline bool is_read_by(const link_map& libc, std::initializer_list<const char*> names,
                       u64 variable) {
  const Symbols symbols(libc);
  bool found = false;
  for (const char* name : names) {
    const Elf64_Sym* symbol = symbols.find(name);
    if (symbol == nullptr) continue;
    const u64 entry = symbols.address(*symbol);
    const Code code = HostSegment(entry).code();
    follow_flow(code, code.span, entry, [&](const Instruction& instruction) {
      found = found || instruction.relative_operand() == variable;
    });
  }
  return found;
}

inline std::optional<StandIn> choose_stand_in(const link_map& libc, u64 variable) {
  // Which string functions suit the CPU, and the sizes of its caches.
  const Elf64_Rela* import = Symbols(libc).import_for(variable);
  if ((import != nullptr && ELF64_R_TYPE(import->r_info) == R_X86_64_IRELATIVE) ||
      is_read_by(libc, {"memmove", "memset"}, variable)) {
    return StandIn{peek<u64>(variable), true};
  }
  if (is_read_by(libc, {"__libc_current_sigrtmin", "__libc_current_sigrtmax"}, variable))
    return StandIn{peek<u32>(variable)};
  // As before glibc has set it. So there may be other threads, and getrandom asks the kernel.
  if (HostSegment(variable).zeros.contains(variable)) return StandIn{};
  return std::nullopt;
}

// Changes neither a register nor a flag.
inline void write_stand_in(Stub& out, const Instruction& instruction, StandIn stand_in) {
  const auto run_with = [&](u64 operand) {
    u8* copy = out.bytes(pointer_to<u8>(instruction.span.start), instruction.length);
    out.relative(copy + instruction.raw.disp.offset, operand);
    out.jump(instruction.span.end);
  };
  constexpr u64 kLongestCode = 128;
  const u64 place = round_up(out.here() + kLongestCode, 16);
  if (!stand_in.suits_host) {
    // pop rdx; pop rcx; pop rax; lea rsp, [rsp+128]
    constexpr u8 kRestore[] = {0x5a, 0x59, 0x58, 0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0};
    // Only the host is boxed, and RDPKRU would leave the box.
    constexpr u8 kJumpIfBoxed[8] = {0x0f, 0x1f, 0x84, kBoxedJumpMark};
    u8* const if_boxed = out.bytes(kJumpIfBoxed, sizeof kJumpIfBoxed) + 4;
    out.bytes({0x48, 0x8d, 0x64, 0x24, 0x80, 0x50, 0x51, 0x52});  // the reverse
    out.bytes({0xb9, 0, 0, 0, 0, 0x0f, 0x01, 0xee});              // mov ecx, 0; rdpkru
    // Only a domain has bit 0. Doubled seven times by LEA, it is all that is left in a byte.
    for (int doubling = 0; doubling < 7; ++doubling) out.bytes({0x8d, 0x04, 0x00});
    out.bytes({0x88, 0xc1, 0xe3, 0x02, 0xeb});  // mov cl, al; jrcxz +2; jmp
    out.bytes({static_cast<u8>(sizeof kRestore + instruction.length + 5)});
    out.bytes(kRestore, sizeof kRestore);
    store32(if_boxed, out.here() - address_of(if_boxed + 4));
    run_with(instruction.relative_operand());
    out.bytes(kRestore, sizeof kRestore);
  }
  run_with(place);
  while (out.here() < place) out.bytes({0xcc});
  const u64 widest[2] = {stand_in.value, 0};
  out.bytes(widest, sizeof widest);
}

// Returns whether the instruction at `ip`, which has failed to read `variable`, can run again.
inline bool give_stand_in(Lock& lock, Regions& regions, u64 ip, u64 variable) {
  const link_map* libc = object_at(anchor.restorer);
  if (object_at(ip) != libc || object_at(variable) != libc) return false;
  const Locked locked(lock);
  if (peek<u8>(ip) == 0xe9) return true;  // another thread was first
  // The domain chose `ip`, and the host runs this code too.
  const HostSegment segment(ip);
  Instruction instruction;
  if (!instruction.sweep(segment.code(), Functions(segment).around(ip).start, ip) ||
      instruction.span.start != ip || instruction.relative_operand() != variable ||
      instruction.encoding != ZYDIS_INSTRUCTION_ENCODING_LEGACY ||
      instruction.meta.category == ZYDIS_CATEGORY_CALL) {
    return false;
  }
  const std::optional<StandIn> stand_in = choose_stand_in(*libc, variable);
  const auto write = [&](Stub& out) { write_stand_in(out, instruction, *stand_in); };
  const auto patch = [&] {
    return divert(regions, {ip, ip + kJumpSize}, anchor.keys.constants, write) ? 0 : -1;
  };
  return stand_in && regions.have_room() && patch_beside_box(patch) == 0;
}

}  // namespace privbox::monitor
