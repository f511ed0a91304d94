// SPDX-License-Identifier: GPL-2.0 OR MIT
// Which instructions a box may run, in Zydis's terms. generate_forms turns this into forms.h.
#pragma once

#include <Zydis/Zydis.h>

#include <array>
#include <cstdint>
#include <set>
#include <span>
#include <sstream>
#include <string>

namespace privbox::allowlist {

struct Decoded {
  ZydisDecodedInstruction insn;
  std::array<ZydisDecodedOperand, ZYDIS_MAX_OPERAND_COUNT> storage;

  [[nodiscard]] std::span<const ZydisDecodedOperand> operands() const {
    return {storage.data(), insn.operand_count};
  }
  [[nodiscard]] std::string mnemonic() const { return ZydisMnemonicGetString(insn.mnemonic); }
};

class Disassembler {
 public:
  explicit Disassembler(bool amd = false) {
    ZydisDecoderInit(&decoder_, ZYDIS_MACHINE_MODE_LONG_64, ZYDIS_STACK_WIDTH_64);
    ZydisDecoderEnableMode(&decoder_, ZYDIS_DECODER_MODE_AMD_BRANCHES, amd ? 1 : 0);
    ZydisDecoderEnableMode(&decoder_, ZYDIS_DECODER_MODE_KNC, 0);
  }
  bool decode(std::span<const uint8_t> code, Decoded& out) const {
    return ZYAN_SUCCESS(
        ZydisDecoderDecodeFull(&decoder_, code.data(), code.size(), &out.insn, out.storage.data()));
  }

 private:
  ZydisDecoder decoder_{};
};

// The number of the general register that `reg` is part of, or -1.
inline int general_register(ZydisRegister reg) {
  const ZydisRegister whole = ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, reg);
  return ZydisRegisterGetClass(whole) == ZYDIS_REGCLASS_GPR64 ? whole - ZYDIS_REGISTER_RAX : -1;
}

inline std::set<std::string> words(const std::string& text) {
  std::set<std::string> result;
  std::istringstream in(text);
  for (std::string word; in >> word;) result.insert(word);
  return result;
}

// Whole extensions, none of which holds a system instruction.
inline bool in_allowed_extension(const Decoded& d) {
  static const auto extensions = words(
      "X87 MMX SSE SSE2 SSE3 SSSE3 SSE4 AES PCLMULQDQ SHA GFNI ADOX_ADCX BMI1 BMI2 LZCNT MOVBE "
      "F16C FMA AVX AVX2 AVXAES VAES VPCLMULQDQ AVX_VNNI AVX512EVEX AVX512VEX RDRAND RDSEED "
      "RDTSCP RDPID PAUSE");
  static const auto exceptions = words(
      // These move the x87 instruction pointer, which would be the box's address.
      "fnstenv fldenv fnsave frstor fxsave fxsave64 fxrstor fxrstor64 "
      // These access memory through a register that they do not name.
      "maskmovq maskmovdqu vmaskmovdqu monitor mwait "
      // Relics that the manuals no longer define.
      "fstpnce feni8087_nop fdisi8087_nop fsetpm287_nop");
  const std::string set = ZydisISASetGetString(d.insn.meta.isa_set);
  for (const char* rare : {"AVX512ER", "AVX512PF", "4FMAPS", "4VNNIW", "FP16", "VP2INTERSECT"}) {
    if (set.find(rare) != std::string::npos) return false;
  }
  return extensions.contains(ZydisISAExtGetString(d.insn.meta.isa_ext)) &&
         !exceptions.contains(d.mnemonic());
}

