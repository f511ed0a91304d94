// SPDX-License-Identifier: MIT
// The delegate's ABI, kept out of the global namespace of the file that includes us.
#pragma once

#include <linux/types.h>

#pragma push_macro("PR_PRIVBOX_DELEGATE")

namespace privbox::monitor {

#include "../../kernel/abi/privbox_delegate.h"

inline constexpr int kSetDelegate = PR_PRIVBOX_DELEGATE;

}  // namespace privbox::monitor

#pragma pop_macro("PR_PRIVBOX_DELEGATE")
