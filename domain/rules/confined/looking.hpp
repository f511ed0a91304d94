// SPDX-License-Identifier: MIT
// Landlock lets a program stat any file, read any link and open anything with O_PATH. So the
// monitor finds the file, holds its descriptor, judges that, and makes the call on it.
#pragma once

#include "files.hpp"

namespace privbox::monitor {

inline bool is_own_program(const char* path) { return std::strcmp(path, "/proc/self/exe") == 0; }

// What it may read, the directories on the way there, and its own process.
inline bool is_visible_path(Confinement& confinement, const char* real) {
  const auto leads_to = [real](const char* root) { return is_beneath(root + 1, real); };
  return real[0] != '/' || is_allowed(confinement, real, false) ||
         std::ranges::any_of(confinement.policy.roots, leads_to) ||
         is_beneath(real, Text<32>("/proc/", system_call(SYS_getpid)).data());
}

// What it was started with, a file that has lost its name, and a link to what is visible.
inline bool is_visible_anyway(Confinement& confinement, const char* real,
                              const struct stat& status) {
  const auto& streams = confinement.policy.streams;
  const FileId file{status.st_dev, status.st_ino};
  char other[kMaxPath];
  if (status.st_nlink == 0 || std::find(streams.begin(), streams.end(), file) != streams.end()) {
    return true;
  }
  if (!S_ISLNK(status.st_mode)) {
    return system_call(SYS_getcwd, other, sizeof other) > 0 && is_beneath(other, real);
  }
  const Temporary target(confinement.holds, locate(AT_FDCWD, real));
  struct stat behind {};
  return real_path(target.get(), other) > 0 && system_call(SYS_fstat, target.get(), &behind) == 0 &&
         (is_visible_path(confinement, other) ||
          (!S_ISLNK(behind.st_mode) && is_visible_anyway(confinement, other, behind)));
}

// Landlock has allowed such a descriptor, or the program inherited it.
inline bool is_really_open(int descriptor) {
  const i64 flags = system_call(SYS_fcntl, descriptor, F_GETFL);
  return flags >= 0 && (flags & O_PATH) == 0;
}

// For a held descriptor. Returns 0, or -errno. Programs look at many directories that they do not
// need, so those are not logged.
inline i64 check_visible(Confinement& confinement, int descriptor, bool logs) {
  char real[kMaxPath];
  if (const i64 length = real_path(descriptor, real); length < 0) return length;
  if (is_visible_path(confinement, real)) return 0;
  struct stat status {};
  if (const i64 error = system_call(SYS_fstat, descriptor, &status)) return error;
  if (is_visible_anyway(confinement, real, status)) return 0;
  if (logs && !S_ISDIR(status.st_mode)) report_path(confinement, real, false, real);
  return -EACCES;
}

// The same call about a descriptor.
inline CallPacket about_descriptor(const CallPacket& call, int descriptor) {
  const u64* given = call.arguments;
  const u64 file = word(descriptor);
  const u64 none = address_of("");
  switch (call.number) {
    case SYS_stat:
    case SYS_lstat: return {SYS_fstat, {file, given[1]}};
    case SYS_newfstatat: return {call.number, {file, none, given[2], given[3] | AT_EMPTY_PATH}};
    case SYS_statx:
      return {call.number, {file, none, given[2] | AT_EMPTY_PATH, given[3], given[4]}};
    case SYS_statfs: return {SYS_fstatfs, {file, given[1]}};
    case SYS_access: return {SYS_faccessat2, {file, none, given[1], AT_EMPTY_PATH}};
    case SYS_faccessat: return {SYS_faccessat2, {file, none, given[2], AT_EMPTY_PATH}};
    case SYS_faccessat2: return {call.number, {file, none, given[2], given[3] | AT_EMPTY_PATH}};
    case SYS_readlink: return {SYS_readlinkat, {file, none, given[1], given[2]}};
    case SYS_readlinkat: return {call.number, {file, none, given[2], given[3]}};
    case SYS_chdir: return {SYS_fchdir, {file}};
    default: return call;
  }
}

// `is_given` if the descriptor is the program's, and not one that the monitor has just found.
inline i64 look_at(Call& call, int descriptor, bool is_given, bool logs = true) {
  Confinement& confinement = call.monitor.confinement;
  const Held held(confinement.holds, call.thread, descriptor);
  if (descriptor != AT_FDCWD && !(is_given && is_really_open(descriptor))) {
    if (const i64 error = check_visible(confinement, descriptor, logs)) return error;
  }
  static_cast<CallPacket&>(call) = about_descriptor(call, descriptor);
  return call.impersonate();
}

inline i64 rule_look_at_descriptor(Call& call) { return look_at(call, call.integer(0), true); }

// `path` is frozen.
inline i64 look_up_and_at(Call& call, const char* path, bool logs = true) {
  Confinement& confinement = call.monitor.confinement;
  const PathArgument where = paths_of(call).first;
  const int base = where.base(call);
  const bool follows = where.follows_links(call);
  const bool takes_empty =
      call.number == SYS_readlinkat ||
      (where.follows >= 0 && (call.integer(where.follows) & AT_EMPTY_PATH) != 0);
  if (*path == '\0') return takes_empty ? look_at(call, base, true, logs) : -ENOENT;
  // As in a walk through a tree: an entry of a directory that it has open.
  if (base != AT_FDCWD && !follows && std::strchr(path, '/') == nullptr &&
      std::strcmp(path, "..") != 0) {
    const Held held(confinement.holds, call.thread, base);
    call[where.path] = address_of(path);
    if (is_really_open(base)) return call.impersonate();
  }
  if (follows && is_own_program(path)) path = confinement.policy.program;
  const Temporary file(confinement.holds, locate(base, path, follows));
  if (file.get() < 0) return file.get();
  const i64 result = look_at(call, file.get(), false, logs);
  // That is how Linux says of a descriptor that it is no link.
  return call.number == SYS_readlinkat && result == -ENOENT ? -EINVAL : result;
}

inline i64 rule_look(Call& call) {
  const PathArgument where = paths_of(call).first;
  const bool may_be_null = where.follows >= 0 && (call.integer(where.follows) & AT_EMPTY_PATH) != 0;
  i64 result = 0;
  const char* path =
      may_be_null && call[where.path] == 0 ? "" : freeze_path(call, where.path, result);
  return path != nullptr ? look_up_and_at(call, path) : result;
}

// A program that asks first must hear what an open would say.
inline i64 rule_confined_access(Call& call) {
  const PathArgument where = paths_of(call).first;
  const int base = where.base(call);
  const int rights = call.integer(where.path + 1) & (R_OK | W_OK);
  i64 result = 0;
  const char* path = freeze_path(call, where.path, result);
  if (path == nullptr) return result;
  result = look_up_and_at(call, path, rights == 0);
  if ((result != 0 && result != -EACCES) || rights == 0 || *path == '\0') return result;
  const bool writes = (rights & W_OK) != 0;
  return report_if_denied(call.monitor.confinement, base, path, writes, false) ? -EACCES : result;
}

inline i64 rule_confined_readlink(Call& call) {
  const int index = static_cast<u8>(paths_of(call).first.path);
  i64 result = 0;
  const char* path = freeze_path(call, index, result);
  if (path == nullptr) return result;
  if (call.integer(index + 2) <= 0) return -EINVAL;
  if (!is_own_program(path)) return look_up_and_at(call, path);
  const char* program = call.monitor.confinement.policy.program;
  const u64 size = std::min<u64>(std::strlen(program), call.integer(index + 2));
  const i64 staged = call.stage(program, size);
  return staged >= 0 && copy_out(call.thread, call.domain(), call[index + 1],
                                 pointer_to<void>(staged), size)
             ? static_cast<i64>(size)
             : -EFAULT;
}

}  // namespace privbox::monitor