inline bool is_allowed_by_name(const Decoded& d) {
  static const auto names = words(
      "adc add and bsf bsr bswap bt btc btr bts call cbw cdq cdqe clc cld cmc cmp cmpxchg "
      "cmpxchg8b cmpxchg16b cqo cwd cwde dec div endbr64 idiv imul inc jmp lahf lea mov movsx "
      "movsxd movzx mul neg nop not or prefetch prefetchw rcl rcr rdtsc ret rol ror sahf sar sbb "
      "shl shld shr shrd stc std sub test ud2 xadd xchg xor");
  if (d.insn.encoding != ZYDIS_INSTRUCTION_ENCODING_LEGACY) return false;
  switch (d.insn.meta.category) {
    case ZYDIS_CATEGORY_CMOV:
    case ZYDIS_CATEGORY_SETCC:
    case ZYDIS_CATEGORY_STRINGOP: return true;
    case ZYDIS_CATEGORY_COND_BR: return d.mnemonic()[0] == 'j';
    default: return names.contains(d.mnemonic());
  }
}

inline bool has_allowed_operands(const Decoded& d) {
  for (const auto& op : d.operands()) {
    if (op.type == ZYDIS_OPERAND_TYPE_MEMORY) {
      if (op.mem.type == ZYDIS_MEMOP_TYPE_VSIB) return false;
      if (op.visibility == ZYDIS_OPERAND_VISIBILITY_EXPLICIT &&
          (d.insn.attributes & ZYDIS_ATTRIB_HAS_MODRM) == 0) {
        return false;  // a 64-bit absolute address
      }
    } else if (op.type == ZYDIS_OPERAND_TYPE_REGISTER) {
      const auto type = ZydisRegisterGetClass(op.reg.value);
      if (type == ZYDIS_REGCLASS_CONTROL || type == ZYDIS_REGCLASS_DEBUG) return false;
      const bool reads_cs = op.reg.value == ZYDIS_REGISTER_CS && d.insn.opcode == 0x8c &&
                            d.insn.raw.modrm.mod == 3 && d.insn.operand_width >= 32;
      if (type == ZYDIS_REGCLASS_SEGMENT && !reads_cs) return false;
    }
  }
  return true;
}

// Refuses the encodings of an allowed mnemonic that are aliases, reserved or unsafe.
inline bool is_allowed_encoding(const Decoded& d) {
  if (d.insn.encoding != ZYDIS_INSTRUCTION_ENCODING_LEGACY) return true;
  const unsigned opcode = d.insn.opcode_map * 256U + d.insn.opcode;
  const unsigned reg = d.insn.raw.modrm.reg;
  const bool direct = d.insn.raw.modrm.mod == 3;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_NOP) return opcode == 0x90 || (opcode == 0x11f && reg == 0);
  if (d.insn.meta.category == ZYDIS_CATEGORY_SETCC) return reg == 0;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_BSWAP) return d.insn.operand_width != 16;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_SHL) return reg == 4;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_RET) return opcode == 0xc3;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_JMP) return opcode != 0xff;
  if (d.insn.mnemonic == ZYDIS_MNEMONIC_CALL) return opcode != 0xff;
  switch (opcode) {
    case 0x63: return d.insn.operand_width == 64;  // narrower, Intel and AMD differ
    case 0xa0 ... 0xa3: return false;
    case 0xf6:
    case 0xf7: return reg != 1;
    case 0xdc: return !direct || (reg != 2 && reg != 3);
    case 0xdd: return !direct || reg != 1;
    case 0xde: return !direct || reg != 2;
    case 0xdf: return !direct || reg == 0 || reg >= 4;
    case 0x10d: return reg <= 1;
    case 0x1ae: return !direct || d.insn.raw.modrm.rm == 0;  // the fences
    case 0x1a3:
    case 0x1ab:
    case 0x1b3:
    case 0x1bb: return direct;  // a bit offset in a register reaches anywhere
    default: return true;
  }
}

inline bool is_allowed(const Decoded& d) {
  return (in_allowed_extension(d) || is_allowed_by_name(d)) && has_allowed_operands(d) &&
         is_allowed_encoding(d);
}

}  // namespace privbox::allowlist
