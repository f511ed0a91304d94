// SPDX-License-Identifier: MIT
// Zydis's view of the allowlist, against which tests hold the verifier's own.
#pragma once

#include "../../kernel/verifier/allowlist/allowlist.hpp"

namespace privbox::testing {

using namespace allowlist;

// What an oracle may meet in accepted code: the allowlist, and the jump that ends a dispatch.
inline bool may_appear(const Decoded& d) {
  const bool branches = d.insn.meta.branch_type != ZYDIS_BRANCH_TYPE_NONE;
  if (!branches || d.insn.raw.prefix_count == 0) return is_allowed(d);
  return d.insn.raw.prefix_count == 1 && d.insn.raw.prefixes[0].value == 0x41 &&
         d.insn.opcode == 0xff && d.insn.raw.modrm.reg == 4;
}

}  // namespace privbox::testing
