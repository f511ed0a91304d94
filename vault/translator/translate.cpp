// SPDX-License-Identifier: MIT
// A dispatch needs a register, and none is free: assembly, and gcc within a file, keep values in
// all of them across calls. So r11 is parked before each dispatch, and each entry takes it back.
#include "translate.hpp"

#include "data.hpp"

namespace privbox::vault {
namespace {

constexpr std::int64_t kRedZone = 128;

class Translator {
 public:
  Translator(const ElfFile& file, const Reachable& reachable)
      : file_(file), reachable_(reachable), throws_(file.has_symbol("__cxa_throw")) {
    result_.entries.resize(PRIVCALL_LIMIT + 1);
    for (const auto& [start, end] : reachable.functions_with_labels) number_by_distance(start, end);
    for (const Address target : reachable.indirect_targets) {
      if (!result_.slots.contains(target)) result_.slots[target] = reserve_slots(1);
    }
  }

  Translation run() {
    std::optional<Address> falls_to;
    for (const Address address : reachable_.instructions) {
      if (falls_to && falls_to != address) jump(*falls_to);
      if (reachable_.indirect_targets.contains(address)) begin_target(address, falls_to == address);
      labels_[address] = out_.here();
      result_.origins[out_.here()] = address;
      falls_to = translate_at(address);
    }
    if (falls_to) jump(*falls_to);
    for (const auto& [place, target] : branches_)
      out_.patch32(place, labels_.at(target) - place - 4);
    list_landing_pads();
    if (out_.here() % 2 != 0) out_.put({0x90});
    do out_.trap();
    while (out_.here() % PRIVBOX_VAULT_PAGE != 0);
    result_.code = out_.code();
    return std::move(result_);
  }

 private:
  // An odd pointer to a C++ member function would stand for a virtual one.
  std::uint32_t reserve_slots(std::size_t count) {
    const std::size_t first = result_.entries.size() + result_.entries.size() % 2;
    result_.entries.resize(first + count);
    return first;
  }

  // A label plus a distance is then the right slot or an empty one, and never some other code's.
  void number_by_distance(Address start, Address end) {
    const std::uint32_t first = reserve_slots(end - start);
    const auto& targets = reachable_.indirect_targets;
    for (auto target = targets.lower_bound(start); target != targets.lower_bound(end); ++target) {
      result_.slots[*target] = first + (*target - start);
    }
  }

  std::optional<Instruction> decode(Address address) const {
    if (!file_.is_executable(address)) return std::nullopt;
    return Instruction::decode(file_.bytes_at(address), address);
  }

  void list_landing_pads() {
    result_.landing_pads = out_.here();
    for (const Address pad : reachable_.landing_pads) {
      out_.put({0x48, 0xb8});  // mov rax, constant
      out_.put32(result_.slots.at(pad));
      out_.put32(pad);
    }
  }

  void entry(std::uint32_t slot) {
    result_.entries.at(slot) = out_.here();
    out_.put({0xf3, 0x0f, 0x1e, 0xfa});  // endbr64
    out_.restore(ZYDIS_REGISTER_R11, VAULT_SPILL_BRANCH);
  }

  void begin_target(Address address, bool fallen_into) {
    if (fallen_into) jump(address);
    result_.origins[out_.here()] = address;
    entry(result_.slots.at(address));
  }

  void branch(std::initializer_list<std::uint8_t> opcode, Address target) {
    out_.put(opcode);
    branches_.emplace_back(out_.here(), target);
    out_.put32(0);
  }

  void jump(Address target) {
    if (target - PRIVBOX_VAULT_DOORS < PRIVBOX_VAULT_PAGE) {
      out_.put({0xe9});
      out_.put_distance_to(target);
    } else if (reachable_.instructions.contains(target)) {
      branch({0xe9}, target);
    } else {
      out_.trap();
    }
  }

  // Returns the address that the code runs on to, if any.
  std::optional<Address> translate_at(Address address) {
    const auto instruction = decode(address);
    const Address start = out_.here();
    try {
      if (instruction && !instruction->is_trap()) {
        return translate_one(*instruction) ? std::optional(instruction->next()) : std::nullopt;
      }
    } catch (const Untranslatable&) {
      out_.rewind(start);
      result_.refused.push_back(address);
    }
    out_.trap();
    return std::nullopt;
  }

  // Returns whether the next instruction may follow.
  bool translate_one(const Instruction& instruction) {
    if (instruction.details.meta.branch_type == ZYDIS_BRANCH_TYPE_FAR) throw Untranslatable{};
    switch (instruction.category()) {
      case ZYDIS_CATEGORY_NOP:
      case ZYDIS_CATEGORY_WIDENOP: return true;
      case ZYDIS_CATEGORY_CALL: translate_call(instruction); return true;
      case ZYDIS_CATEGORY_COND_BR: translate_conditional(instruction); return true;
      case ZYDIS_CATEGORY_UNCOND_BR: translate_jump(instruction); return false;
      case ZYDIS_CATEGORY_RET: translate_return(instruction); return false;
      default: break;
    }
    switch (instruction.mnemonic()) {
      case ZYDIS_MNEMONIC_ENDBR64:
      // Without a shadow stack these do nothing.
      case ZYDIS_MNEMONIC_RDSSPD:
      case ZYDIS_MNEMONIC_RDSSPQ: break;
      case ZYDIS_MNEMONIC_SYSCALL: emulate(instruction, kSyscallRoutine); break;
      case ZYDIS_MNEMONIC_CPUID: emulate(instruction, kCpuidRoutine); break;
      case ZYDIS_MNEMONIC_XGETBV: emulate(instruction, kXgetbvRoutine); break;
      default: translate_plain(instruction);
    }
    return true;
  }

