// SPDX-License-Identifier: MIT
// What the runtime does around the glibc functions that set handlers, change code or clone.
// Each takes the function to call, and its arguments.
#pragma once

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio_ext.h>
#include <sys/statfs.h>

#include "../signals/signals.hpp"
#include "memory_locks.hpp"

namespace privbox::jit::interposed {

inline void check_stubs() {
  if (Handler::stubs_ran_out) run_natively([] { Runtime::get()->check_stubs(); });
}

template <class Convert>
struct sigaction converted(struct sigaction action, Convert convert) {
  const u64 mask = peek<u64>(address_of(&action.sa_mask));
  const KernelAction raw = convert(
      KernelAction{address_of(action.sa_handler), static_cast<u32>(action.sa_flags), 0, mask});
  if (is_core_handler(address_of(action.sa_handler))) return {};
  action.sa_handler = pointer_to<void(int)>(raw.handler);
  action.sa_flags = static_cast<int>(raw.flags);
  return action;
}

inline int sets_action(int (*next)(int, const struct sigaction*, struct sigaction*), int signal,
                       const struct sigaction* action, struct sigaction* old) {
  if (runs_in_domain) return next(signal, action, old);
  struct sigaction wrapped {};
  if (action != nullptr) {
    wrapped = converted(*action, [signal](KernelAction raw) { return for_kernel(signal, raw); });
    check_stubs();
  }
  const int result = next(signal, action != nullptr ? &wrapped : nullptr, old);
  if (result != 0) return result;
  if (action != nullptr && wrapped.sa_handler == SIG_DFL) install_core_handler(signal);
  if (old != nullptr) *old = converted(*old, for_program);
  return 0;
}

inline u64 sets_handler(u64 (*next)(int, u64), int signal, u64 handler) {
  if (runs_in_domain) return next(signal, handler);
  const u64 wrapped = for_kernel(signal, {handler, 0, 0, 0}).handler;
  check_stubs();
  const u64 old = next(signal, wrapped);
  if (wrapped == 0) install_core_handler(signal);
  return for_program({old, 0, 0, 0}).handler;
}

// Before the call: afterwards, another thread could be running the new code already.
inline void heed_mappings(const SystemCall& call) {
  Runtime* runtime = Runtime::get();
  if (runtime == nullptr) return;
  for_each_distrusted(call, [runtime](Range range) {
    run_natively([&] { runtime->with_box([&](Box& box) { return box.distrust(range); }); });
  });
}

// All arguments are integers or pointers, so one signature passes them on.
using TakesSix = u64(u64, u64, u64, u64, u64, u64);
using TakesSeven = u64(u64, u64, u64, u64, u64, u64, u64);

template <i32 kNumber>
u64 changes_mappings(TakesSix* next, u64 a, u64 b, u64 c, u64 d, u64 e, u64 f) {
  if (!runs_in_domain) opaque (&heed_mappings)({kNumber, {a, b, c, d, e}});
  return next(a, b, c, d, e, f);
}

inline u64 locks_memory(TakesSix* next, u64 flags, u64 b, u64 c, u64 d, u64 e, u64 f) {
  if (runs_in_domain || Runtime::get() == nullptr) return next(flags, b, c, d, e, f);
  const i64 result = run_natively([flags] { return lock_program_memory(static_cast<int>(flags)); });
  if (result == 0) return 0;
  errno = static_cast<int>(-result);
  return ~u64{0};
}

// A write to /proc/PID/mem can change any code, and looks like any other write.
inline void heed_writable_file(int fd, u64 path) {
  if (fd < 0 || runs_in_domain || Runtime::get() == nullptr) return;
  const std::string_view name = pointer_to<const char>(path);
  if (name != "mem" && !name.ends_with("/mem")) return;
  struct statfs system {};
  system_call(SYS_fstatfs, fd, address_of(&system));
  if (system.f_type != PROC_SUPER_MAGIC) return;
  run_natively([] {
    Runtime::get()->give_up(fail(EBUSY, "the program may change its code through /proc/PID/mem"));
  });
}

inline u64 after_open(u64 fd, u64 path, u64 flags) {
  if ((flags & O_ACCMODE) != O_RDONLY) opaque (&heed_writable_file)(static_cast<int>(fd), path);
  return fd;
}

// Argument `kPath` is the path, and the flags follow it.
template <int kPath>
u64 opens(TakesSix* next, u64 a, u64 b, u64 c, u64 d, u64 e, u64 f) {
  return after_open(next(a, b, c, d, e, f), kPath == 0 ? a : b, kPath == 0 ? b : c);
}

inline u64 opens_stream(TakesSix* next, u64 path, u64 mode, u64 c, u64 d, u64 e, u64 f) {
  const u64 stream = next(path, mode, c, d, e, f);
  if (stream == 0 || runs_in_domain) return stream;
  FILE* file = pointer_to<FILE>(stream);
  if (__fwritable(file) != 0) opaque (&heed_writable_file)(fileno(file), path);
  return stream;
}

inline u64 clones(TakesSeven* next, u64 function, u64 stack, u64 flags, u64 argument, u64 parent_id,
                  u64 tls, u64 child_id) {
  if (!runs_in_domain) note_clone_flags(flags);
  return next(function, stack, flags, argument, parent_id, tls, child_id);
}

inline u64 makes_watched_call(TakesSeven* next, const SystemCall& call, u64 f) {
  const u64 number = call.number;
  const auto& rest = call.arguments;
  const auto make = [&](u64 b) { return next(number, rest[0], b, rest[2], rest[3], rest[4], f); };
  switch (call.number) {
    case SYS_open: return after_open(make(rest[1]), rest[0], rest[1]);
    case SYS_openat: return after_open(make(rest[1]), rest[1], rest[2]);
    case SYS_rt_sigaction: {
      const u64 result = change_action(call, make);
      check_stubs();
      return result;
    }
    default:
      note_clone_flags(clone_flags(call));
      heed_mappings(call);
      return make(rest[1]);
  }
}

inline u64 makes_any_call(TakesSeven* next, u64 number, u64 a, u64 b, u64 c, u64 d, u64 e, u64 f) {
  const SystemCall call{static_cast<i32>(number), {a, b, c, d, e}};
  const bool is_watched =
      !runs_in_domain && Runtime::get() != nullptr &&
      (is_native_system_call(number) || call.number == SYS_open || call.number == SYS_openat);
  if (is_watched) return opaque(&makes_watched_call)(next, call, f);
  return next(number, a, b, c, d, e, f);
}

}  // namespace privbox::jit::interposed
