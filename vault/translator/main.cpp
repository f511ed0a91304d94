// SPDX-License-Identifier: MIT
// The build step behind privbox_add_vault: from a linked program to a source file with its image.
#include <charconv>
#include <fstream>
#include <iostream>

#include "image.hpp"

namespace privbox::vault {
namespace {

void write_file(const std::string& path, std::string_view text) {
  std::ofstream file(path, std::ios::binary);
  file << text;
  file.close();
  if (!file) throw std::runtime_error("cannot write " + path + ": " + std::strerror(errno));
}

// Valid as C and as C++. Compilers read a string much faster than a list of numbers.
std::string source_for(const std::string& name, const Code& image) {
  std::string text = "#include <privbox/vault.h>\nPRIVBOX_VAULT_IMPORT(" + name + ");\n";
  text += "static const char image[] __attribute__((aligned(16))) = \"";
  for (std::size_t at = 0; at < image.size(); ++at) {
    if (at % 1024 == 0) text += "\"\n\"";
    text += '\\';
    for (const int shift : {6, 3, 0}) text += static_cast<char>('0' + (image[at] >> shift & 7));
  }
  return text + "\";\nconst struct privbox_vault_program " + name + " = {\"" + name +
         "\", image, sizeof image - 1};\n";
}

// A line for each function's start, by which to look up the offset of a fault.
std::string map_for(const ElfFile& file, const Translation& translation) {
  std::string text;
  Address last = 0;
  for (const auto& [offset, native] : translation.origins) {
    const auto after = file.functions().upper_bound(native);
    const Address function = after == file.functions().begin() ? 0 : std::prev(after)->first;
    if (function != last) text += hex(offset) + " " + file.describe(native) + "\n";
    last = function;
  }
  return text;
}

// Every static program has these: for CPU features that a vault is never told of, for loading
// shared libraries, and for traps in __float128.
bool is_toolchain_baggage(const Instruction& instruction, std::string_view place) {
  const ZydisISAExt extension = instruction.details.meta.isa_ext;
  return extension == ZYDIS_ISA_EXT_RTM || extension == ZYDIS_ISA_EXT_CET ||
         extension == ZYDIS_ISA_EXT_XOP || extension == ZYDIS_ISA_EXT_FMA4 ||
         place.starts_with("__memcpy_erms+") || place.starts_with("__memmove_erms+") ||
         place.starts_with("_dl_runtime_") || place.starts_with("__sfp_handle_exceptions+");
}

void warn_of_traps(const std::string& name, const ElfFile& file, const Translation& translation) {
  for (const Address address : translation.refused) {
    const auto instruction = Instruction::decode(file.bytes_at(address), address);
    if (!instruction || is_toolchain_baggage(*instruction, file.describe(address))) continue;
    std::cerr << "privbox: warning: vault " << name << " cannot run `" << instruction->text()
              << "` at " << file.describe(address) << ". It faults if it gets there.\n";
  }
}

void make_vault(const std::string& name, const std::string& program, std::uint64_t heap_mib,
                const std::string& source, const std::string& map) {
  const ElfFile file(program);
  const Reachable reachable =
      discover(file, {file.symbol(kEntryRoutine), file.symbol(kSyscallRoutine),
                      file.symbol(kCpuidRoutine), file.symbol(kXgetbvRoutine)});
  const Translation translation = translate(file, reachable);
  warn_of_traps(name, file, translation);
  const Code image = build_image(file, reachable, translation, heap_mib << 20);
  write_file(map, map_for(file, translation));
  write_file(source, source_for(name, image));
}

}  // namespace
}  // namespace privbox::vault

int main(int argc, char** argv) {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  std::uint32_t heap_mib = 0;
  if (arguments.size() != 5 ||
      std::from_chars(argv[3], argv[3] + arguments[2].size(), heap_mib).ec != std::errc()) {
    std::cerr << "usage: privbox-vault-translator NAME PROGRAM HEAP_MIB SOURCE_OUT MAP_OUT\n";
    return 2;
  }
  try {
    privbox::vault::make_vault(arguments[0], arguments[1], heap_mib, arguments[3], arguments[4]);
  } catch (const std::exception& error) {
    std::cerr << "privbox: cannot build the vault " << arguments[0] << ": " << error.what() << '\n';
    return 1;
  }
}
