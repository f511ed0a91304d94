// SPDX-License-Identifier: MIT
// Guesses the targets of a switch or a computed goto. A wrong guess wastes translation and a
// missed one costs a side exit; neither changes what the program does.
#pragma once

#include "code_source.hpp"
#include "decode.hpp"

namespace privbox::jit {

class JumpTables {
 public:
  // Call with each instruction, in the order of decoding.
  void observe(const Instruction& instruction, const Decoder& decoder) {
    const Address& address = instruction.address;
    const ZydisMnemonic mnemonic = decoder.details().mnemonic;
    if (instruction.flags_written != 0)
      sum_ = mnemonic == ZYDIS_MNEMONIC_ADD ? instruction.writes : 0;
    if (instruction.kind == Kind::lea && instruction.has_absolute_memory()) {
      constants_[instruction.fields.reg] = instruction.absolute;
    } else if (mnemonic == ZYDIS_MNEMONIC_CMP &&
               decoder.operand(1).type == ZYDIS_OPERAND_TYPE_IMMEDIATE) {
      bound_ = decoder.operand(1).imm.value.u + 1;
      bound_pc_ = instruction.pc;
    } else if (instruction.has_memory && address.index != no_reg) {
      const bool offsets = mnemonic == ZYDIS_MNEMONIC_MOVSXD && address.shift == 2;
      const bool pointers =
          (mnemonic == ZYDIS_MNEMONIC_MOV || mnemonic == ZYDIS_MNEMONIC_JMP) && address.shift == 3;
      if (!offsets && !pointers) return;
      table_ = constants_[address.base] + address.displacement;
      table_pc_ = instruction.pc;
      relative_ = offsets;
    }
  }

  // The flags are those of adding up the jump's target, and so of no use to the code there.
  bool spoils_flags(const Instruction& jump) const {
    return relative_ && !jump.has_memory && sum_ == bit(jump.reg);
  }

  template <class Visit>
  void for_each_target(const Instruction& jump, CodeSource& source, Visit visit) {
    if (jump.pc - table_pc_ > kNearby || table_ == visited_) return;
    visited_ = table_;
    const bool bounded = table_pc_ - bound_pc_ <= kNearby && bound_ <= kMaxCases;
    // Past its end, a table of offsets yields addresses that look right and are not.
    if (relative_ && !bounded) return;
    const u64 size = relative_ ? 4 : 8;
    const Range code = source.code_at(jump.pc);
    for (u64 index = 0; index < (bounded ? bound_ : 256); ++index) {
      const u64 cell = table_ + index * size;
      if (!source.is_constant(cell, size)) return;
      const u64 target = relative_ ? table_ + peek<i32>(cell) : peek<u64>(cell);
      if (!code.contains(target)) return;
      visit(target);
    }
  }

 private:
  static constexpr u64 kNearby = 64;
  static constexpr u64 kMaxCases = 1024;

  std::array<u64, no_reg + 1> constants_{};
  u64 bound_ = 0;
  u64 bound_pc_ = 0;
  u64 table_ = 0;
  u64 table_pc_ = 0;
  u64 visited_ = 0;
  RegSet sum_ = 0;
  bool relative_ = false;
};

}  // namespace privbox::jit
