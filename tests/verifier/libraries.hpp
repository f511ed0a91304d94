// SPDX-License-Identifier: MIT
// Real machine code: the instructions of the shared libraries on this machine.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <stdexcept>

#include "harness.hpp"
#include "oracle.hpp"

namespace privbox::testing {

// Calls visit(bytes, decoded) for each instruction in the .text of the library with this soname.
template <class Visit>
void for_each_instruction(const std::string& soname, Visit visit) {
  void* library = dlopen(soname.c_str(), RTLD_LAZY);
  link_map* map = nullptr;
  if (library == nullptr || dlinfo(library, RTLD_DI_LINKMAP, &map) != 0)
    throw std::runtime_error("cannot load " + soname);
  const TemporaryDirectory directory;
  run({"objcopy", "-Obinary", "-j.text", map->l_name, directory / "text"});
  const std::string text = read_file(directory / "text");
  const Disassembler zydis;
  Decoded d{};
  for (std::span rest(reinterpret_cast<const uint8_t*>(text.data()), text.size()); !rest.empty();) {
    const bool valid = zydis.decode(rest, d);
    if (valid) visit(rest.first(d.insn.length), d);
    rest = rest.subspan(valid ? d.insn.length : 1);
  }
}

}  // namespace privbox::testing
