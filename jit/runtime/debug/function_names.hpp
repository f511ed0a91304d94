// SPDX-License-Identifier: MIT
// The names of functions, from the symbol tables in the loaded objects' files. dladdr knows only
// the exported ones and takes a lock, and libdw allocates.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <string_view>

#include "../../../base/elf_file.hpp"
#include "../../common/vector.hpp"
#include "../../discover/code_source.hpp"

namespace privbox::jit {

class FunctionNames {
 public:
  // Without a symbol, the name of the object's file.
  std::string_view at(u64 pc) {
    if (!last_.range.contains(pc)) last_ = find(pc);
    return last_.name;
  }

 private:
  struct Function {
    Range range;
    std::string_view name;
  };

  struct Table {
    const link_map* map;
    Range code;
    Vector<Function> functions;  // sorted; their names lie in the file, which stays mapped
  };

  Function find(u64 pc) {
    const Object object = Object::at(pc);
    const Range code = object.segment(pc, PT_LOAD);
    if (code.empty()) return {{}, "[unloaded]"};
    const Vector<Function>& functions = table_of(*object.map, code).functions;
    const auto after = std::ranges::upper_bound(functions, pc, {}, start_of);
    if (after != functions.begin() && after[-1].range.contains(pc)) return after[-1];
    const std::string_view file =
        is_program(*object.map) ? program_invocation_short_name : object.map->l_name;
    return {{}, file.substr(file.rfind('/') + 1)};
  }

  static u64 start_of(const Function& function) { return function.range.start; }
  static bool is_program(const link_map& map) { return &map == _r_debug.r_map; }

  const Table& table_of(const link_map& map, Range code) {
    for (const Table& table : tables_) {
      if (table.map == &map && table.code.start == code.start && table.code.end == code.end) {
        return table;
      }
    }
    const char* path = is_program(map) ? "/proc/self/exe" : map.l_name;
    const i64 fd = system_call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    tables_.push_back({&map, code, read_functions(ElfFile(fd), map_file(fd), map.l_addr)});
    system_call(SYS_close, fd);
    return tables_.back();
  }

  static std::span<const u8> map_file(i64 fd) {
    const i64 size = system_call(SYS_lseek, fd, 0, SEEK_END);
    const i64 start = system_call(SYS_mmap, 0, size, PROT_READ, MAP_PRIVATE, fd);
    if (start < 0) return {};
    return {pointer_to<const u8>(start), static_cast<u64>(size)};
  }

  // Empty if the file is too short to hold them.
  template <class T>
  static std::span<const T> items_in(std::span<const u8> file, u64 offset, u64 bytes) {
    if (offset > file.size() || bytes > file.size() - offset) return {};
    return {reinterpret_cast<const T*>(file.data() + offset), bytes / sizeof(T)};
  }

  static Vector<Function> read_functions(const ElfFile& elf, std::span<const u8> file, u64 bias) {
    Vector<Function> functions;
    std::optional<Elf64_Shdr> table = elf.section_of_type(SHT_SYMTAB);
    if (!table) table = elf.section_of_type(SHT_DYNSYM);
    if (!table) return functions;
    const Elf64_Shdr strings = elf.section_at(table->sh_link);
    const auto names = items_in<char>(file, strings.sh_offset, strings.sh_size);
    if (names.empty() || names.back() != '\0') return functions;
    for (const Elf64_Sym& symbol : items_in<Elf64_Sym>(file, table->sh_offset, table->sh_size)) {
      if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_size == 0) continue;
      if (symbol.st_name >= names.size()) continue;
      const u64 start = bias + symbol.st_value;
      functions.push_back({{start, start + symbol.st_size}, &names[symbol.st_name]});
    }
    // Of a function's aliases the shortest comes last, and so is found: `read`, not `__read`.
    std::ranges::sort(functions, {}, [](const Function& function) {
      return std::pair(start_of(function), -function.name.size());
    });
    return functions;
  }

  Vector<Table> tables_;
  Function last_;
};

}  // namespace privbox::jit
