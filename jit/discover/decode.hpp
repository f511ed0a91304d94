// SPDX-License-Identifier: MIT
// Turns bytes into an Instruction, and decides whether a box can run it.
#pragma once

#include <Zydis/Zydis.h>

#include <span>

#include "../common/hints.hpp"
#include "../common/verifier.hpp"
#include "instruction.hpp"
#include "reencode.hpp"
#include "system_calls.hpp"

namespace privbox::jit {

class Decoder {
 public:
  Decoder() {
    ZydisDecoderInit(&zydis_, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    // Linux has no MPX, so its instructions are nops.
    ZydisDecoderEnableMode(&zydis_, ZYDIS_DECODER_MODE_MPX, ZYAN_FALSE);
  }

  // Reads no byte at or past `end`. What does not decode is a `stop` of length 0.
  Instruction decode(u64 pc, u64 end) {
    out_ = Instruction{};
    out_.pc = pc;
    ZydisDecoderContext state;
    if (ZYAN_FAILED(ZydisDecoderDecodeInstruction(&zydis_, &state, out_.bytes(), end - pc, &in_)) ||
        ZYAN_FAILED(ZydisDecoderDecodeOperands(&zydis_, &state, &in_, operands_.data(),
                                               in_.operand_count))) {
      return out_;
    }
    out_.length = in_.length;
    translatable_ = true;
    read_layout();
    read_flags();
    for (const auto& operand : std::span(operands_.data(), in_.operand_count)) {
      if (operand.type == ZYDIS_OPERAND_TYPE_REGISTER) read_register(operand);
      if (operand.type == ZYDIS_OPERAND_TYPE_MEMORY) read_memory(operand);
    }
    out_.kind = classify();
    out_.ordinary_number = (out_.writes & bit(rax)) != 0 && sets_ordinary_number();
    return out_;
  }

  // Of the last instruction decoded.
  const ZydisDecodedInstruction& details() const { return in_; }
  const ZydisDecodedOperand& operand(std::size_t index) const { return operands_[index]; }

 private:
  static bool within(ZydisRegister reg, ZydisRegister first, ZydisRegister last) {
    return reg >= first && reg <= last;
  }

  static Reg general(ZydisRegister reg) {
    if (within(reg, ZYDIS_REGISTER_RAX, ZYDIS_REGISTER_R15)) return Reg(reg - ZYDIS_REGISTER_RAX);
    if (within(reg, ZYDIS_REGISTER_EAX, ZYDIS_REGISTER_R15D)) return Reg(reg - ZYDIS_REGISTER_EAX);
    if (within(reg, ZYDIS_REGISTER_AX, ZYDIS_REGISTER_R15W)) return Reg(reg - ZYDIS_REGISTER_AX);
    if (within(reg, ZYDIS_REGISTER_AL, ZYDIS_REGISTER_BL)) return Reg(reg - ZYDIS_REGISTER_AL);
    if (within(reg, ZYDIS_REGISTER_AH, ZYDIS_REGISTER_R15B)) return Reg(reg - ZYDIS_REGISTER_AH);
    return no_reg;
  }

  static u8 status_flags(u32 eflags) {
    return (eflags & 1) | (eflags >> 1 & 2) | (eflags >> 2 & 4) | (eflags >> 3 & 0x18) |
           (eflags >> 6 & 0x20);
  }

  bool has(ZydisInstructionAttributes attribute) const { return (in_.attributes & attribute) != 0; }

  void read_layout() {
    Layout& layout = out_.layout;
    layout.opcode_at = in_.raw.prefix_count;
    layout.modrm_at = has(ZYDIS_ATTRIB_HAS_MODRM) ? in_.raw.modrm.offset : 0;
    layout.immediate_at = in_.raw.imm[0].size != 0 ? in_.raw.imm[0].offset : in_.length;
    if (has(ZYDIS_ATTRIB_HAS_REX)) layout.rex = out_.bytes()[in_.raw.rex.offset];
    for (const auto& prefix : std::span(in_.raw.prefixes, in_.raw.prefix_count)) {
      if (prefix.type == ZYDIS_PREFIX_TYPE_IGNORED) continue;
      if (prefix.value == 0xf0) layout.lock = true;
      if (prefix.value == 0xf2 || prefix.value == 0xf3) layout.repeat = prefix.value;
      // Linkers pad TLS sequences with a 66 that REX.W overrides.
      const bool overridden = in_.raw.rex.W != 0 && prefix.type != ZYDIS_PREFIX_TYPE_MANDATORY;
      if (prefix.value == 0x66 && !overridden) layout.operand_size = true;
    }
    if (in_.encoding == ZYDIS_INSTRUCTION_ENCODING_VEX) {
      layout.encoding = in_.raw.vex.size == 2 ? Encoding::vex2 : Encoding::vex3;
    } else if (in_.encoding == ZYDIS_INSTRUCTION_ENCODING_EVEX) {
      layout.encoding = Encoding::evex;
    } else if (in_.encoding != ZYDIS_INSTRUCTION_ENCODING_LEGACY) {
      translatable_ = false;
    }
  }

  void read_flags() {
    const ZydisAccessedFlags* flags = in_.cpu_flags;
    if (flags == nullptr || in_.mnemonic == ZYDIS_MNEMONIC_SYSCALL) return;
    out_.flags_read = status_flags(flags->tested);
    // What the manual leaves undefined, some CPUs keep; compilers rely on neither.
    out_.flags_written =
        status_flags(flags->modified | flags->set_0 | flags->set_1 | flags->undefined);
    out_.may_keep_flags = may_keep_flags();
  }

  // A count of zero leaves the flags alone.
  bool may_keep_flags() const {
    switch (in_.meta.category) {
      case ZYDIS_CATEGORY_STRINGOP: return out_.layout.repeat != 0;
      case ZYDIS_CATEGORY_SHIFT:
      case ZYDIS_CATEGORY_ROTATE: {
        const ZydisDecodedOperand& count = operands_[in_.operand_count_visible - 1];
        return count.type != ZYDIS_OPERAND_TYPE_IMMEDIATE ||
               (count.imm.value.u & (in_.operand_width == 64 ? 63 : 31)) == 0;
      }
      default: return false;
    }
  }

  void read_register(const ZydisDecodedOperand& operand) {
    const Reg reg = general(operand.reg.value);
    if (reg == no_reg) return;
    if (within(operand.reg.value, ZYDIS_REGISTER_AH, ZYDIS_REGISTER_BH)) {
      out_.layout.high_byte = true;
    }
    const bool replaced = operand.actions == ZYDIS_OPERAND_ACTION_WRITE &&
                          operand.reg.value >= ZYDIS_REGISTER_EAX &&
                          in_.mnemonic != ZYDIS_MNEMONIC_BSF && in_.mnemonic != ZYDIS_MNEMONIC_BSR;
    if (!replaced) out_.reads |= bit(reg);
    if ((operand.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0) out_.writes |= bit(reg);
    switch (operand.encoding) {
      case ZYDIS_OPERAND_ENCODING_MODRM_REG: out_.fields.reg = reg; break;
      case ZYDIS_OPERAND_ENCODING_MODRM_RM:
      case ZYDIS_OPERAND_ENCODING_OPCODE: out_.fields.rm = reg; break;
      case ZYDIS_OPERAND_ENCODING_NDSNDD: out_.fields.vvvv = reg; break;
      default: break;
    }
  }

  void read_memory(const ZydisDecodedOperand& operand) {
    const auto& memory = operand.mem;
    const bool accessed = memory.type != ZYDIS_MEMOP_TYPE_AGEN;
    const bool in_fs = accessed && memory.segment == ZYDIS_REGISTER_FS;
    // The low half of a sum does not depend on the width of its terms.
    const bool exact = in_.address_width == 64 || (!accessed && in_.operand_width <= 32);
    if (!exact || (accessed && memory.segment == ZYDIS_REGISTER_GS)) {
      // A call's own push is never subject to its prefixes.
      if (memory.base != ZYDIS_REGISTER_RSP) translatable_ = false;
    }
    if (operand.encoding != ZYDIS_OPERAND_ENCODING_MODRM_RM) {
      if (in_fs || operand.visibility == ZYDIS_OPERAND_VISIBILITY_EXPLICIT) translatable_ = false;
      out_.reads |= bit(general(memory.base));
      return;
    }
    out_.has_memory = true;
    out_.thread_local_memory = in_fs;
    out_.address = {general(memory.base), general(memory.index),
                    static_cast<u8>(memory.scale > 1 ? __builtin_ctz(memory.scale) : 0),
                    static_cast<i32>(memory.disp.value)};
    if (out_.has_absolute_memory()) {
      const bool relative = memory.base != ZYDIS_REGISTER_NONE;
      out_.absolute = memory.disp.value + (relative ? out_.next() : 0);
      if (in_fs ? relative : accessed && out_.value < 0) translatable_ = false;
    }
    // The translator adds a small offset to these.
    const bool rebased = in_fs || out_.address.base == rsp;
    if (rebased && !fits_i32(memory.disp.value * 2)) translatable_ = false;
  }

  bool sets_ordinary_number() const {
    const ZydisDecodedOperand& source = operands_[1];
    if (in_.operand_width < 32) return false;
    if (in_.mnemonic == ZYDIS_MNEMONIC_MOV && source.type == ZYDIS_OPERAND_TYPE_IMMEDIATE) {
      return !is_native_system_call(source.imm.value.u);
    }
    return in_.mnemonic == ZYDIS_MNEMONIC_XOR && source.type == ZYDIS_OPERAND_TYPE_REGISTER &&
           source.reg.value == ZYDIS_REGISTER_EAX;
  }

  // A far call through r11, as a vault's caller makes. It comes back to the next instruction.
  bool is_privcall() const {
    return in_.mnemonic == ZYDIS_MNEMONIC_CALL && operands_[0].mem.base == ZYDIS_REGISTER_R11;
  }

  Kind classify() {
    if (in_.meta.branch_type == ZYDIS_BRANCH_TYPE_FAR)
      return is_privcall() ? Kind::step : Kind::stop;
    switch (in_.meta.category) {
      case ZYDIS_CATEGORY_CALL:
      case ZYDIS_CATEGORY_UNCOND_BR:
      case ZYDIS_CATEGORY_COND_BR:
      case ZYDIS_CATEGORY_RET: return classify_branch();
      case ZYDIS_CATEGORY_NOP:
      case ZYDIS_CATEGORY_WIDENOP: return classify_nop();
      default: break;
    }
    switch (in_.mnemonic) {
      case ZYDIS_MNEMONIC_ENDBR64:
      case ZYDIS_MNEMONIC_ENDBR32:
      // A process with a shadow stack is never boxed, and without one these do nothing.
      case ZYDIS_MNEMONIC_RDSSPD:
      case ZYDIS_MNEMONIC_RDSSPQ: return Kind::nop;
      case ZYDIS_MNEMONIC_UD0:
      case ZYDIS_MNEMONIC_UD1:
      case ZYDIS_MNEMONIC_UD2:
      case ZYDIS_MNEMONIC_HLT: return Kind::stop;
      case ZYDIS_MNEMONIC_SYSCALL: return in_.length == 2 ? Kind::system_call : Kind::step;
      default: return translatable_ ? classify_data() : Kind::step;
    }
  }

  Kind classify_nop() {
    const u8* bytes = out_.bytes();
    if (in_.length != 8 || bytes[0] != 0x0f || bytes[1] != 0x1f || bytes[2] != 0x84) {
      return Kind::nop;
    }
    switch (bytes[3]) {
      case kJumpIfBoxed: out_.target = out_.next() + out_.address.displacement; return Kind::jump;
      case kLeaveFinished: out_.exit = Exit::finished; return Kind::stop;
      case kLeaveOutside: out_.exit = Exit::outside; return Kind::stop;
      default: return Kind::nop;
    }
  }

  Kind classify_branch() {
    // Intel and AMD disagree on what a 66 prefix does to a branch.
    if (out_.layout.operand_size) return Kind::stop;
    const ZydisDecodedOperand& first = operands_[0];
    const bool direct = first.type == ZYDIS_OPERAND_TYPE_IMMEDIATE;
    if (direct && first.imm.is_relative != 0) out_.target = out_.next() + first.imm.value.s;
    switch (in_.mnemonic) {
      case ZYDIS_MNEMONIC_RET:
        out_.value = direct ? first.imm.value.s & 0xffff : 0;
        return out_.value < 0x4000 ? Kind::ret : Kind::stop;
      case ZYDIS_MNEMONIC_JMP: return direct ? Kind::jump : indirect(Kind::jump_indirect);
      case ZYDIS_MNEMONIC_CALL: return direct ? Kind::call : indirect(Kind::call_indirect);
      case ZYDIS_MNEMONIC_JRCXZ: return Kind::jump_if_rcx_zero;
      case ZYDIS_MNEMONIC_LOOP: return in_.address_width == 64 ? Kind::loop : Kind::step;
      default: break;
    }
    if (in_.meta.category == ZYDIS_CATEGORY_RET || !translatable_) return Kind::stop;
    out_.condition = in_.opcode & 15;
    const unsigned row = in_.opcode_map == ZYDIS_OPCODE_MAP_DEFAULT ? 0x70 : 0x80;
    return (in_.opcode & 0xf0) == row ? Kind::branch : Kind::step;
  }

  Kind indirect(Kind kind) {
    out_.reg = out_.fields.rm;
    return translatable_ ? kind : Kind::stop;
  }

  Kind classify_data() {
    const ZydisDecodedOperand& first = operands_[0];
    const bool wide = in_.operand_width == 64;
    switch (in_.mnemonic) {
      case ZYDIS_MNEMONIC_PUSH:
        out_.reg = out_.fields.rm;
        if (first.type == ZYDIS_OPERAND_TYPE_IMMEDIATE) out_.value = first.imm.value.s;
        if (first.type == ZYDIS_OPERAND_TYPE_REGISTER && out_.reg == no_reg) return Kind::step;
        return wide ? Kind::push : Kind::step;
      case ZYDIS_MNEMONIC_POP:
        out_.reg = out_.fields.rm;
        return wide && out_.reg != no_reg && out_.reg != rsp ? Kind::pop : Kind::step;
      case ZYDIS_MNEMONIC_LEAVE: return wide ? Kind::leave : Kind::step;
      case ZYDIS_MNEMONIC_XTEST: return cpu_has_transactions ? Kind::xtest : Kind::step;
      case ZYDIS_MNEMONIC_BT:
      case ZYDIS_MNEMONIC_BTC:
      case ZYDIS_MNEMONIC_BTR:
      case ZYDIS_MNEMONIC_BTS:
        if (!out_.has_memory || out_.fields.reg == no_reg) break;
        return out_.fields.reg != rsp ? Kind::bit_string : Kind::step;
      default: break;
    }
    const Encoded bare = reencode(out_, {}, at(rax));
    if (privbox_allowed_length(bare.bytes.data(), bare.length) != bare.length) return Kind::step;
    if (out_.layout.high_byte && ((out_.reads | out_.writes) & bit(rsp)) != 0) return Kind::step;
    if ((out_.writes & bit(rsp)) != 0 && !can_run_twice()) return Kind::step;
    if (in_.meta.category == ZYDIS_CATEGORY_STRINGOP) return Kind::string;
    out_.prefetch = in_.meta.category == ZYDIS_CATEGORY_PREFETCH;
    if (out_.layout.encoding == Encoding::legacy && out_.fields.rm != no_reg) find_memory_form();
    out_.narrows = writes_narrowly();
    return classify_allowed();
  }

  bool writes_narrowly() const {
    if (out_.layout.encoding != Encoding::legacy || out_.layout.repeat != 0) return false;
    if (in_.operand_width != 32) return false;
    const u8 opcode = in_.opcode;
    const bool is_listed = (opcode & 0xc1) == 1 || (opcode & 0xf5) == 0x81 || opcode == 0x8d;
    return in_.mnemonic == ZYDIS_MNEMONIC_MOVZX ||
           (in_.opcode_map == ZYDIS_OPCODE_MAP_DEFAULT && is_listed);
  }

  // A new rsp is checked once it is known. If it fails, the instruction runs again from its start.
  bool can_run_twice() const {
    const bool writes_memory = std::ranges::any_of(
        std::span(operands_.data(), in_.operand_count), [](const auto& operand) {
          return operand.type == ZYDIS_OPERAND_TYPE_MEMORY &&
                 (operand.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0;
        });
    return out_.writes == bit(rsp) && !writes_memory && (out_.flags_read & out_.flags_written) == 0;
  }

  void find_memory_form() {
    switch (in_.mnemonic) {
      case ZYDIS_MNEMONIC_MOVSX:
      case ZYDIS_MNEMONIC_MOVSXD:
      case ZYDIS_MNEMONIC_MOVZX:
      case ZYDIS_MNEMONIC_IMUL:
      case ZYDIS_MNEMONIC_CMP:
      case ZYDIS_MNEMONIC_TEST: out_.takes_memory = true; break;
      default: out_.takes_memory = in_.meta.category == ZYDIS_CATEGORY_CMOV;
    }
    // The eight ALU operations, and mov.
    out_.reversible = in_.opcode_map == ZYDIS_OPCODE_MAP_DEFAULT &&
                      ((in_.opcode & 0xc4) == 0 || (in_.opcode & 0xfc) == 0x88);
    out_.takes_memory |= out_.reversible;
  }

  Kind classify_allowed() {
    const Fields fields = out_.fields;
    const bool two_registers = fields.reg != no_reg && fields.rm != no_reg;
    switch (in_.mnemonic) {
      case ZYDIS_MNEMONIC_LEA: return Kind::lea;
      case ZYDIS_MNEMONIC_MOV:
        out_.plain_move = in_.opcode == 0x89 || in_.opcode == 0x8b || in_.opcode == 0xc7;
        if (!two_registers || in_.operand_width != 64) return Kind::plain;
        out_.reg = general(operands_[0].reg.value);
        return Kind::copy;
      case ZYDIS_MNEMONIC_XOR:
        if (two_registers && fields.reg == fields.rm && in_.operand_width >= 32) out_.reads = 0;
        return Kind::plain;
      case ZYDIS_MNEMONIC_ADD:
      case ZYDIS_MNEMONIC_SUB:
        if (fields.rm != rsp || two_registers || in_.operand_width != 64) return Kind::plain;
        out_.value = operands_[1].imm.value.s * (in_.mnemonic == ZYDIS_MNEMONIC_ADD ? 1 : -1);
        return Kind::adjust_stack;
      default: return Kind::plain;
    }
  }

  ZydisDecoder zydis_{};
  ZydisDecodedInstruction in_{};
  std::array<ZydisDecodedOperand, ZYDIS_MAX_OPERAND_COUNT> operands_{};
  Instruction out_;
  bool translatable_ = true;
};

}  // namespace privbox::jit
