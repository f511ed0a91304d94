// SPDX-License-Identifier: MIT
// The files of a confined program. Landlock decides what it opens, creates, links and removes, and
// the monitor says why. What Landlock does not cover, the monitor decides: modes, owners, times,
// attributes and watches.
#pragma once

#include <sys/inotify.h>

#include "descriptors.hpp"

namespace privbox::monitor {

inline i64 locate(int base, const char* path, bool follows = true) {
  return system_call(SYS_openat, base, path, O_PATH | O_CLOEXEC | (follows ? 0 : O_NOFOLLOW));
}

// Logs why, if the policy is what keeps the program from this path. A change to a name is a change
// to its directory.
inline bool report_if_denied(Confinement& confinement, int base, const char* path, bool writes,
                             bool is_about_name) {
  char parent[kMaxPath];
  char name[NAME_MAX + 2];
  char real[kMaxPath];
  Temporary file(confinement.holds, is_about_name ? -ENOENT : locate(base, path));
  const bool by_parent = file.get() < 0 && split_path(path, parent, name);
  if (by_parent) file.reset(locate(base, parent));
  const i64 length = file.get() >= 0 ? real_path(file.get(), real) : -1;
  if (length <= 0 || real[0] != '/' || is_allowed(confinement, real, writes)) return false;
  Writer(parent) << real << (by_parent && length > 1 ? "/" : "") << (by_parent ? name : "");
  report_path(confinement, parent, writes, real);
  return true;
}

// Nothing that the program leaves behind runs as its user.
inline void drop_set_id_bits(Call& call, int index) { call[index] &= ~u64{S_ISUID | S_ISGID}; }

inline i64 rule_confined_path(Call& call) {
  switch (call.number) {
    case SYS_creat:
    case SYS_mknod: drop_set_id_bits(call, 1); break;
    case SYS_open:
    case SYS_mknodat: drop_set_id_bits(call, 2); break;
    case SYS_openat: drop_set_id_bits(call, 3); break;
    default: break;
  }
  const i64 result = call.impersonate();
  if (result != -EACCES && result != -EXDEV) return result;
  const PathArguments& paths = paths_of(call);
  const bool opens =
      call.number == SYS_open || call.number == SYS_openat || call.number == SYS_creat;
  const bool writes = !opens || (open_flags(call) & (O_ACCMODE | O_CREAT | O_TRUNC)) != 0;
  bool denied = false;
  for (const PathArgument& where : {paths.first, paths.second}) {
    i64 ignored = 0;
    const char* path = where.path >= 0 ? freeze_path(call, where.path, ignored) : nullptr;
    const bool is_about_name = !opens && call.number != SYS_truncate;
    if (path != nullptr)
      denied |=
          report_if_denied(call.monitor.confinement, where.base(call), path, writes, is_about_name);
  }
  return denied ? -EACCES : result;
}

// Makes the call if the descriptor is no file, or one under --dir.
inline i64 call_if_writable(Call& call, int descriptor) {
  const Held held(call.monitor.confinement.holds, call.thread, descriptor);
  char real[kMaxPath];
  if (const i64 length = real_path(descriptor, real); length < 0) return length;
  struct stat status {};
  if ((call.number == SYS_chmod || call.number == SYS_fchmod || call.number == SYS_fchmodat) &&
      (system_call(SYS_fstat, descriptor, &status) != 0 || !S_ISDIR(status.st_mode))) {
    drop_set_id_bits(call, call.number == SYS_fchmodat ? 2 : 1);
  }
  const bool is_device = is_beneath(real, "/dev") && !is_beneath(real, "/dev/shm");
  if (real[0] != '/' || (is_allowed(call.monitor.confinement, real, true) && !is_device))
    return call.impersonate();
  report_path(call.monitor.confinement, real, true, real);
  return -EACCES;
}

inline i64 rule_confined_descriptor(Call& call) { return call_if_writable(call, call.integer(0)); }

inline i64 rule_confined_metadata(Call& call) {
  const PathArgument where = paths_of(call).first;
  if (where.directory >= 0 && call[where.path] == 0) return rule_confined_descriptor(call);
  i64 result = 0;
  const char* path = freeze_path(call, where.path, result);
  if (path == nullptr) return result;
  const bool is_base =
      *path == '\0' && where.follows >= 0 && (call.integer(where.follows) & AT_EMPTY_PATH) != 0;
  const int base = where.base(call);
  const Temporary file(call.monitor.confinement.holds,
                       is_base && base != AT_FDCWD
                           ? system_call(SYS_fcntl, base, F_DUPFD_CLOEXEC, 0)
                           : locate(base, is_base ? "." : path, where.follows_links(call)));
  if (file.get() < 0) return file.get();
  result = stage_descriptor(call, file.get());
  if (result < 0) return result;
  // That path ends at the file itself, even if it is a link, but it must be followed.
  call[where.path] = result;
  if (where.follows >= 0) call[where.follows] &= ~u64{AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH};
  if (call.number == SYS_lchown) call.number = SYS_chown;
  if (call.number == SYS_lsetxattr) call.number = SYS_setxattr;
  if (call.number == SYS_lremovexattr) call.number = SYS_removexattr;
  return call_if_writable(call, file.get());
}

// Reads attributes, or watches, if the file could be opened for reading.
inline i64 rule_confined_inspection(Call& call) {
  const PathArgument where = paths_of(call).first;
  i64 result = 0;
  const char* path = freeze_path(call, where.path, result);
  if (path == nullptr) return result;
  bool follows = where.follows_links(call);
  if (call.number == SYS_inotify_add_watch) {
    follows = (call[2] & IN_DONT_FOLLOW) == 0;
    call[2] &= ~u64{IN_DONT_FOLLOW};
  }
  const Temporary file(call.monitor.confinement.holds, locate(AT_FDCWD, path, follows));
  result = file.get() < 0 ? file.get() : stage_descriptor(call, file.get());
  if (result < 0) return result;
  call[where.path] = result;
  if (call.number == SYS_lgetxattr) call.number = SYS_getxattr;
  if (call.number == SYS_llistxattr) call.number = SYS_listxattr;
  const Held held(call.monitor.confinement.holds, call.thread, file.get());
  char real[kMaxPath];
  if (const i64 length = real_path(file.get(), real); length < 0) return length;
  if (real[0] != '/' || is_allowed(call.monitor.confinement, real, false))
    return call.impersonate();
  report_path(call.monitor.confinement, real, false, real);
  return -EACCES;
}

}  // namespace privbox::monitor
