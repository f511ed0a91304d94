// SPDX-License-Identifier: MIT
// Each instruction missing from the allowlist costs a side exit, so none may be missing by mistake.
#include <gtest/gtest.h>

#include <iostream>
#include <map>

#include "libraries.hpp"

namespace privbox::testing {
namespace {

// The translator rewrites these itself, and never asks about them.
bool is_rewritten(const Decoded& d) {
  static const auto names = words("push pop leave syscall nop");
  return d.insn.meta.branch_type != ZYDIS_BRANCH_TYPE_NONE || names.contains(d.mnemonic()) ||
         (d.insn.attributes & ZYDIS_ATTRIB_HAS_SEGMENT) != 0;
}

TEST(Coverage, SystemLibrariesNeedOnlyTheKnownSideExits) {
  const auto known = words(
      "cpuid hlt int3 xgetbv rdpkru wrpkru xabort xbegin xend xtest rdsspq incsspq "
      "fldenv fnstenv "
      "vfmaddpd vfmaddps vfmaddsd vfmaddss vfmsubsd vfmsubss vfnmaddsd vfnmaddss "
      "vfnmsubsd "  // FMA4
      "xlat");      // a table among glibc 2.41's code
  for (const char* soname : {"libc.so.6", "libm.so.6", "libstdc++.so.6", "libgcc_s.so.1"}) {
    size_t total = 0;
    size_t refused = 0;
    std::map<std::string, std::string> surprises;
    for_each_instruction(soname, [&](std::span<const uint8_t> code, const Decoded& d) {
      ++total;
      if (is_rewritten(d) || tested_allowed_length(code.data(), code.size()) == code.size()) return;
      ++refused;
      const bool narrow_address = d.insn.address_width == 32;
      if (!narrow_address && !known.contains(d.mnemonic())) surprises[d.mnemonic()] = to_hex(code);
    });
    std::cout << soname << ": " << refused << " of " << total << " instructions are side exits\n";
    EXPECT_GT(total, 10000U);
    for (const auto& [mnemonic, code] : surprises)
      ADD_FAILURE() << soname << ": " << mnemonic << ": " << code;
  }
}

}  // namespace
}  // namespace privbox::testing
