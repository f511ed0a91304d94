// SPDX-License-Identifier: MIT
// Reads the statically linked program that a vault is made from.
#pragma once

#include <libelf.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace privbox::vault {

using Bytes = std::span<const std::uint8_t>;
using Address = std::uint64_t;

template <class T>
T read_as(Bytes bytes, std::size_t at = 0) {
  if (at > bytes.size() || bytes.size() - at < sizeof(T)) {
    throw std::runtime_error("the linked program is truncated or damaged");
  }
  T value;
  std::memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

struct Section {
  std::string name;
  Address address;
  Bytes contents;
  bool executable;
};

struct Relocation {
  Address place;
  std::uint32_t type;
  bool in_code;
};

struct Symbol {
  std::string name;
  Address address;
  std::uint64_t size;
};

class ElfFile {
 public:
  explicit ElfFile(const std::string& path);

  const unsigned char* identification() const;
  std::span<const Elf64_Phdr> segments() const { return segments_; }
  const std::vector<Relocation>& relocations() const { return relocations_; }
  const std::map<Address, Symbol>& functions() const { return functions_; }

  Bytes contents(const Elf64_Phdr& segment) const;
  const Section* find_section(std::string_view name) const;
  // From an address to the end of its section; empty if the file holds nothing there.
  Bytes bytes_at(Address address) const;
  bool is_executable(Address address) const;
  bool has_symbol(const std::string& name) const { return globals_.contains(name); }
  Address symbol(const std::string& name) const;
  // As "function+0x12".
  std::string describe(Address address) const;

 private:
  const Section* section_at(Address address) const;
  std::string name_of(const Elf64_Shdr& section) const;
  void read_section(Elf_Scn* section);
  void read_symbols(std::span<const Elf64_Sym> table, std::size_t names);

  std::unique_ptr<Elf, decltype(&elf_end)> elf_;
  std::span<const Elf64_Phdr> segments_;
  std::vector<Section> sections_;
  std::vector<Relocation> relocations_;
  std::map<Address, Symbol> functions_;
  std::map<std::string, Address> globals_;
};

std::string hex(std::uint64_t value);

}  // namespace privbox::vault
