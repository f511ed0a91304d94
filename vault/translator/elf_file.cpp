// SPDX-License-Identifier: MIT
#include "elf_file.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <iterator>

namespace privbox::vault {
namespace {

template <class T>
std::vector<T> read_all(Bytes bytes) {
  std::vector<T> items;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(T)) {
    items.push_back(read_as<T>(bytes, at));
  }
  return items;
}

std::string read_name(Bytes names, std::size_t at) {
  const Bytes rest = names.subspan(std::min(at, names.size()));
  return {rest.begin(), std::ranges::find(rest, 0)};
}

}  // namespace

std::string hex(std::uint64_t value) {
  std::array<char, 16> digits{};
  return "0x" +
         std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), value, 16).ptr);
}

ElfFile::ElfFile(const std::string& path) {
  std::ifstream stream(path, std::ios::binary);
  if (!stream) throw std::runtime_error("cannot read " + path + ": " + std::strerror(errno));
  file_.assign(std::istreambuf_iterator<char>(stream), {});
  const auto header = read_as<Elf64_Ehdr>(file_);
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_machine != EM_X86_64 ||
      header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_type != ET_EXEC) {
    throw std::runtime_error(path +
                             " is not a static x86-64 program. privbox_add_vault links one.");
  }
  segments_ = read_all<Elf64_Phdr>(slice(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr)));
  const auto headers =
      read_all<Elf64_Shdr>(slice(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr)));
  const auto body = [&](const Elf64_Shdr& of) { return slice(of.sh_offset, of.sh_size); };
  const auto name = [&](const Elf64_Shdr& of) {
    return read_name(body(headers.at(header.e_shstrndx)), of.sh_name);
  };
  for (const Elf64_Shdr& section : headers) {
    if (section.sh_type == SHT_DYNAMIC) {
      throw std::runtime_error("it links a shared library. Name the library's .a file instead.");
    }
    if ((section.sh_flags & SHF_ALLOC) != 0 && section.sh_type != SHT_NOBITS) {
      sections_.push_back(
          {name(section), section.sh_addr, body(section), (section.sh_flags & SHF_EXECINSTR) != 0});
    } else if (section.sh_type == SHT_SYMTAB) {
      read_symbols(body(section), body(headers.at(section.sh_link)));
    } else if (section.sh_type == SHT_RELA) {
      const Elf64_Shdr& target = headers.at(section.sh_info);
      if ((target.sh_flags & SHF_ALLOC) == 0 || name(target) == ".eh_frame") continue;
      for (const auto& entry : read_all<Elf64_Rela>(body(section))) {
        relocations_.push_back({entry.r_offset,
                                static_cast<std::uint32_t>(ELF64_R_TYPE(entry.r_info)),
                                (target.sh_flags & SHF_EXECINSTR) != 0});
      }
    }
  }
  if (relocations_.empty() || functions_.empty()) {
    throw std::runtime_error(path + " has no symbols or relocations. Link it without -s.");
  }
}

void ElfFile::read_symbols(Bytes table, Bytes names) {
  for (const auto& entry : read_all<Elf64_Sym>(table)) {
    if (entry.st_shndx == SHN_UNDEF) continue;
    const std::string name = read_name(names, entry.st_name);
    const unsigned type = ELF64_ST_TYPE(entry.st_info);
    if (type == STT_FUNC || type == STT_GNU_IFUNC) {
      functions_[entry.st_value] = {name, entry.st_value, entry.st_size};
    }
    globals_[name] = entry.st_value;  // The table lists local symbols first.
  }
}

Bytes ElfFile::slice(std::uint64_t offset, std::uint64_t size) const {
  if (offset > file_.size() || file_.size() - offset < size) {
    throw std::runtime_error("the linked program is truncated or damaged");
  }
  return Bytes(file_).subspan(offset, size);
}

Bytes ElfFile::contents(const Elf64_Phdr& segment) const {
  return slice(segment.p_offset, segment.p_filesz);
}

const Section* ElfFile::find_section(std::string_view name) const {
  const auto found = std::ranges::find(sections_, name, &Section::name);
  return found != sections_.end() ? &*found : nullptr;
}

const Section* ElfFile::section_at(Address address) const {
  for (const Section& section : sections_) {
    if (address - section.address < section.contents.size()) return &section;
  }
  return nullptr;
}

Bytes ElfFile::bytes_at(Address address) const {
  const Section* section = section_at(address);
  return section != nullptr ? section->contents.subspan(address - section->address) : Bytes();
}

bool ElfFile::is_executable(Address address) const {
  const Section* section = section_at(address);
  return section != nullptr && section->executable;
}

Address ElfFile::symbol(const std::string& name) const {
  const auto found = globals_.find(name);
  if (found == globals_.end()) {
    throw std::runtime_error("it lacks " + name + ", which the vault's runtime defines");
  }
  return found->second;
}

std::string ElfFile::describe(Address address) const {
  const auto after = functions_.upper_bound(address);
  if (after == functions_.begin()) return hex(address);
  const Symbol& function = std::prev(after)->second;
  return function.name + "+" + hex(address - function.address);
}

}  // namespace privbox::vault
