// SPDX-License-Identifier: MIT
// A buffer of a vault's code, with the sequences that docs/internals/vault-sandbox.md prescribes.
#pragma once

#include <initializer_list>

#include "../runtime/layout.h"
#include "instruction.hpp"

namespace privbox::vault {

using Code = std::vector<std::uint8_t>;
using Operand = ZydisEncoderOperand;

// Thrown for an instruction that no vault can hold.
struct Untranslatable {};

inline Operand reg(ZydisRegister name) {
  Operand operand{};
  operand.type = ZYDIS_OPERAND_TYPE_REGISTER;
  operand.reg.value = name;
  return operand;
}

inline Operand at(ZydisRegister base, std::int64_t displacement = 0, std::uint16_t size = 8) {
  Operand operand{};
  operand.type = ZYDIS_OPERAND_TYPE_MEMORY;
  operand.mem.base = base;
  operand.mem.displacement = displacement;
  operand.mem.size = size;
  return operand;
}

inline Operand immediate(std::int64_t value) {
  Operand operand{};
  operand.type = ZYDIS_OPERAND_TYPE_IMMEDIATE;
  operand.imm.s = value;
  return operand;
}

// The low `bits` of a general register: 16, 32 or 64.
inline ZydisRegister resized(ZydisRegister name, unsigned bits) {
  const auto kind = bits == 64   ? ZYDIS_REGCLASS_GPR64
                    : bits == 32 ? ZYDIS_REGCLASS_GPR32
                                 : ZYDIS_REGCLASS_GPR16;
  return ZydisRegisterEncode(kind, ZydisRegisterGetId(name));
}

inline Code encode(const ZydisEncoderRequest& request) {
  Code code(ZYDIS_MAX_INSTRUCTION_LENGTH);
  ZyanUSize size = code.size();
  if (ZYAN_FAILED(ZydisEncoderEncodeInstruction(&request, code.data(), &size))) {
    throw Untranslatable{};
  }
  code.resize(size);
  return code;
}

inline Code encode(ZydisMnemonic mnemonic, std::initializer_list<Operand> operands,
                   ZydisInstructionAttributes prefixes = 0) {
  ZydisEncoderRequest request{};
  request.machine_mode = ZYDIS_MACHINE_MODE_LONG_64;
  request.mnemonic = mnemonic;
  request.prefixes = prefixes;
  for (const Operand& operand : operands) request.operands[request.operand_count++] = operand;
  return encode(request);
}

class Assembler {
 public:
  Address here() const { return PRIVBOX_VAULT_CODE + code_.size(); }
  const Code& code() const { return code_; }

  void put(Bytes bytes) { code_.insert(code_.end(), bytes.begin(), bytes.end()); }
  void put(std::initializer_list<std::uint8_t> bytes) { code_.insert(code_.end(), bytes); }
  void put(ZydisMnemonic mnemonic, std::initializer_list<Operand> operands) {
    put(encode(mnemonic, operands));
  }
  void put32(std::uint64_t value) {
    put({0, 0, 0, 0});
    patch32(here() - 4, value);
  }
  void put_distance_to(Address target) { put32(target - (here() + 4)); }
  void patch32(Address place, std::uint64_t value) {
    std::memcpy(&code_.at(place - PRIVBOX_VAULT_CODE), &value, 4);
  }
  void rewind(Address to) { code_.resize(to - PRIVBOX_VAULT_CODE); }

  // A short forward branch, and its target.
  Address begin_skip(std::uint8_t opcode) {
    put({opcode, 0});
    return here();
  }
  void end_skip(Address from) { code_.at(from - 1 - PRIVBOX_VAULT_CODE) = here() - from; }

  void trap() { put({0x0f, 0x0b}); }

  void save(ZydisRegister name, vault_spill slot) { move_thread_word(0x89, name, slot); }
  void restore(ZydisRegister name, vault_spill slot) { move_thread_word(0x8b, name, slot); }
  void load_thread_pointer(ZydisRegister name) { move_thread_word(0x8b, name, 0); }

  // Keeps the flags.
  void advance(ZydisRegister name, std::int64_t distance) {
    put(ZYDIS_MNEMONIC_LEA, {reg(name), at(name, distance)});
  }

  // mov r11d, r11d; not r11; jmp gs:[r11*8]
  void dispatch() {
    put({0x45, 0x89, 0xdb, 0x49, 0xf7, 0xd3, 0x65, 0x42, 0xff, 0x24, 0xdd, 0, 0, 0, 0});
  }

 private:
  void move_thread_word(std::uint8_t opcode, ZydisRegister name, std::uint32_t offset) {
    const unsigned id = name - ZYDIS_REGISTER_RAX;
    put({0x64, static_cast<std::uint8_t>(0x48 | (id >> 3) << 2), opcode,
         static_cast<std::uint8_t>((id & 7) << 3 | 4), 0x25});
    put32(offset);
  }

  Code code_;
};

}  // namespace privbox::vault
