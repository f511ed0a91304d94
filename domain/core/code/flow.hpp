// SPDX-License-Identifier: MIT
// Decodes code, and follows its direct branches.
#pragma once

#include <Zydis/Zydis.h>

#include <utility>

#include "../../../base/objects.hpp"
#include "../../protocol/system.hpp"

namespace privbox::monitor {

inline constexpr u64 kJumpSize = 5;

// Code that is to run in `span`, and can be read at `bytes`.
struct Code {
  Range span;
  const u8* bytes = nullptr;
};

class Instruction : public ZydisDecodedInstruction {
 public:
  Instruction() : ZydisDecodedInstruction{} {
    ZydisDecoderInit(&decoder_, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
  }

  bool decode(const Code& code, u64 address, ZydisDecodedOperand* operands = nullptr) {
    span.start = address;
    if (!code.span.contains(address)) return false;
    const u8* bytes = code.bytes + (address - code.span.start);
    const u64 size = code.span.end - address;
    if (!ZYAN_SUCCESS(operands != nullptr
                          ? ZydisDecoderDecodeFull(&decoder_, bytes, size, this, operands)
                          : ZydisDecoderDecodeInstruction(&decoder_, nullptr, bytes, size, this)))
      return false;
    span.end = address + length;
    return true;
  }

  // Decodes from `from` on, up to the instruction that holds `address`.
  bool sweep(const Code& code, u64 from, u64 address) {
    while (decode(code, from) && span.end <= address) from = span.end;
    return span.contains(address);
  }

  // These two are 0 if it has none.
  u64 branch_target() const {
    return raw.imm[0].is_relative != 0 ? span.end + raw.imm[0].value.s : 0;
  }
  u64 relative_operand() const {
    const bool relative = (attributes & ZYDIS_ATTRIB_IS_RELATIVE) != 0 && branch_target() == 0;
    return relative ? span.end + raw.disp.value : 0;
  }

  bool falls_through() const {
    return meta.category != ZYDIS_CATEGORY_UNCOND_BR && meta.category != ZYDIS_CATEGORY_RET &&
           mnemonic != ZYDIS_MNEMONIC_UD2 && mnemonic != ZYDIS_MNEMONIC_INT3 &&
           mnemonic != ZYDIS_MNEMONIC_HLT;
  }

  Range span;

 private:
  ZydisDecoder decoder_{};
};

// Visits each instruction in `within` that `entry` leads to, without entering calls.
template <class Visit>
void follow_flow(const Code& code, Range within, u64 entry, Visit visit) {
  const u64 scratch_size = within.size() * (sizeof(u64) + 1);
  const u64 scratch = map_keyed(scratch_size, 0);
  if (scratch == 0) return;
  u64* const waiting = pointer_to<u64>(scratch);
  bool* const seen = pointer_to<bool>(scratch + within.size() * sizeof(u64));
  u64 count = 0;
  const auto add = [&](u64 address) {
    if (within.contains(address) && !std::exchange(seen[address - within.start], true))
      waiting[count++] = address;
  };
  add(entry);
  for (Instruction instruction; count != 0;) {
    if (!instruction.decode(code, waiting[--count])) continue;
    visit(instruction);
    if (instruction.meta.category != ZYDIS_CATEGORY_CALL) add(instruction.branch_target());
    if (instruction.falls_through()) add(instruction.span.end);
  }
  system_call(SYS_munmap, scratch, scratch_size);
}

}  // namespace privbox::monitor
