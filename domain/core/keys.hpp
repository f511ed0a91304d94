// SPDX-License-Identifier: MIT
// The protection keys, and what lies under each.
//
//   key 0          the host's memory; no domain can touch it
//   public key     constants of the program, the Anchor and the Views; domains can read it
//   monitor key    Monitor, Thread, the monitor's stacks and the signal stacks
//   argument key   frozen arguments; only the kernel reads them, in an impersonated call
//   the other 12   one for each domain and each piece of shared memory
#pragma once

#include "../protocol/system.hpp"

namespace privbox::monitor {

inline constexpr int kKeys = 16;

// Bits of PKRU.
constexpr u32 no_access(int key) { return 1U << (2 * key); }
constexpr u32 no_write(int key) { return 2U << (2 * key); }
constexpr u32 both_bits(int key) { return 3U << (2 * key); }

struct Keys {
  int monitor;
  int constants;  // the public key
  int arguments;

  // Redundant beside no_access(monitor), and so free to mark the code that the delegate must stop.
  u32 untrusted_mark() const { return no_write(monitor); }
};

[[noreturn]] inline void give_up(const char* reason) {
  say("the domain monitor cannot go on: ", reason, ".");
  for (;;) system_call(SYS_exit_group, 125);
}

}  // namespace privbox::monitor
