// SPDX-License-Identifier: MIT
// How `privbox run` talks to the library that it preloads.
#pragma once

namespace privbox::preload {

// "SCOPE MODE": kAll, kHot or kProfile, and a value of PRIVBOX_MODE.
inline constexpr const char* kRunVariable = "PRIVBOX_RUN";
inline constexpr const char* kAll = "all";
inline constexpr const char* kHot = "hot";
inline constexpr const char* kProfile = "profile";

// With kProfile, the file that gets a line for each sample. It covers the thread's time since its
// last one: "TID CALLS CPU_NS USER_NS WAITS READY TRANSFER WRAPPER", then "PATH ADDRESS" in hex for
// each frame, from the wrapper's caller outwards. WAITS are the epoll waits that returned events,
// and READY those events. TRANSFER is 1 if the call reads or writes a non-blocking stream socket.
inline constexpr const char* kSamplesVariable = "PRIVBOX_RUN_SAMPLES";

// LD_PRELOAD holds our library, then a colon and the program's own value if it had one.
inline constexpr const char* kPreloadVariable = "LD_PRELOAD";

}  // namespace privbox::preload
