// SPDX-License-Identifier: MIT
// The instructions that the translator adds, through Zydis's encoder, which allocates nothing.
#pragma once

#include <Zydis/Zydis.h>

#include <bit>
#include <span>

#include "../common/vector.hpp"
#include "../discover/instruction.hpp"

namespace privbox::jit::x86 {

struct Operand {
  enum Kind : u8 { absent, immediate, in_register, in_memory, through_fs };

  constexpr Operand() = default;
  template <class Integer>
  requires std::is_integral_v<Integer>
  constexpr Operand(Integer number) : value(static_cast<i64>(number)), kind(immediate) {}
  constexpr Operand(Reg reg, u32 bytes) : size(bytes), kind(in_register), base(reg) {}
  constexpr Operand(const Address& address, u32 bytes, Kind where = in_memory)
      : value(address.displacement),
        size(bytes),
        kind(where),
        base(address.base),
        index(address.index),
        shift(address.shift) {}

  constexpr Operand r32() const { return {base, 4}; }
  constexpr Operand r16() const { return {base, 2}; }

  i64 value = 0;
  u32 size = 0;  // wide, so that there is no padding to hash
  Kind kind = absent;
  Reg base = no_reg;
  Reg index = no_reg;
  u8 shift = 0;
};

inline constexpr Operand rax(jit::rax, 8), rcx(jit::rcx, 8), rdx(jit::rdx, 8), rsp(jit::rsp, 8),
    rsi(jit::rsi, 8), rdi(jit::rdi, 8), r8(jit::r8, 8), r9(jit::r9, 8), r10(jit::r10, 8),
    r11(jit::r11, 8);
inline constexpr Operand eax = rax.r32(), ecx = rcx.r32(), edx = rdx.r32(), esi = rsi.r32(),
                         edi = rdi.r32(), r10d = r10.r32(), r11d = r11.r32(), r11w = r11.r16();

class Assembler {
 public:
  explicit Assembler(std::span<u8> buffer) : buffer_(buffer), known_(kKnown) {}

  u32 offset() const { return size_; }
  // The buffer was too small, or there is no such instruction.
  bool has_failed() const { return has_failed_; }
  void fail() { has_failed_ = true; }

  [[gnu::noinline]] void embed(const void* bytes, u64 count) {
    if (count > buffer_.size() - size_) return fail();
    std::memcpy(buffer_.data() + size_, bytes, count);
    size_ += count;
  }
  template <class Integer>
  void embed(Integer value) {
    embed(&value, sizeof value);
  }

  void add(Operand to, Operand from) { write(ZYDIS_MNEMONIC_ADD, to, from); }
  void bt(Operand word, Operand bit) { write(ZYDIS_MNEMONIC_BT, word, bit); }
  void btr(Operand word, Operand bit) { write(ZYDIS_MNEMONIC_BTR, word, bit); }
  void bts(Operand word, Operand bit) { write(ZYDIS_MNEMONIC_BTS, word, bit); }
  void call(Operand target) { write(ZYDIS_MNEMONIC_CALL, target); }
  void cmp(Operand left, Operand right) { write(ZYDIS_MNEMONIC_CMP, left, right); }
  void dec(Operand word) { write(ZYDIS_MNEMONIC_DEC, word); }
  void fninit() { write(ZYDIS_MNEMONIC_FNINIT); }
  void inc(Operand word) { write(ZYDIS_MNEMONIC_INC, word); }
  void jmp(Operand target) { write(ZYDIS_MNEMONIC_JMP, target); }
  void lea(Operand to, Operand address) { write(ZYDIS_MNEMONIC_LEA, to, address); }
  void mov(Operand to, Operand from) { write(ZYDIS_MNEMONIC_MOV, to, from); }
  void movsx(Operand to, Operand from) { write(ZYDIS_MNEMONIC_MOVSX, to, from); }
  void movsxd(Operand to, Operand from) { write(ZYDIS_MNEMONIC_MOVSXD, to, from); }
  void movzx(Operand to, Operand from) { write(ZYDIS_MNEMONIC_MOVZX, to, from); }
  void nop() { write(ZYDIS_MNEMONIC_NOP); }
  void not_(Operand word) { write(ZYDIS_MNEMONIC_NOT, word); }
  void or_(Operand to, Operand from) { write(ZYDIS_MNEMONIC_OR, to, from); }
  void pext(Operand to, Operand from, Operand mask) { write(ZYDIS_MNEMONIC_PEXT, to, from, mask); }
  void pop(Operand to) { write(ZYDIS_MNEMONIC_POP, to); }
  void popfq() { write(ZYDIS_MNEMONIC_POPFQ); }
  void push(Operand from) { write(ZYDIS_MNEMONIC_PUSH, from); }
  void pushfq() { write(ZYDIS_MNEMONIC_PUSHFQ); }
  void ret() { write(ZYDIS_MNEMONIC_RET); }
  void rorx(Operand to, Operand from, Operand by) { write(ZYDIS_MNEMONIC_RORX, to, from, by); }
  void sarx(Operand to, Operand from, Operand by) { write(ZYDIS_MNEMONIC_SARX, to, from, by); }
  void shl(Operand word, Operand by) { write(ZYDIS_MNEMONIC_SHL, word, by); }
  void shrx(Operand to, Operand from, Operand by) { write(ZYDIS_MNEMONIC_SHRX, to, from, by); }
  void syscall() { write(ZYDIS_MNEMONIC_SYSCALL); }
  void test(Operand left, Operand right) { write(ZYDIS_MNEMONIC_TEST, left, right); }
  void xrstor64(Operand area) { write(ZYDIS_MNEMONIC_XRSTOR64, area); }
  void xsave64(Operand area) { write(ZYDIS_MNEMONIC_XSAVE64, area); }

