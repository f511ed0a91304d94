// SPDX-License-Identifier: MIT
// All that the public header needs of the monitor: what can be asked of it, and how.
#pragma once

#include "../../base/types.hpp"

// Unlike the box's services these are not `used`, so a program without domains has no monitor.
#ifdef PRIVBOX_COMPILED
#define PRIVBOX_DOMAIN_SERVICE
#else
#define PRIVBOX_DOMAIN_SERVICE inline
#endif

namespace privbox::monitor {

using namespace base;

enum class Cause : int {
  unsupported,    // this machine or this process cannot have domains
  out_of_keys,    // every protection key is in use
  out_of_memory,  // or out of threads, filters or depth
  invalid,        // the request makes no sense, or the caller may not make it
  not_found,      // a library, a function or a folder
  fault,          // `code` is the signal
  exited,         // `code` is the status
  ended,          // the domain was destroyed, or one of its own threads failed
};

struct Error {
  Cause cause;
  int code;
  const void* address;  // of a fault
  char text[240];

  const char* what() const { return text; }
};

enum class Interception : int { none, dispatch, delegate };

struct Options {
  // The domain sees this directory as its root. Null: it can open no file.
  const char* folder = nullptr;
  // In place of a folder: it can open whatever its parent can.
  bool parent_files = false;
  // It may create IPv4 and IPv6 sockets.
  bool network = false;
  // It may use descriptors 0, 1 and 2.
  bool standard_streams = false;
  // The signals that it may handle, besides its own faults.
  int owned_signals[8] = {};
  // Pages cost memory only once they are touched.
  u64 heap_size = u64{1} << 30;
  u64 stack_size = u64{8} << 20;
};

// The comments give the arguments in order.
enum class Op : u64 {
  finish,           // the running function has returned
  create,           // Options*
  destroy,          //
  call,             // Entry, packet, size, whether it loads libraries
  home,             // whether its heap's size is wanted instead; domain 0 is the caller
  copy,             // to, from, size, whether it goes into the domain
  make_shared,      // size, u64* address
  drop_shared,      // handle
  grant,            // handle, Access
  give_descriptor,  // descriptor
  add_filter,       // number, Entry, object
  proceed,          // CallPacket*
  freeze,           // address in the filtered domain, to, size, whether it is text
  stage,            // from, size
  write_back,       // address in the filtered domain, from, size
  skip_clone,       // whether the next clone reports success and starts nothing
  run_thread,       // Birth*
  abandon,          // the Request* that the host is jumping out of
};

struct Request {
  u64 domain = 0;
  u64 a = 0;
  u64 b = 0;
  u64 c = 0;
  u64 d = 0;
  Error* error = nullptr;
};

enum class Access : int { none, read, write };

// What the monitor starts in a domain. The packet is a copy on that domain's stack.
using Entry = i64(void* packet, void* object);

struct CallPacket {
  i64 number;
  u64 arguments[6];
};

inline constexpr u64 kMaxPacket = 2048;
inline constexpr u64 kMaxPath = 4096;
inline constexpr int kAnyCall = -1;

// All of these work in the host and in a domain. A failure is negative, and fills in the error.
PRIVBOX_DOMAIN_SERVICE i64 ask(Op op, const Request& request);
[[noreturn]] PRIVBOX_DOMAIN_SERVICE void abort_with(const Error& error);
PRIVBOX_DOMAIN_SERVICE bool is_in_domain();
PRIVBOX_DOMAIN_SERVICE Interception current_interception();
PRIVBOX_DOMAIN_SERVICE void* heap_allocate(u64 domain, u64 size);
PRIVBOX_DOMAIN_SERVICE void heap_release(u64 domain, void* block);
PRIVBOX_DOMAIN_SERVICE bool load_library(u64 domain, const char* name, Error& error);
PRIVBOX_DOMAIN_SERVICE u64 find_function(u64 domain, const char* name, Error& error);

}  // namespace privbox::monitor
