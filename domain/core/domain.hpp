// SPDX-License-Identifier: MIT
// What the monitor knows of one domain. The host is one too, with key 0.
#pragma once

#include "layout.hpp"
#include "signals/numbers.hpp"

namespace privbox::monitor {

inline constexpr u32 kMaxFilters = 128;
inline constexpr u32 kMaxCallbacks = 128;

struct Filter {
  i64 number;
  u64 entry;
  u64 object;
};

struct CallbackRecord {
  u64 name;
  u64 size;  // of its packet
  u64 entry;
  u64 object;
};

// A thread's place in a domain. The next thread in the same slot inherits only the stack.
struct Seat {
  // The thread of the domain's C library whose variables the seat has. It has never run.
  struct Borrowed {
    u64 ip, sp, fs, clear_tid;
  };

  u64 stack_top;
  u64 fs;
  u64 holder;  // a Thread's serial
  Borrowed borrowed;
};

enum class Files : u8 { none, folder, all };

struct Domain {
  std::atomic<u64> id;  // 0 for the host and for a free slot
  int key;
  Domain* parent;
  std::atomic<u32> rights;  // PKRU
  std::atomic<u32> family;  // a bit for its key, and for each descendant's
  u32 granted;              // PKRU bits that shared memory clears
  std::atomic<bool> dead;
  bool program;  // `privbox confine`: it is all that the process runs
  bool network;
  bool standard_streams;
  Files files;
  int folder;
  u64 home;
  u64 heap_size;
  u64 stack_size;
  u64 canary;
  Tail* tails;
  Seat* seats;  // by thread
  std::atomic<u32> filter_count;
  Filter filters[kMaxFilters];
  std::atomic<u32> callback_count;
  CallbackRecord callbacks[kMaxCallbacks];
  Action actions[kSignals];
  u64 ownable;                 // the signals that it may take
  Waiting<kSignals> deferred;  // those that came while other code ran, or that a program blocks

  bool is_library() const { return key != 0 && !program; }
  bool is_host() const { return key == 0; }
  bool rules(int other_key) const { return (family >> other_key & 1) != 0; }
};

}  // namespace privbox::monitor
