// SPDX-License-Identifier: MIT
// A confined program's exec runs the launcher again.
#pragma once

#include "looking.hpp"
#include "runnable.hpp"

namespace privbox::monitor {

// Before each of the program's variables, so that the launcher's own loader knows none of them.
inline constexpr char kVariableMark = '=';
inline constexpr u64 kLongestState = 320;

// Freezes a list of pointers, without its null. Returns how many there are, or -errno.
inline i64 freeze_list(Call& call, u64 list) {
  for (i64 count = 0;; ++count) {
    u64 item = 0;
    if (list != 0 && !call.read(list + 8 * count, item)) return -EFAULT;
    if (item == 0) return count;
    if (touches_arena(item, 1)) return -EFAULT;
    if (call.stage(&item, sizeof item) < 0) return -E2BIG;
  }
}

inline i64 mark_variables(Call& call, std::span<u64> variables) {
  for (u64& variable : variables) {
    // The mark is the last byte of a word, and the text follows at once.
    char* mark = call.make_room(8);
    const i64 text = mark != nullptr ? call.freeze_text(variable, 32 * kPage) : -E2BIG;
    if (text < 0) return text == -EFAULT ? text : -E2BIG;
    mark[7] = kVariableMark;
    variable = address_of(mark + 7);
  }
  return 0;
}

// The launcher's state, and what it cannot learn from the kernel: where the log is, and which of
// the signals that the monitor handles are ignored.
inline void write_state(Call& call, char (&state)[kLongestState]) {
  i64 ignored = 0;
  for (int number = 1; number <= SIGSYS; ++number) {
    if (actions_of(&call.thread, call.domain())[number].handler == kIgnore)
      ignored |= static_cast<i64>(signal_bit(number) & kTraps);
  }
  Writer(state) << call.monitor.confinement.policy.launcher[1] << ':'
                << log_descriptor(call.monitor.confinement, call.thread) << ',' << ignored;
}

// The kernel runs the launcher again, which starts the monitor and then maps the program.
inline i64 exec_launcher(Call& call, const char* path, u64 arguments, u64 variables) {
  const Policy& policy = call.monitor.confinement.policy;
  const u64 count = policy.launcher.size();
  auto* list = reinterpret_cast<u64*>(call.make_room(8 * (count + 1)));
  if (list == nullptr) return -E2BIG;
  if (const i64 listed = freeze_list(call, arguments); listed < 0) return listed;
  if (call.make_room(8) == nullptr) return -E2BIG;
  u64* environment = pointer_to<u64>(call.frozen_end());
  const i64 listed = freeze_list(call, variables);
  if (listed < 0 || call.make_room(8) == nullptr) return listed < 0 ? listed : -E2BIG;
  if (const i64 error = mark_variables(call, {environment, word(listed)})) return error;
  char state[kLongestState];
  write_state(call, state);
  for (u64 index = 0; index <= count; ++index) {
    const char* text = index < count ? policy.launcher[index] : path;
    if (index == 1) text = state;
    const i64 staged = call.stage(text, std::strlen(text) + 1);
    if (staged < 0) return staged;
    list[index] = staged;
  }
  const i64 launcher = call.stage("/proc/self/exe", sizeof "/proc/self/exe");
  if (launcher < 0) return launcher;
  system_call(SYS_fcntl, log_descriptor(call.monitor.confinement, call.thread), F_SETFD, 0);
  return_parked_to_kernel(call.monitor.lock, call.thread, call.domain());
  static_cast<CallPacket&>(call) = {SYS_execve, {word(launcher), word(list), word(environment)}};
  return call.impersonate();
}

// The launcher opens the program by a path. Returns its length, or -errno.
inline i64 path_for_execveat(Confinement& confinement, int base, const char* path, int flags,
                             char (&real)[kMaxPath]) {
  if (*path == '\0' && (flags & AT_EMPTY_PATH) == 0) return -ENOENT;
  const Temporary file(confinement.holds, *path != '\0' || base == AT_FDCWD
                                              ? locate(base, *path != '\0' ? path : ".",
                                                       (flags & AT_SYMLINK_NOFOLLOW) == 0)
                                              : system_call(SYS_fcntl, base, F_DUPFD_CLOEXEC, 0));
  if (file.get() < 0) return file.get();
  struct stat status {};
  system_call(SYS_fstat, file.get(), &status);
  if (S_ISLNK(status.st_mode)) return -ELOOP;
  if (!S_ISREG(status.st_mode)) return -EACCES;
  if (status.st_nlink != 0) return real_path(file.get(), real);
  report_once(confinement, "running a file that has no name. No flag allows it.");
  return -EACCES;
}

// Such a path would lead nowhere by the time that the launcher opens it.
inline bool is_closed_by_exec(std::string_view path) {
  if (!path.starts_with("/dev/fd/") && !path.starts_with("/proc/self/fd/")) return false;
  path.remove_prefix(path.find("fd/") + 3);
  const u64 descriptor = take_number(path, 10);
  return system_call(SYS_fcntl, descriptor, F_GETFD) == FD_CLOEXEC;
}

inline i64 rule_exec(Call& call) {
  const int first = call.number == SYS_execveat ? 1 : 0;
  const int flags = first != 0 ? call.integer(4) : 0;
  if ((flags & ~(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW)) != 0) return -EINVAL;
  i64 result = 0;
  const char* path = freeze_path(call, first, result);
  if (path == nullptr) return result;
  if (is_own_program(path) && flags == 0) path = call.monitor.confinement.policy.program;
  char real[kMaxPath];
  const int base = first != 0 && *path != '/' ? call.integer(0) : AT_FDCWD;
  const bool needs_name = *path == '\0' || base != AT_FDCWD || is_closed_by_exec(path);
  if (first != 0 || needs_name) {
    result = path_for_execveat(call.monitor.confinement, base, path, flags, real);
    if (result < 0) return result;
    if (needs_name) path = real;
  }
  result = check_runnable(call.monitor.confinement, path);
  return result != 0 ? result : exec_launcher(call, path, call[first + 1], call[first + 2]);
}

}  // namespace privbox::monitor
