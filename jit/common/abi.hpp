// SPDX-License-Identifier: MIT
// The kernel's ABI, kept out of the global namespace of the file that includes us.
#pragma once

#include <linux/types.h>

#pragma push_macro("ARCH_PRIVBOX_VERSION")
#pragma push_macro("ARCH_PRIVBOX_CREATE")
#pragma push_macro("ARCH_PRIVBOX_LOAD")
#pragma push_macro("ARCH_PRIVBOX_INVOKE")
#pragma push_macro("ARCH_PRIVBOX_COUNTS")

namespace privbox::trusted {

#include "../../kernel/abi/privbox.h"

enum ArchRequest : int {
  kArchVersion = ARCH_PRIVBOX_VERSION,
  kArchCreate = ARCH_PRIVBOX_CREATE,
  kArchLoad = ARCH_PRIVBOX_LOAD,
  kArchInvoke = ARCH_PRIVBOX_INVOKE,
  kArchCounts = ARCH_PRIVBOX_COUNTS,
};

}  // namespace privbox::trusted

#pragma pop_macro("ARCH_PRIVBOX_VERSION")
#pragma pop_macro("ARCH_PRIVBOX_CREATE")
#pragma pop_macro("ARCH_PRIVBOX_LOAD")
#pragma pop_macro("ARCH_PRIVBOX_INVOKE")
#pragma pop_macro("ARCH_PRIVBOX_COUNTS")
