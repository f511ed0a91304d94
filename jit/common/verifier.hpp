// SPDX-License-Identifier: MIT
// The kernel's verifier, as inline functions.
#pragma once

#include "abi.hpp"

// Qt defines it.
#pragma push_macro("slots")
#undef slots
namespace privbox::trusted {
#include "../../kernel/verifier/verify.c"  // NOLINT(bugprone-suspicious-include)
}
#pragma pop_macro("slots")

namespace privbox::jit {
using namespace trusted;
}
