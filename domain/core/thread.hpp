// SPDX-License-Identifier: MIT
// Everything that the monitor knows, and the keys that it lies under.
//
//   key 0          the host's memory; no domain can touch it
//   public key     constants of the program, the Anchor and the Views; domains can read it
//   monitor key    Monitor, Thread, the monitor's stacks and the signal stacks
//   argument key   frozen arguments; only the kernel reads them, in an impersonated call
//   the other 12   one for each domain and each piece of shared memory
#pragma once

#include <sys/ucontext.h>

#include <csignal>
#include <cstddef>
#include <optional>

#include "../../kernel/abi/privbox_delegate.h"
#include "../protocol/system.hpp"

namespace privbox::monitor {

inline constexpr int kKeys = 16;
inline constexpr u32 kMaxThreads = 4096;
inline constexpr u32 kMaxFilters = 128;
inline constexpr u32 kCalls = PRIVBOX_DELEGATE_CALLS;
inline constexpr int kSignals = 65;

constexpr u32 no_access(int key) { return 1U << (2 * key); }
constexpr u32 no_write(int key) { return 2U << (2 * key); }
constexpr u32 both_bits(int key) { return 3U << (2 * key); }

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

// The registers that are loaded after the keys are dropped. It lies in the memory of their owner.
struct alignas(64) Tail {
  u64 rax, rcx, rdx, flags, rsp, rip, through_stack;
};

// What a gate and the kernel must read of a thread while it holds a domain's keys.
struct alignas(64) View {
  std::atomic<u32> rights;
  std::atomic<u8> selector;
};

// As the kernel's struct sigaction.
struct Action {
  u64 handler = 0;
  u64 flags = 0;
  u64 restorer = 0;
  u64 mask = 0;
};

struct Filter {
  i64 number;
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

// Signals that wait in the monitor, one of each number.
template <int kCount>
struct Waiting {
  std::atomic<u64> set;
  siginfo_t info[kCount];

  void add(const siginfo_t& signal) {
    const u64 bit = u64{1} << (signal.si_signo - 1);
    if ((set & bit) == 0) info[signal.si_signo] = signal;
    set |= bit;
  }

  // Takes the lowest of those `wanted`, if there is one.
  bool take(u64 wanted, siginfo_t& signal) {
    const u64 due = set & wanted;
    if (due == 0) return false;
    signal = info[__builtin_ctzll(due) + 1];
    set &= ~(due & -due);
    return true;
  }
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
  Action actions[kSignals];
  u64 ownable;                 // the signals that it may take
  Waiting<kSignals> deferred;  // those that came while other code ran, or that a program blocks

  bool is_library() const { return key != 0 && !program; }
  bool is_host() const { return key == 0; }
  bool rules(int other_key) const { return (family >> other_key & 1) != 0; }
};

struct Filtering;

// One stay of a thread in a domain or in the host. Calls, filters and handlers nest them.
struct Frame {
  enum class End : u8 { running, returned, fault, thread_exit, exit, dead };

  Frame() = default;
  Frame(Domain& in, u64 its_id) : domain(&in), id(its_id) {}

  Context context;
  Domain* domain = nullptr;
  u64 id = 0;  // tells the domain from a later one with the same key
  Frame* outer = nullptr;
  Filtering* filtering = nullptr;  // the call that this frame filters
  bool loading = false;
  bool own_thread = false;  // the domain made this thread
  bool skip_clone = false;
  End end = End::running;
  i64 value = 0;  // the result, the signal or the status
  u64 fault_address = 0;
  u64 clear_tid = 0;
  std::optional<u64> wait_mask;  // of a wait that a signal has ended, until the filters are done

  bool has_failed() const { return end == End::fault || end == End::exit; }

  void finish(End how, i64 with) {
    end = how;
    value = with;
  }
};

enum Phase : u64 { kOutside, kInMonitor, kBorrowing };

// Each thread has a slot of 2 MiB in the arena, which starts with its Thread.
inline constexpr u64 kSlotSize = u64{1} << 21;
inline constexpr u64 kSlotFs = 0x4000;  // what the monitor's fs points to
inline constexpr u64 kSlotHead = 0x5000;
inline constexpr u64 kSlotStack = 0x10000;
inline constexpr u64 kSlotStackTop = 0xd0000;
// A domain can have a frame put at the very bottom, so the handler needs room below it.
inline constexpr u64 kSlotSignalStack = 0xe0000;
inline constexpr u64 kSlotFrozen = 0x100000;
inline constexpr u64 kSignalStackSize = 0x10000;
inline constexpr u64 kFrozenSize = 0xff000;
inline constexpr u64 kArenaSize = kMaxThreads * kSlotSize;

struct Thread {
  // gates.hpp uses these by offset. The first three are a privbox_delegate_record.
  volatile u64 phase;
  u64 entry_ip;
  u64 entry_sp;
  Context* context;
  u64 monitor_sp;
  View* view;
  volatile u64 pending;  // whether `signal` waits to be delivered
  u64 borrow_sp;
  u64 scratch;

