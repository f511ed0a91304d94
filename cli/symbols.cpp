// SPDX-License-Identifier: MIT
#include "symbols.hpp"

#include <cxxabi.h>
#include <dwarf.h>
#include <elfutils/libdwfl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "text.hpp"

namespace privbox::cli {
namespace {

constexpr uint64_t kUpToNext = UINT64_MAX;  // the end of a function of unknown size

// Debug files are found by build id, on this machine only.
constexpr Dwfl_Callbacks kCallbacks = {nullptr, dwfl_build_id_find_debuginfo,
                                       dwfl_offline_section_address, nullptr};

std::vector<GElf_Phdr> segments_of(Elf* elf, uint32_t type) {
  std::vector<GElf_Phdr> found;
  GElf_Phdr segment;
  for (int index = 0; gelf_getphdr(elf, index, &segment) != nullptr; ++index) {
    if (segment.p_type == type) found.push_back(segment);
  }
  return found;
}

template <class Visit>
void for_each_section(Elf* elf, Visit visit) {
  std::size_t names = 0;
  if (elf_getshdrstrndx(elf, &names) != 0) return;
  for (Elf_Scn* section = nullptr; (section = elf_nextscn(elf, section)) != nullptr;) {
    GElf_Shdr header;
    if (gelf_getshdr(section, &header) == nullptr) continue;
    if (const char* name = elf_strptr(elf, names, header.sh_name)) visit(name, header);
  }
}

// `write` rather than `__GI___libc_write`.
bool reads_better(const std::string& left, const std::string& right) {
  return std::pair(left.find_first_not_of('_'), left.size()) <
         std::pair(right.find_first_not_of('_'), right.size());
}

// Whether `name` is `full` without its parameters, template arguments, result or clone suffix.
bool is_short_for(const std::string& name, const std::string& full) {
  for (std::size_t at = 0; (at = full.find(name, at)) != std::string::npos; ++at) {
    const bool starts = at == 0 || full[at - 1] == ' ' || full[at - 1] == ':';
    const std::size_t arguments = std::min(full.find('<'), full.rfind('('));
    if (starts && at < arguments && std::strchr("(<[.", full[at + name.size()]) != nullptr) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::string demangled(const std::string& symbol) {
  if (!symbol.starts_with("_Z")) return printable(symbol);
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  return printable(text != nullptr ? text.get() : symbol);
}

ObjectFile::ObjectFile(const std::string& path)
    : base_name_(printable(path.substr(path.rfind('/') + 1))),
      session_(dwfl_begin(&kCallbacks), dwfl_end) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  Dwfl_Module* module = dwfl_report_elf(session_.get(), "", path.c_str(), -1, 0, true);
  dwfl_report_end(session_.get(), nullptr, nullptr);
  GElf_Addr bias = 0;
  elf_ = dwfl_module_getelf(module, &bias);
  if (elf_ == nullptr) return;
  add_symbols(module);
  add_linkage_tables();
  add_unwound_functions();
}

void ObjectFile::add_symbols(Dwfl_Module* module) {
  for (int index = dwfl_module_getsymtab(module) - 1; index > 0; --index) {
    GElf_Sym symbol;
    GElf_Addr start = 0;
    const char* name =
        dwfl_module_getsym_info(module, index, &symbol, &start, nullptr, nullptr, nullptr);
    if (name == nullptr || GELF_ST_TYPE(symbol.st_info) != STT_FUNC || start == 0) continue;
    if (symbol.st_shndx == SHN_UNDEF) continue;
    Function& function = functions_[start];
    function.start = start;
    function.end = std::max(function.end, start + symbol.st_size);
    function.symbols.emplace_back(name, std::strcspn(name, "@"));
  }
  for (auto& [start, function] : functions_) {
    std::ranges::sort(function.symbols, reads_better);
    if (function.end == start) function.end = kUpToNext;
  }
}

std::string_view ObjectFile::section(std::string_view name) const {
  std::string_view bytes;
  if (elf_ == nullptr) return bytes;
  for_each_section(elf_, [&](std::string_view found, const GElf_Shdr& header) {
    if (found == name) bytes = bytes_from(header.sh_addr).substr(0, header.sh_size);
  });
  return bytes;
}

void ObjectFile::add_linkage_tables() {
  for_each_section(elf_, [this](std::string_view name, const GElf_Shdr& header) {
    if (!name.starts_with(".plt")) return;
    functions_[header.sh_addr] = {
        header.sh_addr, header.sh_addr + header.sh_size, {std::string(name)}};
  });
}

// A stripped file still lists where its functions start, for the unwinder.
void ObjectFile::add_unwound_functions() {
  struct Header {
    uint8_t version, pointer_encoding, count_encoding, table_encoding;
    int32_t frames;
    uint32_t count;
  } header{};
  struct Row {
    int32_t start, frame;
  } row{};
  for (const GElf_Phdr& segment : segments_of(elf_, PT_GNU_EH_FRAME)) {
    std::string_view table = bytes_from(segment.p_vaddr).substr(0, segment.p_filesz);
    table.remove_prefix(table.copy(reinterpret_cast<char*>(&header), sizeof header));
    if (header.table_encoding != (DW_EH_PE_datarel | DW_EH_PE_sdata4)) continue;
    for (uint32_t index = 0; index < header.count && table.size() >= sizeof row; ++index) {
      table.remove_prefix(table.copy(reinterpret_cast<char*>(&row), sizeof row));
      const uint64_t start = segment.p_vaddr + row.start;
      const Function& around = function_at(start);
      if (around.start != 0 && around.end != kUpToNext) continue;
      functions_.try_emplace(start, Function{start, kUpToNext, {}});
    }
  }
}

std::string_view ObjectFile::bytes_from(uint64_t address) const {
  std::size_t size = 0;
  const char* contents = elf_rawfile(elf_, &size);
  for (const GElf_Phdr& segment : segments_of(elf_, PT_LOAD)) {
    const uint64_t within = address - segment.p_vaddr;
    if (contents != nullptr && within < segment.p_filesz && segment.p_offset + within <= size) {
      return std::string_view(contents, size).substr(segment.p_offset + within);
    }
  }
  return {};
}

bool ObjectFile::has_bytes(uint64_t address, std::string_view bytes) const {
  return bytes_from(address).starts_with(bytes);
}

const Function& ObjectFile::function_at(uint64_t address) const {
  static const Function kNone;
  const auto after = functions_.upper_bound(address);
  if (after == functions_.begin()) return kNone;
  const Function& function = std::prev(after)->second;
  return address < function.end ? function : kNone;
}

std::string ObjectFile::name_of(const Function& function) const {
  if (!function.symbols.empty()) return demangled(function.symbols.front());
  return function.start == 0 ? base_name_ : base_name_ + "+0x" + hex(function.start);
}

bool ObjectFile::is_named(const Function& function, const std::string& name) const {
  return name == name_of(function) ||
         std::ranges::any_of(function.symbols, [&](const std::string& symbol) {
           return symbol == name || is_short_for(name, demangled(symbol));
         });
}

std::string ObjectFile::describe(uint64_t address) const {
  const Function& function = function_at(address);
  if (function.symbols.empty()) return base_name_ + "+0x" + hex(address);
  return name_of(function) +
         (address == function.start ? "" : "+0x" + hex(address - function.start));
}

bool ObjectFile::has_constant(std::string_view text) const {
  bool found = false;
  for_each_section(elf_, [&](std::string_view name, const GElf_Shdr& header) {
    if (name != ".rodata") return;
    found = bytes_from(header.sh_addr).substr(0, header.sh_size).find(text) != std::string::npos;
  });
  return found;
}

}  // namespace privbox::cli
