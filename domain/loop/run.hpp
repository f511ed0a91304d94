// SPDX-License-Identifier: MIT
// The loop is recursive: a request, a filter or a signal runs another frame. These are in loop.hpp.
#pragma once

#include "../core/monitor.hpp"

namespace privbox::monitor {

// Runs `entry(packet, object)` in a domain or in the host, on this thread. `frame` comes with its
// domain, and says afterwards how it ended.
inline void run_in(Monitor& monitor, Thread& thread, Frame& frame, u64 entry, void* packet,
                   u64 size, u64 object = 0);

// Runs a frame whose registers are set, until it ends.
inline void serve(Monitor& monitor, Thread& thread, Frame& frame);

}  // namespace privbox::monitor
