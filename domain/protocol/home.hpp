// SPDX-License-Identifier: MIT
// What a domain keeps about itself, before its heap. The monitor writes the start of it once, and
// believes none of it.
#pragma once

#include "system.hpp"

namespace privbox::monitor {

// Of the domain's own C library.
struct LibcFunctions {
  void* (*dlopen)(const char*, int);
  void* (*dlsym)(void*, const char*);
  char* (*dlerror)();
  int (*pthread_create)(u64*, const void*, void* (*)(void*), void*);
  int (*pthread_detach)(u64);
  void* (*uselocale)(i64);
  const i64* rseq_offset;
};

struct Home {
  u64 heap_size;
  u64 tls_image;
  u64 tls_size;
  u64 random[2];

  Lock heap_lock;  // these five are inside/heap.hpp's
  bool heap_is_spoiled;
  u64 heap_used;
  u64 last_block;
  u64 free_blocks[64];

  Lock boot_lock;
  std::atomic<u64> first_thread;  // of the C library; 0 until that is loaded
  LibcFunctions libc;
};

inline constexpr u64 kHomeSize = round_up(sizeof(Home), kPage);

}  // namespace privbox::monitor
