// SPDX-License-Identifier: MIT
// What the files of libprivbox-batch.so share. It holds the replies to accepted sockets, and reads
// nothing ahead: bytes cannot be put back, and nothing says what an unknown program does next.
#pragma once

#include <linux/filter.h>

#include <privbox/batch.hpp>

#include "../preload/next.hpp"

namespace privbox::preload {

using namespace batch::core;

// Whether sockets may still be batched in this process.
bool is_batching();

// Ends that, with every byte delivered. Says why, once.
void end_batching(const char* reason);

// Gives the calling thread its loop, or ends the process if a demanded back end is missing.
void start_thread();

// Before another process gets the descriptors.
void share_all_sockets();

// Before a call that may end the process.
void deliver_everything();

// Before a message that may carry descriptors.
void share_sockets_in(const msghdr* message);

void before_close_range(u32 first, u32 last);

// These end batching if code could write behind our back. The second looks at what is new.
void check_first_code();
void check_new_code(Loop& loop);

// While it is not 0, no turn is batched.
constinit inline std::atomic<u32> forks_under_way;

// How many of the program's handlers this thread has run.
constinit inline thread_local Relaxed<u32> handlers_run [[gnu::tls_model("initial-exec")]];

// Before the program installs a seccomp filter. Null stands for the strict mode.
void before_filter(const sock_fprog* filter);

// Makes sure that a thread will send what the caller holds for too long. False if there is none.
bool keep_watch();
bool is_watched();
void stop_watch();
void forget_watch();

// False in the child of a vfork.
bool owns_memory();

// The arguments of a call that is passed on as it came.
struct Call {
  std::array<long, 6> arguments;
  std::array<long, 19> saved;
  const void* caller;

  int fd(int index = 0) const { return static_cast<int>(arguments[index]); }

  template <class Target>
  Target* pointer(int index) const {
    return pointer_to<Target>(arguments[index]);
  }
};

}  // namespace privbox::preload

// Defines `name` as: run `before`, which sees `call`, and jump to the hidden function. That leaves
// no frame, so it suits any signature, vfork, and the loader's functions that look at their caller.
#define PRIVBOX_BEFORE(name, before)                                                      \
  extern "C" [[gnu::used]] void* before_##name##_call(                                    \
      [[maybe_unused]] const privbox::preload::Call& call) {                              \
    before;                                                                               \
    return reinterpret_cast<void*>(PRIVBOX_NEXT(void(), name));                           \
  }                                                                                       \
  asm(".pushsection .text; .globl " #name "; .type " #name ", @function; " #name          \
      ": .cfi_startproc; endbr64; lea before_" #name                                      \
      "_call(%rip), %r11; jmp privbox_forward; .cfi_endproc; .size " #name ", . - " #name \
      "; .popsection");

// Defines `name`, whose arguments are at most six integers or pointers, as: return `answer` if
// there is one, or else call the hidden function.
#define PRIVBOX_ANSWER(name, answer)                                                       \
  PRIVBOX_EXPORT long own_##name(long, long, long, long, long, long) asm(#name);           \
  long own_##name(long a, long b, long c, long d, long e, long f) {                        \
    if (const Answer known = (answer)) return with_errno(*known);                          \
    return PRIVBOX_NEXT(long(long, long, long, long, long, long), name)(a, b, c, d, e, f); \
  }
