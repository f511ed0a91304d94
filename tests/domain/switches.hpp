// SPDX-License-Identifier: MIT
// What turns a defence off in the copy of the monitor that weaken.py makes.
#pragma once

struct Protection {
  enum : unsigned long {
    gate_check = 1,  // the gates' assembly tests these two by number
    thread_identity = 2,
    scan = 4,
    twin = 1 << 11,
    renewal = 1 << 12,
    vault_mark = 1 << 13,
    code_copy = 8,
    undumpable = 16,
    file_check = 32,
    freeze = 64,
    caller_rights = 128,
    nesting = 256,
    descriptors = 512,
    foreign_abi = 1024,
    sections = 1 << 20,
  };
};

// On a page of its own, which the copy lets domains read.
struct alignas(4096) Switches {
  unsigned long off;
  bool unguarded[512];  // the calls that meet no base rule
};

[[gnu::visibility("hidden")]] constinit inline Switches switches asm("switches"){};

inline bool is_off(unsigned long protection) { return (switches.off & protection) != 0; }