  void translate_plain(const Instruction& instruction) {
    translate_data(out_, instruction);
    const auto constant = reachable_.constants.find(instruction.address);
    if (constant == reachable_.constants.end()) return;
    const Address place = out_.here() - (instruction.details.raw.imm[0].size == 64 ? 8 : 4);
    if (read_as<std::uint32_t>(out_.code(), place - PRIVBOX_VAULT_CODE) != constant->second) {
      throw Untranslatable{};
    }
    out_.patch32(place, result_.slots.at(constant->second));
  }

  // Returns the slot, for the entry that is to follow the branch.
  std::uint32_t push_return_address(Address native) {
    const std::uint32_t slot = result_.entries.size();
    result_.entries.push_back(0);
    out_.advance(ZYDIS_REGISTER_RSP, -8);
    translate_data(out_, ZYDIS_MNEMONIC_MOV, {at(ZYDIS_REGISTER_RSP), immediate(slot)});
    if (throws_) {
      const Operand upper_half = at(ZYDIS_REGISTER_RSP, 4, 4);
      translate_data(out_, ZYDIS_MNEMONIC_MOV, {upper_half, immediate(native)});
    }
    return slot;
  }

  void call(Address target, Address return_address) {
    const std::uint32_t slot = push_return_address(return_address);
    jump(target);
    entry(slot);
  }

  void emulate(const Instruction& instruction, const char* routine) {
    out_.advance(ZYDIS_REGISTER_RSP, -kRedZone);
    call(file_.symbol(routine), instruction.next());
    out_.advance(ZYDIS_REGISTER_RSP, kRedZone);
  }

  void load_slot(const Instruction& instruction) {
    out_.save(ZYDIS_REGISTER_R11, VAULT_SPILL_BRANCH);
    load_branch_target(out_, instruction, ZYDIS_REGISTER_R11);
  }

  void translate_call(const Instruction& instruction) {
    if (const auto target = instruction.direct_target()) return call(*target, instruction.next());
    load_slot(instruction);
    const std::uint32_t slot = push_return_address(instruction.next());
    out_.dispatch();
    entry(slot);
  }

  void translate_jump(const Instruction& instruction) {
    if (instruction.mnemonic() != ZYDIS_MNEMONIC_JMP) throw Untranslatable{};
    if (const auto target = instruction.direct_target()) return jump(*target);
    load_slot(instruction);
    out_.dispatch();
  }

  void translate_return(const Instruction& instruction) {
    if (instruction.mnemonic() != ZYDIS_MNEMONIC_RET) throw Untranslatable{};
    out_.save(ZYDIS_REGISTER_R11, VAULT_SPILL_BRANCH);
    translate_data(out_, ZYDIS_MNEMONIC_MOV,
                   {reg(ZYDIS_REGISTER_R11D), at(ZYDIS_REGISTER_RSP, 0, 4)});
    out_.advance(ZYDIS_REGISTER_RSP, 8 + (instruction.details.raw.imm[0].value.u & 0xffff));
    out_.dispatch();
  }

  void translate_conditional(const Instruction& instruction) {
    constexpr std::uint8_t kJrcxz = 0xe3;
    const auto target = instruction.direct_target();
    const unsigned opcode = instruction.details.opcode;
    if (!target) throw Untranslatable{};
    if ((opcode & 0xf0) == 0x70 || (opcode & 0xf0) == 0x80) {
      branch({0x0f, static_cast<std::uint8_t>(0x80 | (opcode & 15))}, *target);
    } else if (instruction.mnemonic() == ZYDIS_MNEMONIC_JRCXZ) {
      out_.put({kJrcxz, 2, 0xeb, 5});
      jump(*target);
    } else if (instruction.mnemonic() == ZYDIS_MNEMONIC_LOOP &&
               instruction.details.address_width == 64) {
      out_.put({0x48, 0x8d, 0x49, 0xff, kJrcxz, 5});  // lea rcx, [rcx - 1]
      jump(*target);
    } else {
      throw Untranslatable{};
    }
  }

  const ElfFile& file_;
  const Reachable& reachable_;
  bool throws_;
  Assembler out_;
  Translation result_;
  std::unordered_map<Address, Address> labels_;
  // Places in the code, each with the native address that it is to stand for.
  std::vector<std::pair<Address, Address>> branches_;
};

}  // namespace

Translation translate(const ElfFile& file, const Reachable& reachable) {
  return Translator(file, reachable).run();
}

}  // namespace privbox::vault
