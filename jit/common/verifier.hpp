// SPDX-License-Identifier: MIT
// The kernel's verifier, as inline functions.
#pragma once

#include "abi.hpp"

namespace privbox::trusted {
#include "../../kernel/verifier/verify.c"  // NOLINT(bugprone-suspicious-include)
}

namespace privbox::jit {
using namespace trusted;
}
