// SPDX-License-Identifier: MIT
// What the host or a domain can ask of the monitor.
#pragma once

#include "../../base/types.hpp"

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

enum class Op : u64 {
  finish,       // the running function has returned, and its result is in the letter's place
  system_call,  // in place of the instruction; a ShortcutFrame is on the stack
  create,
  destroy,
  run,
  find_home,
  measure_heap,
  read,
  write,
  make_shared,
  drop_shared,
  grant,
  give_descriptor,
  add_filter,
  add_callback,
  call_back,
  proceed,
  freeze_bytes,
  freeze_text,
  stage,
  write_back,
  skip_clone,
  run_thread,
  abandon,
};

// The monitor copies a request from the asker, and any bytes must make a valid one. So none has a
// bool, and none has a pointer that the monitor could follow by mistake.
namespace request {

using Address = u64;  // the monitor uses it only with the keys of whoever named it
using Id = u64;       // of a child of the asker, or of memory that the asker made

// Returns the domain's Id.
struct Create {
  static constexpr Op kOp = Op::create;
  Address options;
};

struct Destroy {
  static constexpr Op kOp = Op::destroy;
  Id domain;
};

// Runs an Entry on a copy of the packet, and copies that back.
struct Run {
  enum class Purpose : u64 { call, load };

  static constexpr Op kOp = Op::run;
  Id domain;
  Address entry;
  Address packet;
  u64 size;
  Purpose purpose = Purpose::call;
};

// In these two, domain 0 is the asker. They return 0 if there is no such domain.
struct FindHome {
  static constexpr Op kOp = Op::find_home;
  Id domain;
};

struct MeasureHeap {
  static constexpr Op kOp = Op::measure_heap;
  Id domain;
};

struct Read {
  static constexpr Op kOp = Op::read;
  Id domain;
  Address to;
  Address theirs;
  u64 size;
};

struct Write {
  static constexpr Op kOp = Op::write;
  Id domain;
  Address theirs;
  Address from;
  u64 size;
};

// Returns the memory's Id.
struct MakeShared {
  static constexpr Op kOp = Op::make_shared;
  u64 size;
  Address address_to;
};

struct DropShared {
  static constexpr Op kOp = Op::drop_shared;
  Id memory;
};

struct Grant {
  static constexpr Op kOp = Op::grant;
  Id domain;
  Id memory;
  Access access;
};

// Returns the duplicate.
struct GiveDescriptor {
  static constexpr Op kOp = Op::give_descriptor;
  Id domain;
  int descriptor;
};

struct AddFilter {
  static constexpr Op kOp = Op::add_filter;
  Id domain;
  i64 number;
  Address entry;
  Address object;
};

// Lets a child run an Entry of the asker's, on a copy of so many bytes.
struct AddCallback {
  static constexpr Op kOp = Op::add_callback;
  static constexpr i64 kTaken = 1;  // the child has a callback of that name
  Id domain;
  u64 name;
  u64 size;
  Address entry;
  Address object;
};

// Returns only if the parent's Entry has returned 0. The packet is then copied back.
struct CallBack {
  static constexpr Op kOp = Op::call_back;
  u64 name;
  Address packet;
};

// The next five are a filter's. They return -errno, and leave the error alone. `theirs` is an
// address of the domain whose call it is.
struct Proceed {
  static constexpr Op kOp = Op::proceed;
  Address packet;
};

// These three return the address of a copy that no domain can change.
struct FreezeBytes {
  static constexpr Op kOp = Op::freeze_bytes;
  Address theirs;
  Address to;
  u64 size;
};

struct FreezeText {
  static constexpr Op kOp = Op::freeze_text;
  Address theirs;
  Address to;  // with room for kMaxPath
};

struct Stage {
  static constexpr Op kOp = Op::stage;
  Address from;
  u64 size;
};

struct WriteBack {
  static constexpr Op kOp = Op::write_back;
  Address theirs;
  Address from;
  u64 size;
};

// The asker's next clone reports success and starts nothing.
struct SkipClone {
  static constexpr Op kOp = Op::skip_clone;
};

// The last two are the host's alone.
struct RunThread {
  static constexpr Op kOp = Op::run_thread;
  Address birth;
};

// The host is jumping out of the request that this letter made.
struct Abandon {
  static constexpr Op kOp = Op::abandon;
  Address letter;
};

}  // namespace request

// What goes through the gate, beside the request's Op.
template <class Request>
struct Letter {
  Request request;
  request::Address error;  // may be 0
};

}  // namespace privbox::monitor
