// SPDX-License-Identifier: MIT
// The fuzzers' oracle. It walks accepted code with Zydis and the worst register values that the
// invariant admits, and aborts if that reaches the kernel or unverified bytes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "../../../jit/common/verifier.hpp"
#include "../oracle.hpp"

using namespace privbox::trusted;

namespace privbox::testing {

class Witness {
 public:
  // `code` is the start of a box.
  Witness(std::span<const uint8_t> code, const uint8_t* labels) : code_(code), labels_(labels) {}

  void walk() {
    static const Disassembler zydis;
    Decoded d;
    bool goes_on = false;
    enter();
    for (at_ = 0; at_ < code_.size(); at_ += d.insn.length) {
      expect(zydis.decode(code_.subspan(at_), d), "an undefined instruction");
      expect((d.insn.attributes & ZYDIS_ATTRIB_IS_PRIVILEGED) == 0, "a privileged instruction");
      for (size_t i = 1; i < d.insn.length; ++i)
        expect(!is_label(at_ + i), "a label inside an instruction");
      check_label(d);
      if (is_label(at_)) {
        if (goes_on) leave();
        enter();
      } else if (at_ != 0 && !goes_on) {
        continue;  // nothing reaches it
      }
      expect(may_appear(d), "an instruction that is not on the allowlist");
      if (d.insn.meta.branch_type != ZYDIS_BRANCH_TYPE_NONE) {
        branch(d);
      } else {
        compute(d);
      }
      const auto name = d.insn.mnemonic;
      goes_on =
          name != ZYDIS_MNEMONIC_UD2 && name != ZYDIS_MNEMONIC_RET && name != ZYDIS_MNEMONIC_JMP;
    }
    expect(!goes_on, "no end");
  }

 private:
  static constexpr int64_t kKernel = -0x7f00'0000'0000;
  static constexpr int64_t kLowestSafe = -2 * PRIVBOX_REACH;
  static constexpr int64_t kBox = -0x7000'0000'0000;
  static constexpr std::array kAlwaysWrite = {
      ZYDIS_MNEMONIC_MOV, ZYDIS_MNEMONIC_LEA, ZYDIS_MNEMONIC_ADD,
      ZYDIS_MNEMONIC_OR,  ZYDIS_MNEMONIC_ADC, ZYDIS_MNEMONIC_SBB,
      ZYDIS_MNEMONIC_AND, ZYDIS_MNEMONIC_SUB, ZYDIS_MNEMONIC_XOR};
  static constexpr std::array<uint8_t, 7> kLanding = {0x48, 0x81, 0xcc, 0, 0x08, 0, 0};

  void expect(bool holds, const char* otherwise) const {
    if (holds) return;
    std::fprintf(stderr, "the verifier accepted %s at +%#zx\n", otherwise, at_);
    std::abort();
  }
  static bool misses_kernel(int64_t address) {
    return address >= -0x200000 || address < -(int64_t{1} << 56);
  }
  static bool names_rsp(const ZydisDecodedOperand& op) {
    if (op.type == ZYDIS_OPERAND_TYPE_MEMORY) return op.mem.base == ZYDIS_REGISTER_RSP;
    return op.type == ZYDIS_OPERAND_TYPE_REGISTER && general_register(op.reg.value) == 4;
  }
  [[nodiscard]] bool is_label(size_t at) const {
    return at < code_.size() && privbox_label_at(labels_, at) != PRIVBOX_LABEL_NONE;
  }
  [[nodiscard]] bool is_landing(size_t at) const {
    return at < code_.size() && code_.size() - at >= kLanding.size() &&
           std::equal(kLanding.begin(), kLanding.end(), &code_[at]);
  }
  // Slots, invokes and the calls of later images go by the label alone.
  void check_label(const Decoded& d) const {
    const privbox_label label = privbox_label_at(labels_, at_);
    expect(label != PRIVBOX_LABEL_ENTRY || d.insn.mnemonic == ZYDIS_MNEMONIC_ENDBR64,
           "an entry without endbr64");
    expect(label != PRIVBOX_LABEL_CALL || is_landing(at_), "a call's label without a landing");
  }
  void enter() {
    registers_.fill(kKernel);
    registers_[9] = registers_[10] = kLowestSafe;
  }
  void leave() const {
    expect(registers_[9] == kLowestSafe, "a write to r9");
    const auto raised = static_cast<uint64_t>(registers_[10]) - kLowestSafe;
    expect(raised < (uint64_t{1} << 63) - 2 * kLowestSafe, "an unsafe r10");
  }

  [[nodiscard]] uint64_t value(ZydisRegister name) const {
    const int number = general_register(name);
    return number < 0 ? 0 : registers_[number];
  }
  [[nodiscard]] int64_t address(const Decoded& d, const ZydisDecodedOperand& op) const {
    const uint64_t base = op.mem.base == ZYDIS_REGISTER_RIP
                              ? kBox + PRIVBOX_CODE + at_ + d.insn.length
                              : value(op.mem.base);
    return static_cast<int64_t>(base + value(op.mem.index) * op.mem.scale + op.mem.disp.value);
  }

