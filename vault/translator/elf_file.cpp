// SPDX-License-Identifier: MIT
#include "elf_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

namespace privbox::vault {
namespace {

template <class T>
T* checked(T* result) {
  if (result == nullptr) {
    throw std::runtime_error(std::string("the linked program is truncated or damaged: ") +
                             elf_errmsg(-1));
  }
  return result;
}

template <class T>
std::span<const T> items(const Elf_Data* data) {
  return {static_cast<const T*>(checked(data)->d_buf), data->d_size / sizeof(T)};
}

Elf* read_whole(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) throw std::runtime_error("cannot read " + path + ": " + std::strerror(errno));
  elf_version(EV_CURRENT);
  Elf* elf = elf_begin(descriptor, ELF_C_READ_MMAP, nullptr);
  elf_cntl(elf, ELF_C_FDREAD);
  close(descriptor);
  return elf;
}

}  // namespace

std::string hex(std::uint64_t value) {
  std::array<char, 16> digits{};
  return "0x" +
         std::string(digits.data(), std::to_chars(digits.begin(), digits.end(), value, 16).ptr);
}

ElfFile::ElfFile(const std::string& path) : elf_(read_whole(path), elf_end) {
  const Elf64_Ehdr* header = elf64_getehdr(elf_.get());
  if (header == nullptr || header->e_machine != EM_X86_64 || header->e_type != ET_EXEC) {
    throw std::runtime_error(path +
                             " is not a static x86-64 program. privbox_add_vault links one.");
  }
  segments_ = {checked(elf64_getphdr(elf_.get())), header->e_phnum};
  for (Elf_Scn* section = nullptr; (section = elf_nextscn(elf_.get(), section)) != nullptr;) {
    read_section(section);
  }
  if (sections_.empty()) throw std::runtime_error("the linked program is truncated or damaged");
  if (relocations_.empty() || functions_.empty()) {
    throw std::runtime_error(path + " has no symbols or relocations. Link it without -s.");
  }
}

void ElfFile::read_section(Elf_Scn* section) {
  const Elf64_Shdr& header = *checked(elf64_getshdr(section));
  if (header.sh_type == SHT_DYNAMIC) {
    throw std::runtime_error("it links a shared library. Name the library's .a file instead.");
  }
  if ((header.sh_flags & SHF_ALLOC) != 0 && header.sh_type != SHT_NOBITS) {
    sections_.push_back({name_of(header), header.sh_addr,
                         items<std::uint8_t>(elf_rawdata(section, nullptr)),
                         (header.sh_flags & SHF_EXECINSTR) != 0});
  } else if (header.sh_type == SHT_SYMTAB) {
    read_symbols(items<Elf64_Sym>(elf_getdata(section, nullptr)), header.sh_link);
  } else if (header.sh_type == SHT_RELA) {
    const Elf64_Shdr& target = *checked(elf64_getshdr(elf_getscn(elf_.get(), header.sh_info)));
    if ((target.sh_flags & SHF_ALLOC) == 0 || name_of(target) == ".eh_frame") return;
    for (const Elf64_Rela& entry : items<Elf64_Rela>(elf_getdata(section, nullptr))) {
      relocations_.push_back({entry.r_offset,
                              static_cast<std::uint32_t>(ELF64_R_TYPE(entry.r_info)),
                              (target.sh_flags & SHF_EXECINSTR) != 0});
    }
  }
}

void ElfFile::read_symbols(std::span<const Elf64_Sym> table, std::size_t names) {
  for (const Elf64_Sym& entry : table) {
    if (entry.st_shndx == SHN_UNDEF) continue;
    const std::string name = checked(elf_strptr(elf_.get(), names, entry.st_name));
    const unsigned type = ELF64_ST_TYPE(entry.st_info);
    if (type == STT_FUNC || type == STT_GNU_IFUNC) {
      functions_[entry.st_value] = {name, entry.st_value, entry.st_size};
    }
    globals_[name] = entry.st_value;  // The table lists local symbols first.
  }
}

std::string ElfFile::name_of(const Elf64_Shdr& section) const {
  std::size_t names = 0;
  elf_getshdrstrndx(elf_.get(), &names);
  return checked(elf_strptr(elf_.get(), names, section.sh_name));
}

const unsigned char* ElfFile::identification() const { return elf64_getehdr(elf_.get())->e_ident; }

Bytes ElfFile::contents(const Elf64_Phdr& segment) const {
  return items<std::uint8_t>(elf_getdata_rawchunk(
      elf_.get(), static_cast<std::int64_t>(segment.p_offset), segment.p_filesz, ELF_T_BYTE));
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
