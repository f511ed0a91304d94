// SPDX-License-Identifier: MIT
// The functions of an ELF file, by the file's own addresses.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

struct Dwfl;
struct Dwfl_Module;
struct Elf;

namespace privbox::cli {

struct Function {
  uint64_t start = 0;
  uint64_t end = 0;
  std::vector<std::string> symbols;  // the best first; none if it was stripped
};

class ObjectFile {
 public:
  // A file that cannot be read has no functions.
  explicit ObjectFile(const std::string& path);

  [[nodiscard]] bool is_readable() const { return elf_ != nullptr; }
  [[nodiscard]] bool has_bytes(uint64_t address, std::string_view bytes) const;
  [[nodiscard]] bool has_constant(std::string_view text) const;
  [[nodiscard]] std::string_view section(std::string_view name) const;  // empty if there is none
  void forget_functions() { functions_.clear(); }

  // Code that belongs to no function counts as one at address 0.
  [[nodiscard]] const Function& function_at(uint64_t address) const;

  // Demangled, or as in `nginx+0x1a40` without a symbol.
  [[nodiscard]] std::string name_of(const Function& function) const;
  [[nodiscard]] bool is_named(const Function& function, const std::string& name) const;

  // As in `main+0x12`.
  [[nodiscard]] std::string describe(uint64_t address) const;

  [[nodiscard]] const std::string& base_name() const { return base_name_; }

 private:
  void add_symbols(Dwfl_Module* module);
  void add_linkage_tables();
  void add_unwound_functions();
  [[nodiscard]] std::string_view bytes_from(uint64_t address) const;

  std::string base_name_;
  std::shared_ptr<Dwfl> session_;
  Elf* elf_ = nullptr;
  std::map<uint64_t, Function> functions_;
};

std::string demangled(const std::string& symbol);

}  // namespace privbox::cli
