// SPDX-License-Identifier: MIT
// All that the public headers need of the runtime. services_impl.hpp has the definitions, and
// module_scopes.hpp those for a shared library.
#pragma once

#include "../../common/types.hpp"

#if defined(PRIVBOX_MODULE)
#define PRIVBOX_SERVICE [[gnu::visibility("hidden")]] inline
#elif defined(PRIVBOX_COMPILED)
#define PRIVBOX_SERVICE
#else
#define PRIVBOX_SERVICE [[gnu::used]] inline
#endif

namespace privbox::jit {

enum class Mode : u8 { off, user, kernel, automatic };

struct Stats {
  u64 gate_calls;
  u64 side_exits;
  u64 translated_bytes;
  u64 startup_us;
};

// Returns in the box.
using Door = void (*)();

// The door to call, or null if the thread is boxed already or is to stay native. `site` stands for
// the tagged function, or is 0 for the one that the thread was in.
PRIVBOX_SERVICE Door prepare_entry(u64 site);

// Translates a function, and ends the process if the mode forbids running it natively.
PRIVBOX_SERVICE bool prepare_or_end(u64 function);

// These must be called natively.
PRIVBOX_SERVICE Mode current_mode();
PRIVBOX_SERVICE Stats current_statistics();
PRIVBOX_SERVICE int save_images(const char* path);

}  // namespace privbox::jit
