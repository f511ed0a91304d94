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

  bool is_bound(u64 slot) { return source_.is_constant(slot, 8) && peek<u64>(slot) != 0; }

  void read_slot(Instruction& branch) {
    if (is_bound(branch.absolute)) {
      branch.make_direct(peek<u64>(branch.absolute));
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
    const u64 slot = pc + 6 + peek<i32>(pc + 2);
    return is_bound(slot) ? peek<u64>(slot) : callee;
  }

  CodeSource& source_;
  Decoder decoder_;
};

}  // namespace privbox::jit
