// SPDX-License-Identifier: MIT
#include "data.hpp"

#include <algorithm>

#include "../../kernel/verifier/verify.c"  // NOLINT(bugprone-suspicious-include)

namespace privbox::vault {
namespace {

constexpr std::uint8_t kFs = 0x64;
constexpr std::uint8_t kGs = 0x65;
constexpr std::uint8_t kAddress32 = 0x67;
constexpr std::uint8_t kJrcxz = 0xe3;
constexpr auto kSegments = ZYDIS_ATTRIB_HAS_SEGMENT_FS | ZYDIS_ATTRIB_HAS_SEGMENT_GS;

ZydisRegister whole(ZydisRegister name) {
  return ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, name);
}

bool uses(const Instruction& instruction, ZydisRegister name) {
  return std::ranges::any_of(instruction.operands(), [&](const ZydisDecodedOperand& operand) {
    if (operand.type == ZYDIS_OPERAND_TYPE_REGISTER) return whole(operand.reg.value) == name;
    return operand.type == ZYDIS_OPERAND_TYPE_MEMORY &&
           (whole(operand.mem.base) == name || whole(operand.mem.index) == name);
  });
}

// The first six need no REX, which an operand like ah would forbid.
ZydisRegister unused_register(const Instruction& instruction) {
  for (const ZydisRegister name :
       {ZYDIS_REGISTER_RSI, ZYDIS_REGISTER_RDI, ZYDIS_REGISTER_RBX, ZYDIS_REGISTER_RCX,
        ZYDIS_REGISTER_RDX, ZYDIS_REGISTER_RAX, ZYDIS_REGISTER_R8}) {
    if (!uses(instruction, name)) return name;
  }
  throw Untranslatable{};
}

// In a vault an address is a window offset, so rip + d is a constant that fits any encoding.
ZydisEncoderRequest request_for(const Instruction& instruction) {
  ZydisEncoderRequest request;
  if (ZYAN_FAILED(ZydisEncoderDecodedInstructionToEncoderRequest(
          &instruction.details, instruction.operands().data(),
          instruction.details.operand_count_visible, &request))) {
    throw Untranslatable{};
  }
  for (Operand& operand : std::span(request.operands, request.operand_count)) {
    if (operand.type == ZYDIS_OPERAND_TYPE_MEMORY && operand.mem.base == ZYDIS_REGISTER_RIP) {
      operand.mem.base = ZYDIS_REGISTER_NONE;
      operand.mem.displacement += instruction.next();
    }
  }
  return request;
}

void translate_code(Assembler& out, const Code& code) {
  const auto instruction = Instruction::decode(code, 0);
  if (!instruction) throw Untranslatable{};
  translate_data(out, *instruction);
}

// Without its segment, its address size, and the prefixes that do nothing.
Code bare_bytes(const Instruction& instruction) {
  const auto& raw = instruction.details.raw;
  Code code;
  for (const auto& prefix : std::span(raw.prefixes, raw.prefix_count)) {
    const bool rex = (prefix.value & 0xf0) == 0x40;
    const bool overridden = prefix.value == 0x66 && raw.rex.W != 0;
    const bool modifies = prefix.value == 0x66 || prefix.value >= 0xf0;
    if (prefix.type == ZYDIS_PREFIX_TYPE_MANDATORY ||
        (prefix.type == ZYDIS_PREFIX_TYPE_EFFECTIVE && (rex || modifies) && !overridden)) {
      code.push_back(prefix.value);
    }
  }
  code.insert(code.end(), instruction.bytes.begin() + raw.prefix_count, instruction.bytes.end());
  return code;
}

bool is_allowed(const Instruction& instruction, const Code& bare) {
  if (bare == Code{0x8c, 0xc8}) return true;  // mov eax, cs
  // The loops that stand for string instructions only go up.
  return instruction.mnemonic() != ZYDIS_MNEMONIC_STD &&
         privbox_allowed_length(bare.data(), bare.size()) == bare.size();
}

Code prefixes_for(const Instruction& instruction) {
  const ZydisDecodedOperand* operand = instruction.memory();
  if (operand == nullptr) return {};
  const auto& memory = operand->mem;
  const bool narrow = instruction.details.address_width != 64;
  if (memory.type == ZYDIS_MEMOP_TYPE_AGEN) {
    if (narrow && instruction.details.operand_width > 32) throw Untranslatable{};
    return {};
  }
  if (memory.segment == ZYDIS_REGISTER_GS || memory.base == ZYDIS_REGISTER_EIP) {
    throw Untranslatable{};
  }
  return memory.segment == ZYDIS_REGISTER_FS ? Code{kFs} : Code{kGs, kAddress32};
}

// [rip + d] becomes [d], which takes a SIB byte. An index bit that did nothing would now count.
void make_absolute(Code& bare, const Instruction& instruction, std::uint32_t address) {
  const auto& details = instruction.details;
  const auto& raw = details.raw;
  const bool index_bit = details.encoding == ZYDIS_INSTRUCTION_ENCODING_VEX    ? raw.vex.X == 0
                         : details.encoding == ZYDIS_INSTRUCTION_ENCODING_EVEX ? raw.evex.X == 0
                                                                               : raw.rex.X != 0;
  if (index_bit) throw Untranslatable{};
  const auto modrm = bare.end() - (details.length - raw.modrm.offset);
  *modrm = (*modrm & ~7) | 4;
  std::memcpy(&modrm[1], &address, sizeof address);
  bare.insert(modrm + 1, 0x25);
}

void copy_confined(Assembler& out, const Instruction& instruction) {
  Code bare = bare_bytes(instruction);
  if (const auto address = instruction.relative_address())
    make_absolute(bare, instruction, *address);
  const Code prefixes = prefixes_for(instruction);
  if (!is_allowed(instruction, bare) ||
      prefixes.size() + bare.size() > ZYDIS_MAX_INSTRUCTION_LENGTH) {
    throw Untranslatable{};
  }
  out.put(prefixes);
  out.put(bare);
}

// Only fs:[constant] is allowed, so the thread pointer becomes part of the address.
void translate_thread_access(Assembler& out, const Instruction& instruction) {
  const ZydisRegister scratch = unused_register(instruction);
  ZydisEncoderRequest request = request_for(instruction);
  request.prefixes &= ~ZYDIS_ATTRIB_HAS_SEGMENT_FS;
  auto& memory = request.operands[instruction.memory()->id].mem;
  out.save(scratch, VAULT_SPILL_ADDRESS);
  out.load_thread_pointer(scratch);
  if (memory.base != ZYDIS_REGISTER_NONE) {
    Operand sum = at(whole(memory.base));
    sum.mem.index = scratch;
    sum.mem.scale = 1;
    out.put(ZYDIS_MNEMONIC_LEA, {reg(scratch), sum});
  }
  memory.base = resized(scratch, instruction.details.address_width);
  translate_code(out, encode(request));
  out.restore(scratch, VAULT_SPILL_ADDRESS);
}

void translate_push_or_pop(Assembler& out, const Instruction& instruction) {
  if (instruction.details.operand_width != 64) throw Untranslatable{};
  const bool push = instruction.mnemonic() == ZYDIS_MNEMONIC_PUSH;
  const ZydisEncoderRequest request = request_for(instruction);
  const Operand& operand = request.operands[0];
  const bool in_memory = operand.type == ZYDIS_OPERAND_TYPE_MEMORY;
  const Operand value = in_memory ? reg(unused_register(instruction)) : operand;
  const auto segment = request.prefixes & kSegments;
  if (in_memory) out.save(value.reg.value, VAULT_SPILL_VALUE);
  if (push) {
    if (in_memory) translate_code(out, encode(ZYDIS_MNEMONIC_MOV, {value, operand}, segment));
    if (value.type == ZYDIS_OPERAND_TYPE_REGISTER) {
      translate_data(out, ZYDIS_MNEMONIC_MOV, {at(ZYDIS_REGISTER_RSP, -8), value});
      out.advance(ZYDIS_REGISTER_RSP, -8);
    } else {
      out.advance(ZYDIS_REGISTER_RSP, -8);
      translate_data(out, ZYDIS_MNEMONIC_MOV, {at(ZYDIS_REGISTER_RSP), value});
    }
  } else {
    translate_data(out, ZYDIS_MNEMONIC_MOV, {value, at(ZYDIS_REGISTER_RSP)});
    if (value.reg.value != ZYDIS_REGISTER_RSP) out.advance(ZYDIS_REGISTER_RSP, 8);
    if (in_memory) translate_code(out, encode(ZYDIS_MNEMONIC_MOV, {operand, value}, segment));
  }
  if (in_memory) out.restore(value.reg.value, VAULT_SPILL_VALUE);
}

void translate_string_element(Assembler& out, const Instruction& instruction) {
  const unsigned bits = instruction.details.operand_width;
  const auto sized = [&](ZydisRegister byte, ZydisRegister name) {
    return reg(bits == 8 ? byte : resized(name, bits));
  };
  const Operand value = sized(ZYDIS_REGISTER_AL, ZYDIS_REGISTER_RAX);
  const Operand scratch = sized(ZYDIS_REGISTER_DL, ZYDIS_REGISTER_RDX);
  const Operand source = at(ZYDIS_REGISTER_RSI, 0, bits / 8);
  const Operand destination = at(ZYDIS_REGISTER_RDI, 0, bits / 8);
  const bool reads_source = uses(instruction, ZYDIS_REGISTER_RSI);
  const bool compares = instruction.details.cpu_flags->modified != 0;
  const ZydisMnemonic operation = compares ? ZYDIS_MNEMONIC_CMP : ZYDIS_MNEMONIC_MOV;
  if (!uses(instruction, ZYDIS_REGISTER_RDI)) {
    translate_code(out, encode(ZYDIS_MNEMONIC_MOV, {value, source}));
  } else {
    if (reads_source) translate_code(out, encode(ZYDIS_MNEMONIC_MOV, {scratch, source}));
    const Operand left = reads_source ? scratch : value;
    translate_code(out, compares ? encode(operation, {left, destination})
                                 : encode(operation, {destination, left}));
    out.advance(ZYDIS_REGISTER_RDI, bits / 8);
  }
  if (reads_source) out.advance(ZYDIS_REGISTER_RSI, bits / 8);
}

// No prefix confines the destination of a string instruction, so it becomes a loop.
void translate_string(Assembler& out, const Instruction& instruction) {
  if (instruction.details.address_width != 64 || instruction.has(kSegments)) {
    throw Untranslatable{};
  }
  out.save(ZYDIS_REGISTER_RDX, VAULT_SPILL_VALUE);
  if (instruction.has(ZYDIS_ATTRIB_HAS_REP | ZYDIS_ATTRIB_HAS_REPE | ZYDIS_ATTRIB_HAS_REPNE)) {
    const Address loop = out.here();
    const Address done = out.begin_skip(kJrcxz);
    translate_string_element(out, instruction);
    out.advance(ZYDIS_REGISTER_RCX, -1);
    const std::uint8_t again = instruction.has(ZYDIS_ATTRIB_HAS_REPE)    ? 0x74   // je
                               : instruction.has(ZYDIS_ATTRIB_HAS_REPNE) ? 0x75   // jne
                                                                         : 0xeb;  // jmp
    out.put({again, static_cast<std::uint8_t>(loop - (out.here() + 2))});
    out.end_skip(done);
  } else {
    translate_string_element(out, instruction);
  }
  out.restore(ZYDIS_REGISTER_RDX, VAULT_SPILL_VALUE);
}

}  // namespace