  u32 index;
  u64 serial;
  std::atomic<i32> tid;     // 0 once the slot is free
  std::atomic<u32> inside;  // a bit for the key of each domain that it has a frame in
  Frame* frame;
  std::atomic<u64> armed;              // the edition of the wanted calls that the kernel has
  u64 mask;                            // the signals that the running code believes blocked
  volatile u64 real_mask;              // those that are, or kUnknownMask
  volatile u64 mask_before;            // those that were when `signal` arrived
  std::optional<u64> mask_after_wait;  // while `mask` is that of a sigsuspend or the like
  std::atomic<u64> awaited;            // by sigtimedwait
  u32 state_size;                      // of the XSAVE area in the kernel's last frame
  u64 frozen;                          // bytes in use
  std::atomic<int> held_descriptor;
  Action* vfork_actions;       // such a child shares all memory, but not its handlers
  int vfork_log;               // nor its descriptors
  Waiting<SIGSYS + 1> parked;  // see parked.hpp
  siginfo_t signal;
  siginfo_t trap;
  u64 trap_details[3];       // REG_ERR, REG_TRAPNO, REG_CR2
  stack_t alternate[kKeys];  // what each domain believes to be its signal stack
  Frame base;

  u64 slot() const { return address_of(this); }
};

static_assert(sizeof(Thread) < kSlotFs - kPage);

// Memory that belongs to a key.
struct Region {
  enum Kind : u8 { plain, shared, code, fixed };

  u64 start;
  u64 end;
  int key;
  Kind kind;
};

struct Share {
  u64 id;
  Domain* owner;
};

struct FileId {
  u64 device;
  u64 inode;
};

// A fork leaves this zeroed in the child.
struct Own {
  std::atomic<i64> pid;
  Lock lock;  // for every change to the Monitor; never held while other code runs
  Lock descriptor_lock;
  std::atomic<u32> closing;
  std::atomic<u32> holding;
};

struct Policy;

struct Monitor {
  static constexpr u32 kMaxRegions = 65536;
  static constexpr u32 kMaxMappedFiles = 4096;

  Own* own;
  int key;
  int public_key;
  int argument_key;
  u32 spare_keys;  // allocated, and unused now
  u32 lost_keys;   // may still be on some page
  u64 serial;
  u32 pkru_offset;  // in an XSAVE area
  u64 tls_image;    // the program's thread variables as they start out; public
  u64 tls_size;
  u64 low_page;     // for a 32-bit system call
  u64 stack_limit;  // how far the host's first stack can grow
  u64 stack_top;
  u64 next_fixed;  // a hint for the next heap or stack
  const Policy* policy;
  int log_descriptor;  // of the policy's log, kept for the next exec
  std::atomic<u64> edition;
  u64 pass[kCalls / 64];  // calls that neither a rule nor a filter wants
  std::atomic<u32> thread_count;
  Domain domains[kKeys];  // by key; the host is the first
  Share shares[kKeys];
  std::atomic<u8> signal_owner[kSignals];
  std::atomic<u32> mapped_file_count;
  FileId mapped_files[kMaxMappedFiles];
  u32 region_count;
  Region regions[kMaxRegions];

  Domain& host() { return domains[0]; }
  // Redundant beside no_access(key), and so free to mark the code that the delegate must stop.
  u32 untrusted_mark() const { return no_write(key); }
};

#ifdef PRIVBOX_DOMAIN_TESTING
// The project's tests turn one defence off at a time, to show that the attack is real.
#define PRIVBOX_DOMAIN_PROTECTS(name) ((anchor.disabled & Protection::name) == 0)
struct Protection {
  enum : u64 {
    gate_check = 1,
    thread_identity = 2,
    scan = 4,
    code_copy = 8,
    undumpable = 16,
    file_check = 32,
    freeze = 64,
    caller_rights = 128,
    nesting = 256,
    descriptors = 512,
    foreign_abi = 1024,
  };
};
#else
#define PRIVBOX_DOMAIN_PROTECTS(name) true
#endif

// Of the host's auxiliary vector.
struct Machine {
  u64 vdso;
  u64 features;
  u64 more_features;
  u64 signal_stack;
};

struct alignas(kPage) Anchor {
  // gates.hpp uses these by offset.
  u64 arena;
  View* views;
  u64 vector_mask;
  u64 disabled;  // always 0 outside the tests

  Monitor* monitor;
  std::atomic<u32>* descriptors;  // under key 0, since every close by the host looks there
  Interception interception;
  u32 host_rights;
  Machine machine;
  u64 restorer;  // glibc's, which unwinders know
#ifdef PRIVBOX_DOMAIN_TESTING
  bool unguarded[kCalls];
#endif
};

#define PRIVBOX_HIDDEN [[gnu::visibility("hidden")]]

PRIVBOX_HIDDEN constinit inline Anchor anchor asm("privbox_domain_anchor"){};

// Under key 0. To know it is to be the host, or a signal handler that the kernel has just started.
PRIVBOX_HIDDEN constinit inline u64 secret asm("privbox_domain_secret") = 0;

inline Monitor& the() { return *anchor.monitor; }
inline Lock& big_lock() { return the().own->lock; }
inline Thread& thread_at(u32 index) {
  return *pointer_to<Thread>(anchor.arena + index * kSlotSize);
}

template <class Visit>
void for_each_thread(Visit visit) {
  for (u32 index = 0; index < the().thread_count; ++index) {
    if (thread_at(index).tid != 0) visit(thread_at(index));
  }
}

[[noreturn]] inline void give_up(const char* reason) {
  say("the domain monitor cannot go on: ", reason, ".");
  for (;;) system_call(SYS_exit_group, 125);
}

}  // namespace privbox::monitor
