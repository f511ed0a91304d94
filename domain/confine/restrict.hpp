// SPDX-License-Identifier: MIT
// What the first launcher has the kernel enforce, for itself and for all that it starts.
#pragma once

#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mntent.h>

#include <cstdio>

#include "../inside/runtime.hpp"
#include "../start/confined.hpp"

namespace privbox::confine {

using namespace monitor;

// Programs, libraries and locales, and what glibc reads to size itself.
inline constexpr const char* kSystemRoots[] = {"r/usr",
                                               "r/bin",
                                               "r/sbin",
                                               "r/lib",
                                               "r/lib64",
                                               "r/etc/alternatives",
                                               "r/etc/ld.so.cache",
                                               "r/etc/ld.so.preload",
                                               "r/etc/localtime",
                                               "r/etc/timezone",
                                               "r/etc/locale.alias",
                                               "r/etc/os-release",
                                               "r/etc/debian_version",
                                               "r/etc/ssl/certs",
                                               "r/etc/ssl/openssl.cnf",
                                               "r/sys/devices/system/cpu",
                                               "r/sys/kernel/mm/transparent_hugepage",
                                               "r/proc/cpuinfo",
                                               "r/proc/meminfo",
                                               "r/proc/stat",
                                               "r/proc/filesystems",
                                               "r/proc/sys/kernel/ngroups_max",
                                               "r/proc/sys/vm/overcommit_memory",
                                               "w/dev/null",
                                               "w/dev/zero",
                                               "w/dev/full",
                                               "w/dev/random",
                                               "w/dev/urandom",
                                               "w/dev/tty"};

template <class... Parts>
[[noreturn]] void refuse(int status, Parts... parts) {
  say(parts..., ".");
  for (;;) system_call(SYS_exit_group, status);
}

inline constexpr int kUsage = 2;
inline constexpr int kCannotRun = 126;
inline constexpr int kNotFound = 127;

// Passes on the result of a system call that worked.
inline i64 require(i64 result, const char* step) {
  if (result >= 0) return result;
  refuse(kCannotRun, "cannot confine a program: ", step, ": ",
         std::strerror(static_cast<int>(-result)),
         result == -EMFILE ? ".\n  Raise the limit with ulimit -n" : "");
}

inline bool overlap(const char* one, const char* other) {
  return is_beneath(one, other) || is_beneath(other, one);
}

// Through these a program could read the monitor's memory, or rewrite it for the next exec.
inline void check_root(const char* root) {
  const bool writes = root[0] == 'w';
  const char* flag = writes ? "--dir " : "--read ";
  const char* path = root + 1;
  struct stat status {};
  if (stat(path, &status) != 0) refuse(kUsage, flag, path, ": ", std::strerror(errno));
  FILE* mounts = setmntent("/proc/self/mounts", "re");
  if (mounts == nullptr && errno != ENOENT) require(-errno, "reading /proc/self/mounts");
  if (mounts == nullptr) refuse(kCannotRun, "cannot confine a program without /proc. Mount it");
  while (const mntent* mount = getmntent(mounts)) {
    const std::string_view type = mount->mnt_type;
    const bool is_window =
        type == "proc" || type == "debugfs" || type == "tracefs" || (writes && type == "sysfs");
    const bool has_devices = type == "devtmpfs" && is_beneath(mount->mnt_dir, path);
    const bool is_harmless = is_beneath(path, "/proc/sys") && !writes;
    if (has_devices || (is_window && !is_harmless && overlap(mount->mnt_dir, path))) {
      refuse(kUsage, flag, path, " reaches into ", mount->mnt_dir,
             ", which shows the monitor's memory.\n  Name the directories that the program needs");
    }
  }
  endmntent(mounts);
  if (!writes) return;
  const auto check_file = [&](const char* file) {
    char real[PATH_MAX];
    if (file[0] != '/') return;
    if (realpath(file, real) != nullptr) file = real;
    if (!is_beneath(file, path)) return;
    refuse(kUsage, flag, path, " holds ", file,
           ", which the monitor loads.\n  Name a directory further down");
  };
  for (const char* file : {"/etc/ld.so.cache", "/etc/ld.so.preload", "/proc/self/exe"})
    check_file(file);
  for_each_object([&](const HostObject& object) { check_file(object.name); });
}

// As of Linux 6.12, whose headers may not be here.
namespace landlock {
inline constexpr int kVersion = 6;
inline constexpr u64 kAll = (1 << 15) - 1;  // all but ioctl on devices, which the monitor decides
inline constexpr u64 kExecute = 1 << 0;
inline constexpr u64 kWriteFile = 1 << 1;
inline constexpr u64 kReadFile = 1 << 2;
inline constexpr u64 kReadDirectory = 1 << 3;
inline constexpr u64 kMakeDevices = 1 << 6 | 1 << 11;
inline constexpr u64 kTruncate = 1 << 14;
inline constexpr u64 kScopes = 3;  // signals, and abstract sockets

struct [[gnu::packed]] Beneath {
  u64 allowed;
  int descriptor;
};

inline void allow(int ruleset, const char* path, u64 rights) {
  const Descriptor file(system_call(SYS_open, path, O_PATH | O_CLOEXEC));
  struct stat status {};
  if (file.get() == -ENOENT || file.get() == -ENOTDIR || file.get() == -EACCES) return;
  require(system_call(SYS_fstat, require(file.get(), path), &status), path);
  if (!S_ISDIR(status.st_mode)) rights &= kExecute | kWriteFile | kReadFile | kTruncate;
  const Beneath rule{rights, file.get()};
  if (const i64 error = system_call(SYS_landlock_add_rule, ruleset, 1, &rule, 0)) {
    refuse(kCannotRun, "cannot allow ", path, ": ", std::strerror(static_cast<int>(-error)));
  }
}
}  // namespace landlock

inline void restrict_files(std::span<const char* const> roots) {
  using namespace landlock;
  const i64 version = system_call(SYS_landlock_create_ruleset, 0, 0, 1);
  if (version == -ENOSYS || version == -EOPNOTSUPP || require(version, "Landlock") < kVersion) {
    refuse(kCannotRun,
           "cannot confine a program: the kernel has no Landlock, or an older one than 6.12's.\n"
           "  Add landlock to the kernel's lsm= parameter");
  }
  const u64 handled[] = {kAll, 0, kScopes};
  const Descriptor ruleset(
      require(system_call(SYS_landlock_create_ruleset, handled, sizeof handled, 0), "Landlock"));
  for (const char* root : roots) {
    allow(ruleset.get(), root + 1,
          root[0] == 'w' ? kAll & ~kMakeDevices & ~kExecute : kReadFile | kReadDirectory);
  }
  // The kernel runs nothing but the launcher.
  allow(ruleset.get(), "/proc/self/exe", kExecute | kReadFile);
  allow(ruleset.get(), inside::kLoader, kExecute | kReadFile);
  system_call(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  const i64 result = system_call(SYS_landlock_restrict_self, ruleset.get(), 0);
  if (result == -E2BIG)
    refuse(kCannotRun, "cannot confine a program: it is in 16 Landlock sandboxes already");
  require(result, "Landlock");
}

// Root keeps what a server needs to own its files, take its port and become another user.
inline void drop_capabilities() {
  constexpr u32 kKept = 1 << CAP_CHOWN | 1 << CAP_DAC_OVERRIDE | 1 << CAP_FOWNER | 1 << CAP_KILL |
                        1 << CAP_SETGID | 1 << CAP_SETUID | 1 << CAP_NET_BIND_SERVICE;
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct sets[2] = {};
  system_call(SYS_capget, &header, sets);
  sets[0] = {sets[0].effective & kKept, sets[0].permitted & kKept, 0};
  sets[1] = {};
  require(system_call(SYS_capset, &header, sets), "dropping capabilities");
}

// Syscall User Dispatch hangs on one byte and ends at exec. Behind it, seccomp refuses for good
// what the rules always deny and the monitor never needs.
inline void back_with_seccomp() {
  constexpr u32 kSetThreadArea = 243;
  constexpr u32 kDeny = SECCOMP_RET_ERRNO | EPERM;
  sock_filter code[128];
  u16 size = 0;
  const auto add = [&](int operation, u32 value, int if_true = 0, int if_false = 0) {
    code[size++] = {static_cast<u16>(operation), static_cast<u8>(if_true),
                    static_cast<u8>(if_false), value};
  };
  u32 denied[100];
  int count = 0;
  for (u32 number = 0; number < kCalls; ++number) {
    const Rule& rule = kRules[number];
    const bool needed = number == SYS_pkey_alloc || number == SYS_pkey_free ||
                        number == SYS_process_vm_readv || number == SYS_personality;
    if (rule.name != nullptr && rule.program == nullptr && !needed) denied[count++] = number;
  }
  add(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch));
  add(BPF_JMP | BPF_JEQ, AUDIT_ARCH_X86_64, 2, 0);
  add(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr));
  add(BPF_JMP | BPF_JEQ, kSetThreadArea, count + 2, count + 3);
  add(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr));
  add(BPF_JMP | BPF_JGE, kCalls, count + 1, 0);
  for (int index = 0; index < count; ++index) add(BPF_JMP | BPF_JEQ, denied[index], count - index);
  add(BPF_RET, SECCOMP_RET_ALLOW);
  add(BPF_RET, kDeny);
  const sock_fprog program{size, code};
  const i64 result = system_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program);
  if (result == -ENOSYS || result == -EINVAL) {
    refuse(kCannotRun, "cannot confine a program: the kernel has no seccomp filters");
  }
  require(result, "installing a seccomp filter");
}

}  // namespace privbox::confine
