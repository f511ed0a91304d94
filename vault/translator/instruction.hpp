// SPDX-License-Identifier: MIT
// One decoded instruction of the linked program.
#pragma once

#include <Zydis/Zydis.h>

#include <array>
#include <optional>

#include "elf_file.hpp"

namespace privbox::vault {

class Instruction {
 public:
  static std::optional<Instruction> decode(Bytes bytes, Address address) {
    static const ZydisDecoder decoder = make_decoder();
    Instruction out;
    if (ZYAN_FAILED(ZydisDecoderDecodeFull(&decoder, bytes.data(), bytes.size(), &out.details,
                                           out.all_operands_.data()))) {
      return std::nullopt;
    }
    out.address = address;
    out.bytes = bytes.first(out.details.length);
    return out;
  }

  Address next() const { return address + bytes.size(); }
  ZydisMnemonic mnemonic() const { return details.mnemonic; }
  ZydisInstructionCategory category() const { return details.meta.category; }
  bool has(ZydisInstructionAttributes attributes) const {
    return (details.attributes & attributes) != 0;
  }

  // With the hidden ones.
  std::span<const ZydisDecodedOperand> operands() const {
    return {all_operands_.data(), details.operand_count};
  }

  // The operand that ModRM places in memory, if any.
  const ZydisDecodedOperand* memory() const {
    for (const auto& operand : operands()) {
      if (operand.type == ZYDIS_OPERAND_TYPE_MEMORY &&
          operand.encoding == ZYDIS_OPERAND_ENCODING_MODRM_RM) {
        return &operand;
      }
    }
    return nullptr;
  }

  std::optional<Address> relative_address() const {
    const ZydisDecodedOperand* operand = memory();
    if (operand == nullptr || operand->mem.base != ZYDIS_REGISTER_RIP) return std::nullopt;
    return next() + operand->mem.disp.value;
  }

  std::optional<Address> direct_target() const {
    if (details.raw.imm[0].is_relative == 0) return std::nullopt;
    return next() + details.raw.imm[0].value.s;
  }

  bool is_trap() const {
    return mnemonic() == ZYDIS_MNEMONIC_UD2 || mnemonic() == ZYDIS_MNEMONIC_UD1 ||
           mnemonic() == ZYDIS_MNEMONIC_HLT || mnemonic() == ZYDIS_MNEMONIC_INT3;
  }

  std::string text() const {
    ZydisFormatter formatter;
    ZydisFormatterInit(&formatter, ZYDIS_FORMATTER_STYLE_INTEL);
    std::array<char, 128> buffer{};
    ZydisFormatterFormatInstruction(&formatter, &details, all_operands_.data(),
                                    details.operand_count_visible, buffer.data(), buffer.size(),
                                    address, nullptr);
    return buffer.data();
  }

  Address address = 0;
  Bytes bytes;
  ZydisDecodedInstruction details;

 private:
  static ZydisDecoder make_decoder() {
    ZydisDecoder decoder;
    ZydisDecoderInit(&decoder, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    // Linux has no MPX, so its instructions are nops.
    ZydisDecoderEnableMode(&decoder, ZYDIS_DECODER_MODE_MPX, ZYAN_FALSE);
    return decoder;
  }

  std::array<ZydisDecodedOperand, ZYDIS_MAX_OPERAND_COUNT> all_operands_;
};

}  // namespace privbox::vault
