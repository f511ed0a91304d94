// SPDX-License-Identifier: MIT
#include "discover.hpp"

#include <utility>

#include "instruction.hpp"
#include "unwind_tables.hpp"

namespace privbox::vault {
namespace {

class Discovery {
 public:
  explicit Discovery(const ElfFile& file) : file_(file), functions_(read_unwind_tables(file)) {
    for (const auto& [address, symbol] : file.functions()) {
      if (function_at(address) == nullptr) functions_[address].end = address + symbol.size;
    }
    for (const Relocation& relocation : file.relocations()) read_relocation(relocation);
    // The linker makes these itself, so no relocation describes them.
    for (const char* name : {".got", ".got.plt", ".rela.plt"}) read_pointers(name);
  }

  Reachable run(const std::vector<Address>& roots) {
    for (const Address root : roots) reach_indirectly(root);
    while (!pending_.empty()) {
      const Address address = pending_.back();
      pending_.pop_back();
      visit(address);
    }
    return std::move(found_);
  }

 private:
  const Function* function_at(Address address) const {
    const auto after = functions_.upper_bound(address);
    if (after == functions_.begin()) return nullptr;
    const auto& [start, function] = *std::prev(after);
    return address == start || address < function.end ? &function : nullptr;
  }

  void reach(Address address) {
    if (found_.instructions.insert(address).second) pending_.push_back(address);
  }

  void reach_indirectly(Address address) {
    found_.indirect_targets.insert(address);
    reach(address);
  }

  bool starts_function(Address address) const {
    const Section* stubs = file_.find_section(".plt");
    if (stubs != nullptr && address - stubs->address < stubs->contents.size()) return true;
    return file_.is_executable(address) &&
           (functions_.contains(address) || file_.functions().contains(address));
  }

  // Assembly keeps constants among its code, but outside its functions.
  void read_pointer(Address cell) {
    const auto target = read_as<Address>(file_.bytes_at(cell));
    if (!starts_function(target) && function_at(target) == nullptr) return;
    if (!file_.is_executable(target)) return;
    found_.pointers[cell] = target;
    reach_indirectly(target);
  }

  void read_relocation(const Relocation& relocation) {
    const Bytes place = file_.bytes_at(relocation.place);
    if (relocation.type == R_X86_64_PC32 && relocation.in_code) {
      named_by_code_.insert(relocation.place + 4 + read_as<std::int32_t>(place));
    } else if (relocation.type == R_X86_64_PC32) {
      offset_cells_.insert(relocation.place);
    } else if (relocation.in_code) {
      absolute_cells_.insert(relocation.place);
    } else if (relocation.type == R_X86_64_64) {
      read_pointer(relocation.place);
    }
  }

  void read_pointers(const char* section_name) {
    const Section* section = file_.find_section(section_name);
    for (std::size_t at = 0; section != nullptr && at < section->contents.size(); at += 8) {
      read_pointer(section->address + at);
    }
  }

  // A switch's table holds offsets from its own start, and ends where the next object starts.
  void read_jump_table(Address table) {
    for (Address cell = table; offset_cells_.contains(cell); cell += 4) {
      if (cell != table && named_by_code_.contains(cell)) return;
      const Address target = table + read_as<std::int32_t>(file_.bytes_at(cell));
      if (!file_.is_executable(target)) return;
      found_.offsets[cell] = {table, target};
      reach_indirectly(target);
    }
  }

  std::optional<Address> constant_address(const Instruction& instruction) const {
    if (instruction.mnemonic() == ZYDIS_MNEMONIC_LEA) return instruction.relative_address();
    // Code that is not position-independent names functions by immediates.
    const auto& immediate = instruction.details.raw.imm[0];
    if (immediate.size >= 32 && immediate.is_relative == 0 &&
        absolute_cells_.contains(instruction.address + immediate.offset)) {
      return immediate.value.u;
    }
    return std::nullopt;
  }

  // Only a function itself names its labels. For any other, that is a constant's address, biased.
  void read_constant(const Instruction& instruction) {
    const auto address = constant_address(instruction);
    if (!address) return;
    read_jump_table(*address);
    if (!starts_function(*address)) {
      const Function* owner = function_at(*address);
      if (owner == nullptr || owner != function_at(instruction.address)) return;
      found_.functions_with_labels[std::prev(functions_.upper_bound(*address))->first] = owner->end;
    }
    found_.constants[instruction.address] = *address;
    reach_indirectly(*address);
  }

  void reach_landing_pads(const Function& function) {
    for (const Address pad : function.landing_pads) {
      found_.landing_pads.insert(pad);
      reach_indirectly(pad);
    }
  }

  void visit(Address address) {
    if (!file_.is_executable(address)) return;
    const auto instruction = Instruction::decode(file_.bytes_at(address), address);
    if (!instruction || instruction->is_trap()) return;
    const Function* function = function_at(address);
    if (function != nullptr && entered_.insert(function).second) reach_landing_pads(*function);
    read_constant(*instruction);
    if (const auto target = instruction->direct_target()) reach(*target);
    switch (instruction->category()) {
      case ZYDIS_CATEGORY_RET:
      case ZYDIS_CATEGORY_UNCOND_BR: break;
      case ZYDIS_CATEGORY_CALL:
        // A call that ends its function does not return, and data may follow it.
        if (function == nullptr || function->end != instruction->next()) reach(instruction->next());
        break;
      default: reach(instruction->next());
    }
  }

  const ElfFile& file_;
  std::map<Address, Function> functions_;
  std::set<const Function*> entered_;
  std::set<Address> named_by_code_;
  std::set<Address> offset_cells_;
  std::set<Address> absolute_cells_;
  std::vector<Address> pending_;
  Reachable found_;
};

}  // namespace

Reachable discover(const ElfFile& file, const std::vector<Address>& roots) {
  return Discovery(file).run(roots);
}

}  // namespace privbox::vault
