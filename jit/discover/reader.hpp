// SPDX-License-Identifier: MIT
// Decodes an instruction, and finds where it goes as far as the loaded objects tell.
#pragma once

#include "decode.hpp"
#include "restartable.hpp"

namespace privbox::jit {

class Reader {
 public:
  explicit Reader(CodeSource& source) : source_(source) {}

  Instruction read(u64 pc, u64 end) {
    Instruction instruction = decoder_.decode(pc, end);
    // Whatever the translator notes by address, it notes at one that it has relied on.
    source_.rely_on(pc, std::max<u64>(instruction.length, 1));
    if (instruction.length == 0) return instruction;
    if (starts_restartable_sequence(instruction)) instruction.stop(Exit::foreign);
    if (instruction.is_indirect() && instruction.has_fixed_memory()) read_slot(instruction);
    if (instruction.kind == Kind::call) instruction.target = past_linkage(instruction.target);
    return instruction;
  }

  const Decoder& decoder() const { return decoder_; }

 private:
  bool starts_restartable_sequence(const Instruction& instruction) {
    if (instruction.kind == Kind::lea && instruction.has_absolute_memory()) {
      return is_sequence_descriptor(instruction.absolute, instruction.pc, source_);
    }
    const ZydisDecodedOperand& source = decoder_.operand(1);
    return decoder_.details().mnemonic == ZYDIS_MNEMONIC_MOV &&
           source.type == ZYDIS_OPERAND_TYPE_IMMEDIATE &&
           is_sequence_descriptor(source.imm.value.u, instruction.pc, source_);
  }

  // What `slot` holds for good, or 0.
  u64 bound_target(u64 slot) {
    const u64 target = source_.is_constant(slot, 8) ? peek<u64>(slot) : 0;
    if (target != 0) source_.rely_on(slot, 8);
    return target;
  }

  void read_slot(Instruction& branch) {
    if (const u64 target = bound_target(branch.absolute)) {
      branch.make_direct(target);
    } else {
      branch.target = source_.guess_target(branch.pc, branch.absolute);
    }
  }

  // Where a call really goes, if `callee` is a PLT stub that is bound for good.
  u64 past_linkage(u64 callee) {
    constexpr u8 kBndPrefix = 0xf2;
    constexpr u16 kJumpThroughSlot = 0x25ff;
    if (!source_.code_at(callee).contains(callee, 11)) return callee;
    u64 pc = past_endbr64(callee);
    if (peek<u8>(pc) == kBndPrefix) ++pc;
    if (peek<u16>(pc) != kJumpThroughSlot) return callee;
    const u64 target = bound_target(pc + 6 + peek<i32>(pc + 2));
    if (target == 0) return callee;
    source_.rely_on(callee, pc + 6 - callee);
    return target;
  }

  CodeSource& source_;
  Decoder decoder_;
};

}  // namespace privbox::jit
