// SPDX-License-Identifier: MIT
// A domain's paths. The kernel resolves each to a descriptor, inside the domain's folder if it has
// one. The monitor checks that, and the call is made on it, so a link swapped in later is too late.
#pragma once

#include <linux/magic.h>
#include <linux/openat2.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <climits>
#include <string_view>

#include "../../base/elf_file.hpp"
#include "descriptors.hpp"

namespace privbox::monitor {

inline constexpr const char* kLibraryRoots[] = {"/lib", "/lib64", "/usr/lib", "/usr/lib64",
                                                "/usr/local/lib"};

// Where a call has a path.
struct PathArgument {
  static constexpr int kAlways = -1;
  static constexpr int kNever = -2;

  signed char path = -1;
  signed char directory = -1;
  signed char follows = kAlways;  // or the argument that may have AT_SYMLINK_NOFOLLOW

  bool follows_links(const Call& call) const {
    return follows < 0 ? follows == kAlways : (call.integer(follows) & AT_SYMLINK_NOFOLLOW) == 0;
  }

  int base(const Call& call) const { return directory < 0 ? AT_FDCWD : call.integer(directory); }
};

struct PathArguments {
  PathArgument first;
  PathArgument second;
};

// In table.hpp.
inline const PathArguments& paths_of(const Call& call);

// Returns the frozen path, or null and the reason.
inline const char* freeze_path(Call& call, int index, i64& error) {
  const i64 frozen = call.freeze_text(call[index]);
  if (frozen < 0) error = frozen;
  return frozen < 0 ? nullptr : pointer_to<const char>(frozen);
}

// A path that leads to the very file of a descriptor.
inline i64 stage_descriptor(Call& call, int descriptor, const char* name = nullptr) {
  char path[NAME_MAX + 64];
  Writer writer(path);
  writer << "/proc/thread-self/fd/" << descriptor;
  if (name != nullptr) writer << '/' << name;
  return call.stage(path, writer.size() + 1);
}

// Splits off the last component. False if that is no name in a directory.
inline bool split_path(const char* path, char (&parent)[kMaxPath], char (&name)[NAME_MAX + 2]) {
  u64 end = std::strlen(path);
  while (end != 0 && path[end - 1] == '/') --end;
  u64 start = end;
  while (start != 0 && path[start - 1] != '/') --start;
  const u64 length = std::min<u64>(end - start, NAME_MAX + 1);
  std::memcpy(name, path + start, length);
  name[length] = '\0';
  std::memcpy(parent, start != 0 ? path : ".", std::max<u64>(start, 1));
  parent[std::max<u64>(start, 1)] = '\0';
  return length != 0 && std::strcmp(name, ".") != 0 && std::strcmp(name, "..") != 0;
}

// These show the process's memory, or the kernel's, whatever the keys.
inline bool is_kernel_window(int descriptor) {
  struct statfs system {};
  if (system_call(SYS_fstatfs, descriptor, &system) != 0) return true;
  switch (system.f_type) {
    case PROC_SUPER_MAGIC:
    case SYSFS_MAGIC:
    case DEBUGFS_MAGIC:
    case TRACEFS_MAGIC:
    case BPF_FS_MAGIC:
    case CGROUP_SUPER_MAGIC:
    case CGROUP2_SUPER_MAGIC:
    case BINFMTFS_MAGIC: return true;
    default: return false;
  }
}

// To write a file that the host has mapped is to write its code or its constants.
inline bool may_use(MappedFiles& mapped_files, int descriptor, bool writes) {
  struct stat status {};
  if (is_kernel_window(descriptor) || system_call(SYS_fstat, descriptor, &status) != 0)
    return false;
  if (S_ISBLK(status.st_mode)) return false;
  if (!S_ISCHR(status.st_mode)) return !writes || !mapped_files.has({status.st_dev, status.st_ino});
  // null, zero, full, random and urandom
  const u64 device = status.st_rdev - 0x100;
  return device == 3 || device == 5 || (device >= 7 && device <= 9);
}

inline bool is_beneath(std::string_view path, std::string_view root) {
  return path.starts_with(root) &&
         (path.size() == root.size() || path[root.size()] == '/' || root == "/");
}

// Returns the length, or -errno.
inline i64 real_path(int descriptor, char (&path)[kMaxPath]) {
  char link[64];
  Writer(link) << "/proc/thread-self/fd/" << descriptor;
  const i64 length = system_call(SYS_readlink, link, path, sizeof path - 1);
  path[std::max<i64>(length, 0)] = '\0';
  return length == -ENOENT ? -EBADF : length;
}

// What the dynamic loader needs, which is all that a library's constructor gets. The system's
// libraries are for every domain, and others only for one whose parent can open any file.
inline i64 open_library(MappedFiles& mapped_files, const Domain& domain, const char* path,
                        u64 flags) {
  Descriptor file(system_call(SYS_open, path, O_PATH | O_CLOEXEC));
  const bool is_cache = std::strcmp(path, "/etc/ld.so.cache") == 0;
  char real[kMaxPath];
  if (domain.parent->files != Files::all && !is_cache) {
    if (file.get() < 0 || real_path(file.get(), real) < 0) return -ENOENT;
    const auto holds = [&real](const char* root) { return is_beneath(real, root); };
    if (std::ranges::none_of(kLibraryRoots, holds)) return -ENOENT;
  }
  struct stat status {};
  if (file.get() < 0) return file.get();
  if (!may_use(mapped_files, file.get(), false) || system_call(SYS_fstat, file.get(), &status) != 0)
    return -EACCES;
  // The loader looks only at the directories that it searches.
  if ((flags & O_PATH) != 0) return S_ISDIR(status.st_mode) ? file.release() : -EACCES;
  if (!S_ISREG(status.st_mode)) return -EACCES;
  Writer(real) << "/proc/thread-self/fd/" << file.get();
  file.reset(system_call(SYS_open, real, O_RDONLY | O_CLOEXEC));
  if (file.get() < 0 || is_cache) return file.release();
  const ElfFile elf(file.get());
  return elf.is_elf() && elf.header().e_type == ET_DYN ? file.release() : -EACCES;
}

// Opens a path as the domain sees it. Returns a descriptor that nobody owns yet, or -errno.
inline i64 open_for(Descriptors& descriptors, MappedFiles& mapped_files, const Domain& domain,
                    int base, const char* path, u64 flags, u64 mode = 0) {
  if (domain.files == Files::none) return -EACCES;
  const bool from_base = base != AT_FDCWD && path[0] != '/';
  Pins pins(descriptors, domain);
  if (from_base && !pins.add(base, false)) return -EBADF;
  if (!from_base && domain.files == Files::folder && !pins.add_folder()) return -EBADF;
  if ((flags & O_PATH) != 0) flags &= O_PATH | O_DIRECTORY | O_NOFOLLOW;
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  open_how how{flags | O_CLOEXEC, creates ? mode & 0777 : 0, RESOLVE_NO_MAGICLINKS};
  if ((flags & O_PATH) == 0) how.flags |= O_NOCTTY;
  if (domain.files == Files::folder) how.resolve |= from_base ? RESOLVE_BENEATH : RESOLVE_IN_ROOT;
  if (!from_base) base = domain.files == Files::folder ? domain.folder : AT_FDCWD;
  i64 opened = -EAGAIN;
  // The kernel gives up on `..` when it sees a rename anywhere.
  for (int attempt = 0; attempt < 64 && opened == -EAGAIN; ++attempt) {
    opened = system_call(SYS_openat2, base, path, &how, sizeof how);
  }
  if (opened < 0) return opened == -EXDEV ? -EACCES : opened;
  Descriptor file(opened);
  return may_use(mapped_files, file.get(), (flags & O_ACCMODE) != O_RDONLY) ? file.release()
                                                                            : -EACCES;
}

inline int open_flags(const Call& call) {
  if (call.number == SYS_creat) return O_CREAT | O_WRONLY | O_TRUNC;
  return call.integer(paths_of(call).first.path + 1);
}

inline i64 rule_open(Call& call) {
  const PathArgument where = paths_of(call).first;
  const u32 flags = open_flags(call);
  const u64 mode = call[where.path + (call.number == SYS_creat ? 1 : 2)];
  i64 result = 0;
  const char* path = freeze_path(call, where.path, result);
  if (path == nullptr) return result;
  if (call.frame.loading && (flags & ~O_CLOEXEC) == O_RDONLY) {
    result = open_library(call.monitor.mapped_files, call.domain(), path, flags);
    if (result >= 0 || call.domain().files == Files::none) {
      return call.monitor.descriptors.adopt(call.domain(), result);
    }
  }
  // Nothing is cut before it has been checked.
  result = open_for(call.monitor.descriptors, call.monitor.mapped_files, call.domain(),
                    where.base(call), path, flags & ~O_TRUNC, mode);
  if (result >= 0 && (flags & O_TRUNC) != 0) system_call(SYS_ftruncate, result, 0);
  return call.monitor.descriptors.adopt(call.domain(), result);
}

// Replaces the path with one through `file`. Returns 0, or -errno.
inline i64 resolve(Call& call, PathArgument where, Descriptor& file) {
  i64 result = 0;
  const char* path = freeze_path(call, where.path, result);
  if (path == nullptr) return result;
  if (*path == '\0') return -ENOENT;
  char parent[kMaxPath];
  char name[NAME_MAX + 2];
  const bool follows = where.follows_links(call);
  const bool named = !follows && split_path(path, parent, name);
  const u64 flags = O_PATH | (call.number == SYS_truncate ? O_WRONLY : 0);
  file.reset(open_for(call.monitor.descriptors, call.monitor.mapped_files, call.domain(),
                      where.base(call), named ? parent : path, flags));
  const bool looks = call.number == SYS_newfstatat || call.number == SYS_stat;
  if (file.get() < 0 && call.frame.loading && looks && follows) {
    file.reset(open_library(call.monitor.mapped_files, call.domain(), path, O_PATH));
  }
  if (file.get() < 0) return file.get();
  if (call.number == SYS_truncate && !may_use(call.monitor.mapped_files, file.get(), true))
    return -EACCES;
  result = stage_descriptor(call, file.get(), named ? name : (follows ? nullptr : "."));
  if (result < 0) return result;
  call[where.path] = result;
  return 0;
}

inline i64 rule_path(Call& call) {
  const PathArguments& where = paths_of(call);
  if (call.number == SYS_linkat && call.integer(4) != 0) return -EINVAL;
  if (call.number == SYS_chmod || call.number == SYS_fchmodat) call[where.first.path + 1] &= 01777;
  Descriptor first;
  Descriptor second;
  if (const i64 error = resolve(call, where.first, first)) return error;
  if (where.second.path >= 0) {
    if (const i64 error = resolve(call, where.second, second)) return error;
  }
  return call.impersonate();
}

// With an empty or a null path, these calls are about the descriptor.
inline i64 rule_path_or_descriptor(Call& call) {
  if (call[1] != 0) {
    i64 error = 0;
    const char* path = freeze_path(call, 1, error);
    if (path == nullptr) return error;
    call[1] = address_of(path);
    if (*path != '\0') return rule_path(call);
  }
  Pins pins(call.monitor.descriptors, call.domain());
  return pins.add(call.integer(0)) ? call.impersonate() : -EBADF;
}

inline i64 rule_fchmod(Call& call) {
  call[1] &= 01777;
  return call.impersonate();
}

// The working directory is the whole process's. In a folder, it is the root.
inline i64 rule_getcwd(Call& call) {
  const bool loads_anything = call.frame.loading && call.domain().parent->files == Files::all;
  if (call.domain().files == Files::all || loads_anything) return call.impersonate();
  if (call[1] < 2) return -ERANGE;
  return call.write(call[0], "/") ? 2 : -EFAULT;
}

}  // namespace privbox::monitor