void translate_data(Assembler& out, const Instruction& instruction) {
  const ZydisDecodedOperand* memory = instruction.memory();
  const auto address = instruction.relative_address();
  if (instruction.category() == ZYDIS_CATEGORY_STRINGOP) {
    translate_string(out, instruction);
  } else if (instruction.mnemonic() == ZYDIS_MNEMONIC_LEAVE) {
    out.put(ZYDIS_MNEMONIC_LEA, {reg(ZYDIS_REGISTER_RSP), at(ZYDIS_REGISTER_RBP, 8)});
    translate_data(out, ZYDIS_MNEMONIC_MOV, {reg(ZYDIS_REGISTER_RBP), at(ZYDIS_REGISTER_RBP)});
  } else if (instruction.mnemonic() == ZYDIS_MNEMONIC_PUSH ||
             instruction.mnemonic() == ZYDIS_MNEMONIC_POP) {
    translate_push_or_pop(out, instruction);
  } else if (instruction.mnemonic() == ZYDIS_MNEMONIC_LEA && address) {
    const ZydisRegister name = instruction.operands()[0].reg.value;
    if (instruction.details.operand_width < 32) throw Untranslatable{};
    out.put(ZYDIS_MNEMONIC_MOV,
            {reg(resized(name, 32)), immediate(static_cast<std::int32_t>(*address))});
  } else if (memory != nullptr && memory->mem.segment == ZYDIS_REGISTER_FS &&
             (memory->mem.base != ZYDIS_REGISTER_NONE ||
              memory->mem.index != ZYDIS_REGISTER_NONE)) {
    translate_thread_access(out, instruction);
  } else {
    copy_confined(out, instruction);
  }
}

void load_branch_target(Assembler& out, const Instruction& branch, ZydisRegister into) {
  const ZydisEncoderRequest request = request_for(branch);
  const auto segment = request.prefixes & kSegments;
  translate_code(out, encode(ZYDIS_MNEMONIC_MOV, {reg(into), request.operands[0]}, segment));
}

void translate_data(Assembler& out, ZydisMnemonic mnemonic,
                    std::initializer_list<Operand> operands) {
  translate_code(out, encode(mnemonic, operands));
}

}  // namespace privbox::vault
