// SPDX-License-Identifier: MIT
// The kernel's verifier, as inline functions.
#pragma once

#include "../../kernel/verifier/verify.c"  // NOLINT(bugprone-suspicious-include)
