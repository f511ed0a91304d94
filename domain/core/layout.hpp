// SPDX-License-Identifier: MIT
// All that the gates read or write. gate_code.hpp takes each offset and size from here.
//
// The arena has a slot of 2 MiB for each thread. What is not drawn is never mapped.
//
//   kSlotSize        +------------------+
//                    | frozen arguments |  argument key
//   kSlotFrozen      +------------------+
//                    | signal stack     |  monitor key, as all below
//   kSlotSignalStack +------------------+
//                    | room for a handler whose frame a domain had put at the very bottom
//   kSlotStackTop    +------------------+
//                    | monitor's stack  |  Frames, each with a Context
//   kSlotStack       +------------------+
//
//   kSlotHead        +------------------+
//                    | what fs names    |
//   kSlotFs          +------------------+
//                    | Thread           |  starts with its Passage
//   0                +------------------+
//
// A thread also has a View under the public key, and a Tail under the key of each domain.
#pragma once

#include <sys/ucontext.h>

#include <atomic>

#include "../protocol/gate.hpp"
#include "keys.hpp"

namespace privbox::monitor {

inline constexpr u32 kMaxThreads = 4096;
inline constexpr u64 kSlotSize = u64{1} << 21;
inline constexpr u64 kSlotFs = 0x4000;
inline constexpr u64 kSlotHead = 0x5000;
inline constexpr u64 kSlotStack = 0x10000;
inline constexpr u64 kSlotStackTop = 0xd0000;
inline constexpr u64 kSlotSignalStack = 0xe0000;
inline constexpr u64 kSignalStackSize = 0x10000;
inline constexpr u64 kSlotFrozen = 0x100000;
inline constexpr u64 kFrozenSize = 0xff000;
inline constexpr u64 kArenaSize = kMaxThreads * kSlotSize;
inline constexpr u64 kStateSize = u64{16} << 20;  // the rest of the monitor, after the arena

inline constexpr u32 kIdentityEntry = 14;  // of the GDT; its limit is the thread's number
inline constexpr i64 kRestart = -512;      // a signal came first: make the call again after it
inline constexpr u64 kRedZone = 128;
inline constexpr u64 kPlainFlags = 0x202;
inline constexpr u64 kPkruState = u64{1} << 9;  // in XSAVE's masks
inline constexpr u8 kAllowCalls = 0;            // the two values of a selector
inline constexpr u8 kBlockCalls = 1;

// Why a thread has come to the monitor.
enum class Event : u32 { gate, system_call, signal };

enum Phase : u64 { kOutside, kInMonitor, kBorrowing };

// The registers of a domain or of the host, while the monitor runs.
struct alignas(64) Context {
  static constexpr u64 kVectorBytes = 2752;
  static constexpr u64 kMxcsr = 24;
  static constexpr u64 kHeader = 512;

  u64 regs[REG_EFL + 1] = {};  // as in a ucontext_t
  u64 fs = 0;
  u64 gs = 0;
  alignas(64) u8 vectors[kVectorBytes] = {};  // XSAVE's standard form, without PKRU
};

// The registers that are loaded after the keys are dropped, in the order of their popping. It lies
// in the memory of their owner.
struct alignas(64) Tail {
  u64 rax, rcx, rdx, flags, rsp, rip, through_stack;
};

// What a gate and the kernel must read of a thread while it holds a domain's keys.
struct alignas(64) View {
  std::atomic<u32> rights;
  std::atomic<u8> selector;  // of Syscall User Dispatch
};

// A thread's way through the gates. The first three are a privbox_delegate_record.
struct Passage {
  volatile u64 phase;
  u64 entry_ip;
  u64 entry_sp;
  Context* context;
  u64 monitor_sp;
  View* view;
  volatile u64 pending;  // whether a signal waits to be delivered
  u64 borrow_sp;
  u64 scratch;
};

// The monitor's constants, on a page that domains can read. Nothing here changes after the start.
struct alignas(kPage) Anchor {
  u64 arena;
  View* views;
  u64 vector_mask;  // what XSAVE keeps: never PKRU
  u32 pkru_offset;  // in an XSAVE area
  Keys keys;
  u32 host_rights;
  Interception interception;
  bool confines;  // `privbox confine`: one domain is all that the process runs
  Machine machine;
  u64 tls_image;  // the program's thread variables as they start out; public
  u64 tls_size;
  u64 restorer;  // glibc's, which unwinders know
  u64 enter;     // the Enter with which each call into a domain begins
};

[[gnu::visibility("hidden")]] constinit inline Anchor anchor asm("privbox_domain_anchor"){};

// Under key 0. To know it is to be the host, or a signal handler that the kernel has just started.
[[gnu::visibility("hidden")]] constinit inline u64 secret asm("privbox_domain_secret") = 0;

}  // namespace privbox::monitor
