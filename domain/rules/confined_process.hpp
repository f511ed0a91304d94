// SPDX-License-Identifier: MIT
// A confined program's exec, and its settings.
#pragma once

#include <sys/prctl.h>

#include "../inside/elf.hpp"
#include "../monitor/signals.hpp"
#include "confined_files.hpp"

namespace privbox::monitor {

// Before each of the program's variables, so that the launcher's own loader knows none of them.
inline constexpr char kVariableMark = '=';

// What exec would say. The launcher reads the file again, inside the domain.
inline i64 check_runnable(const char* path) {
  if (const i64 error = sys(SYS_faccessat2, AT_FDCWD, path, X_OK, AT_EACCESS)) return error;
  const Temporary file(sys(SYS_open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  if (file.get() == -EACCES) report_if_denied(AT_FDCWD, path, false, false);
  if (file.get() < 0) return file.get();
  Elf64_Ehdr header{};
  if (sys(SYS_pread64, file.get(), &header, sizeof header, 0) < 0) return -EACCES;
  return std::memcmp(&header, "#!", 2) == 0 || inside::is_runnable(header) ? 0 : -ENOEXEC;
}

inline bool is_own_program(const char* path) { return std::strcmp(path, "/proc/self/exe") == 0; }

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

// The kernel runs the launcher again, which starts the monitor and then maps the program.
inline i64 exec_launcher(Call& call, const char* path, u64 arguments, u64 variables) {
  const Policy& policy = *the().policy;
  const u64 count = policy.launcher.size();
  auto* list = reinterpret_cast<u64*>(call.make_room(8 * (count + 1)));
  if (list == nullptr) return -E2BIG;
  if (const i64 listed = freeze_list(call, arguments); listed < 0) return listed;
  if (call.make_room(8) == nullptr) return -E2BIG;
  u64* environment = pointer_to<u64>(call.frozen_end());
  const i64 listed = freeze_list(call, variables);
  if (listed < 0 || call.make_room(8) == nullptr) return listed < 0 ? listed : -E2BIG;
  if (const i64 error = mark_variables(call, {environment, word(listed)})) return error;
  for (u64 index = 0; index <= count; ++index) {
    const char* text = index < count ? policy.launcher[index] : path;
    const i64 staged = call.stage(text, std::strlen(text) + 1);
    if (staged < 0) return staged;
    list[index] = staged;
  }
  const i64 launcher = call.stage("/proc/self/exe", sizeof "/proc/self/exe");
  if (launcher < 0) return launcher;
  sys(SYS_fcntl, policy.log_descriptor, F_SETFD, 0);
  static_cast<CallPacket&>(call) = {SYS_execve, {word(launcher), word(list), word(environment)}};
  return call.impersonate();
}

inline i64 rule_exec(Call& call) {
  const int first = call.number == SYS_execveat ? 1 : 0;
  i64 result = 0;
  const char* path = freeze_path(call, first, result);
  if (path == nullptr) return result;
  char real[kMaxPath];
  if (first != 0 && call.integer(0) != AT_FDCWD && *path != '/') {
    const Temporary file(*path != '\0' ? locate(call.integer(0), path)
                                       : sys(SYS_fcntl, call[0], F_DUPFD_CLOEXEC, 0));
    result = file.get() < 0 ? file.get() : real_path(file.get(), real);
    if (result < 0) return result;
    path = real;
  }
  if (is_own_program(path)) path = the().policy->program;
  result = check_runnable(path);
  return result != 0 ? result : exec_launcher(call, path, call[first + 1], call[first + 2]);
}

inline i64 rule_confined_readlink(Call& call) {
  const int index = call.number == SYS_readlinkat ? 1 : 0;
  i64 result = 0;
  const char* path = freeze_path(call, index, result);
  if (path == nullptr || !is_own_program(path)) return call.impersonate();
  if (call.integer(index + 2) <= 0) return -EINVAL;
  const char* program = the().policy->program;
  const u64 size = std::min<u64>(std::strlen(program), call.integer(index + 2));
  const i64 staged = call.stage(program, size);
  return staged >= 0 && copy_out(call.thread, call.domain(), call[index + 1],
                                 pointer_to<void>(staged), size)
             ? static_cast<i64>(size)
             : -EFAULT;
}

inline i64 rule_prctl(Call& call) {
  switch (call.integer(0)) {
    case PR_GET_NAME:
    case PR_GET_DUMPABLE:
    case PR_GET_NO_NEW_PRIVS:
    case PR_GET_TIMERSLACK:
    case PR_CAPBSET_READ: return call.impersonate();
    case PR_SET_NAME:
    case PR_SET_PDEATHSIG:
    case PR_GET_PDEATHSIG:
    case PR_SET_KEEPCAPS:
    case PR_GET_KEEPCAPS:
    case PR_SET_NO_NEW_PRIVS:
    case PR_SET_TIMERSLACK:
    case PR_SET_CHILD_SUBREAPER:
    case PR_GET_CHILD_SUBREAPER: return call.domain().program ? call.impersonate() : -EPERM;
    // Servers ask for this after setuid, and complain if it fails. It has no effect.
    case PR_SET_DUMPABLE: return call.domain().program ? 0 : -EPERM;
    default: return -EPERM;
  }
}

// A change of identity resets the process to the system's setting for core dumps.
inline i64 rule_credentials(Call& call) {
  const i64 result = call.impersonate();
  sys(SYS_prctl, PR_SET_DUMPABLE, 0);
  return result;
}

}  // namespace privbox::monitor