  void branch(const Decoded& d) {
    const auto& op = d.storage[0];
    leave();
    if (op.type == ZYDIS_OPERAND_TYPE_IMMEDIATE) {
      const int64_t target = static_cast<int64_t>(at_ + d.insn.length) + op.imm.value.s;
      const bool calls = d.insn.mnemonic == ZYDIS_MNEMONIC_CALL;
      if (target != (calls ? PRIVBOX_GATE : PRIVBOX_LEAVE) - PRIVBOX_CODE) {
        expect(is_label(target), "a branch to no label");
        expect(!calls || is_landing(target), "a call that meets no landing");
      }
    } else if (d.insn.mnemonic != ZYDIS_MNEMONIC_RET) {
      expect(op.type == ZYDIS_OPERAND_TYPE_MEMORY && address(d, op) == kBox + int64_t{8} * 0xffff,
             "an indirect branch");
    }
    if (d.insn.meta.category != ZYDIS_CATEGORY_COND_BR) enter();
  }

  // The word of the box's code that an `and` reads, if it does.
  [[nodiscard]] std::optional<int64_t> own_word(const Decoded& d) const {
    const auto& from = d.storage[1];
    if (d.insn.mnemonic != ZYDIS_MNEMONIC_AND || from.type != ZYDIS_OPERAND_TYPE_MEMORY ||
        from.mem.base != ZYDIS_REGISTER_RIP) {
      return std::nullopt;
    }
    const auto at = static_cast<uint64_t>(address(d, from) - kBox - PRIVBOX_CODE);
    expect(at <= code_.size() - 8, "a read outside the code");
    int64_t word = 0;
    std::memcpy(&word, &code_[at], sizeof word);
    return word;
  }

  void access(const Decoded& d, const ZydisDecodedOperand& op) {
    if (own_word(d)) return;
    expect(misses_kernel(address(d, op)), "an access to the kernel");
    expect(op.mem.segment != ZYDIS_REGISTER_FS && op.mem.segment != ZYDIS_REGISTER_GS, "a segment");
    // Control goes on only if this does not fault, so take the lowest r10 for which it does not.
    const bool faults =
        d.insn.mnemonic == ZYDIS_MNEMONIC_MOV || d.insn.mnemonic == ZYDIS_MNEMONIC_CMP;
    const bool in_user_memory = address(d, op) >= 0;
    if (faults && !in_user_memory && op.mem.base == ZYDIS_REGISTER_R10 &&
        op.mem.index == ZYDIS_REGISTER_NONE) {
      registers_[10] = std::max(-op.mem.disp.value, kLowestSafe);
    }
  }

  [[nodiscard]] int64_t result(const Decoded& d) const {
    const auto& from = d.storage[1];
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_MOVZX && d.insn.operand_width == 32) return 0xffff;
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_MOV && d.insn.operand_width == 32 &&
        from.type == ZYDIS_OPERAND_TYPE_IMMEDIATE && from.imm.value.u == 63)
      return 63;
    // An index of 0 is the worst for a base at the low end. bsf and others may not write at all.
    const bool always_writes = d.storage[0].type == ZYDIS_OPERAND_TYPE_REGISTER &&
                               d.storage[0].size == 32 &&
                               std::ranges::count(kAlwaysWrite, d.insn.mnemonic) != 0;
    if (d.insn.operand_width != 64) return always_writes ? 0 : kKernel;
    if (const auto word = own_word(d))
      return static_cast<int64_t>(value(d.storage[0].reg.value)) & *word;
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_BTR && from.type == ZYDIS_OPERAND_TYPE_IMMEDIATE &&
        d.storage[0].type == ZYDIS_OPERAND_TYPE_REGISTER) {
      const uint64_t cleared = uint64_t{1} << from.imm.value.u % 64;
      return static_cast<int64_t>(value(d.storage[0].reg.value) & ~cleared);
    }
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_LEA) return address(d, from);
    const bool direct =
        from.type == ZYDIS_OPERAND_TYPE_REGISTER && general_register(from.reg.value) >= 0;
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_RORX && direct) {
      return static_cast<int64_t>(
          std::rotr(value(from.reg.value), static_cast<int>(d.storage[2].imm.value.u % 64)));
    }
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_SARX && direct)
      return static_cast<int64_t>(value(from.reg.value)) >> value(d.storage[2].reg.value) % 64;
    if (d.insn.mnemonic == ZYDIS_MNEMONIC_SHRX && direct)
      return static_cast<int64_t>(value(from.reg.value) >> value(d.storage[2].reg.value) % 64);
    if (d.insn.mnemonic != ZYDIS_MNEMONIC_MOV) return kKernel;
    if (from.type == ZYDIS_OPERAND_TYPE_IMMEDIATE) return from.imm.value.s;
    return direct ? static_cast<int64_t>(value(from.reg.value)) : kKernel;
  }

  void compute(const Decoded& d) {
    for (const auto& op : d.operands()) {
      const bool memory =
          op.type == ZYDIS_OPERAND_TYPE_MEMORY && op.mem.type != ZYDIS_MEMOP_TYPE_AGEN;
      if (memory && d.insn.mnemonic != ZYDIS_MNEMONIC_NOP) access(d, op);
      expect(!names_rsp(op) || is_landing(at_), "a use of rsp");
    }
    const int64_t written = d.insn.operand_count >= 2 ? result(d) : kKernel;
    for (const auto& op : d.operands()) {
      const int number =
          op.type == ZYDIS_OPERAND_TYPE_REGISTER ? general_register(op.reg.value) : -1;
      if (number < 0 || (op.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) == 0) continue;
      registers_[number] = written;
    }
  }

  std::span<const uint8_t> code_;
  const uint8_t* labels_;
  size_t at_ = 0;
  std::array<int64_t, 16> registers_{};
};

}  // namespace privbox::testing
