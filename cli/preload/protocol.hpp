// SPDX-License-Identifier: MIT
// How `privbox run` talks to the library that it preloads.
#pragma once

#include "../../base/stats_line.hpp"

namespace privbox::preload {

// "SCOPE MODE" or "SCOPE MODE BATCH": kAll, kHot or kProfile, a value of PRIVBOX_MODE, and with
// --batch one of PRIVBOX_BATCH.
inline constexpr const char* kRunVariable = "PRIVBOX_RUN";
inline constexpr const char* kAll = "all";
inline constexpr const char* kHot = "hot";
inline constexpr const char* kProfile = "profile";

// With kProfile, the file that gets a line for each sample. It covers the thread's time since its
// last one: "TID CALLS CPU_NS USER_NS WAITS READY TRANSFER WRAPPER", then "PATH ADDRESS" in hex for
// each frame, from the wrapper's caller outwards. WAITS are the epoll waits that returned events,
// and READY those events. TRANSFER is 1 if the call reads or writes a non-blocking stream socket.
inline constexpr const char* kSamplesVariable = "PRIVBOX_RUN_SAMPLES";

// LD_PRELOAD holds our libraries with a space between them, then a colon and the program's own
// value if it had one.
inline constexpr const char* kPreloadVariable = "LD_PRELOAD";

// Set if the program has an LD_PRELOAD of its own, so that two variables are always taken away.
// Their slots are then one entry of the auxiliary vector, which must follow the environment.
inline constexpr const char* kPaddingVariable = "PRIVBOX_RUN_PADDING";
inline constexpr const char* kPaddingEntry = "PRIVBOX_RUN_PADDING=";

using FindBatchFigures = base::BatchFigures(base::i64 pid);

}  // namespace privbox::preload

// libprivbox-run.so calls this in libprivbox-batch.so, if that is loaded.
extern "C" [[gnu::weak, gnu::visibility("default")]] privbox::preload::FindBatchFigures*
privbox_start_batching(const char* choice);