 private:
  struct Request {
    u64 mnemonic;
    std::array<Operand, 3> operands;
  };
  using Words = std::array<u64, sizeof(Request) / sizeof(u64)>;

  // Zydis searches its tables for each instruction, and most of ours recur.
  struct Known {
    Words request;
    std::array<u8, ZYDIS_MAX_INSTRUCTION_LENGTH> bytes;
    u8 length;
  };
  static constexpr u32 kKnown = 256;

  [[gnu::noinline]] void write(ZydisMnemonic mnemonic, Operand first = {}, Operand second = {},
                               Operand third = {}) {
    const Request request{static_cast<u64>(mnemonic), {first, second, third}};
    const auto words = std::bit_cast<Words>(request);
    u64 hash = 0;
    for (const u64 word : words) hash = std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 24);
    Known& known = known_[hash % kKnown];
    if (known.request != words) {
      ZyanUSize length = known.bytes.size();
      const ZydisEncoderRequest asked = for_zydis(request);
      if (ZYAN_FAILED(ZydisEncoderEncodeInstruction(&asked, known.bytes.data(), &length))) {
        return fail();
      }
      known.request = words;
      known.length = length;
    }
    embed(known.bytes.data(), known.length);
  }

  static ZydisRegister for_zydis(Reg reg, u32 size) {
    if (reg == no_reg) return ZYDIS_REGISTER_NONE;
    const ZydisRegisterClass narrow = size == 4 ? ZYDIS_REGCLASS_GPR32 : ZYDIS_REGCLASS_GPR16;
    return ZydisRegisterEncode(size == 8 ? ZYDIS_REGCLASS_GPR64 : narrow, reg);
  }

  static ZydisEncoderRequest for_zydis(const Request& request) {
    ZydisEncoderRequest asked{};
    asked.machine_mode = ZYDIS_MACHINE_MODE_LONG_64;
    asked.mnemonic = static_cast<ZydisMnemonic>(request.mnemonic);
    for (const Operand& operand : request.operands) {
      if (operand.kind == Operand::absent) break;
      ZydisEncoderOperand& out = asked.operands[asked.operand_count++];
      if (operand.kind == Operand::immediate) {
        out.type = ZYDIS_OPERAND_TYPE_IMMEDIATE;
        // Zydis wants the value that sign extension gives.
        out.imm.s = request.operands[0].size == 4 ? static_cast<i32>(operand.value) : operand.value;
      } else if (operand.kind == Operand::in_register) {
        out.type = ZYDIS_OPERAND_TYPE_REGISTER;
        out.reg.value = for_zydis(operand.base, operand.size);
      } else {
        out.type = ZYDIS_OPERAND_TYPE_MEMORY;
        out.mem = {for_zydis(operand.base, 8), for_zydis(operand.index, 8),
                   static_cast<u8>(operand.index != no_reg ? 1 << operand.shift : 0), operand.value,
                   static_cast<u16>(operand.size)};
        if (operand.kind == Operand::through_fs) asked.prefixes = ZYDIS_ATTRIB_HAS_SEGMENT_FS;
      }
    }
    return asked;
  }

  std::span<u8> buffer_;
  u32 size_ = 0;
  bool has_failed_ = false;
  Vector<Known> known_;
};

}  // namespace privbox::jit::x86
