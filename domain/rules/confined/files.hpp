// SPDX-License-Identifier: MIT
// The files of a confined program. Landlock decides what it opens, creates, links and removes, and
// the monitor says why. What Landlock does not cover, the monitor decides: modes, owners, times,
// attributes, watches and the names of sockets.
#pragma once

#include <sys/inotify.h>
#include <sys/un.h>

#include "log.hpp"

namespace privbox::monitor {

// While the monitor relies on a descriptor, no thread of the program closes or replaces it.
class Held {
 public:
  Held(Thread& thread, int descriptor) : thread_(thread) {
    Own& own = *the().own;
    const Locked locked(own.descriptor_lock);
    while (own.closing != 0) system_call(SYS_sched_yield);
    thread.held_descriptor = descriptor;
    ++own.holding;
  }
  Held(const Held&) = delete;
  ~Held() {
    thread_.held_descriptor = -1;
    --the().own->holding;
  }

 private:
  Thread& thread_;
};

template <class Close>
i64 while_none_held(u32 first, u32 last, Close close) {
  Own& own = *the().own;
  for (;; system_call(SYS_sched_yield)) {
    const Locked locked(own.descriptor_lock);
    bool held = false;
    if (own.holding != 0) {
      for_each_thread([&](const Thread& thread) {
        const int descriptor = thread.held_descriptor;
        held = held || (descriptor >= 0 && word(descriptor) >= first && word(descriptor) <= last);
      });
    }
    if (held) continue;
    ++own.closing;
    break;
  }
  const i64 result = close();
  --own.closing;
  return result;
}

// A descriptor of the monitor's. The program shares the table, and may have had it held.
class Temporary {
 public:
  explicit Temporary(i64 number) : number_(static_cast<int>(number)) {}
  Temporary(const Temporary&) = delete;
  ~Temporary() { reset(-EBADF); }

  void reset(i64 number) {
    if (number_ >= 0)
      while_none_held(number_, number_, [this] { return system_call(SYS_close, number_); });
    number_ = static_cast<int>(number);
  }

  // Or -errno.
  int get() const { return number_; }

 private:
  int number_;
};

inline i64 rule_confined_close(Call& call) {
  const int descriptor = call.integer(call.number == SYS_close ? 0 : 1);
  int& log = log_descriptor(call.thread);
  if (call.integer(0) == log) return -EBADF;
  return while_none_held(descriptor, descriptor, [&] {
    if (descriptor == log) {
      const i64 moved = duplicate_log(log);
      if (moved < 0) return moved;
      system_call(SYS_close, std::exchange(log, static_cast<int>(moved)));
    }
    return system_call(call.number, call[0], call[1], call[2]);
  });
}

inline i64 rule_close_range(Call& call) {
  const u32 first = call[0];
  const u32 last = call[1];
  const u32 log = log_descriptor(call.thread);
  if ((call[2] & ~u64{CLOSE_RANGE_CLOEXEC}) != 0 || first > last) return -EINVAL;
  return while_none_held(first, last, [&] {
    if (first < log) system_call(SYS_close_range, first, std::min(last, log - 1), call[2]);
    return last > log ? system_call(SYS_close_range, std::max(first, log + 1), last, call[2]) : 0;
  });
}

inline i64 locate(int base, const char* path, bool follows = true) {
  return system_call(SYS_openat, base, path, O_PATH | O_CLOEXEC | (follows ? 0 : O_NOFOLLOW));
}

// Logs why, if the policy is what keeps the program from this path. A change to a name is a change
// to its directory.
inline bool report_if_denied(int base, const char* path, bool writes, bool is_about_name) {
  char parent[kMaxPath];
  char name[NAME_MAX + 2];
  char real[kMaxPath];
  Temporary file(is_about_name ? -ENOENT : locate(base, path));
  const bool by_parent = file.get() < 0 && split_path(path, parent, name);
  if (by_parent) file.reset(locate(base, parent));
  const i64 length = file.get() >= 0 ? real_path(file.get(), real) : -1;
  if (length <= 0 || real[0] != '/' || is_allowed(real, writes)) return false;
  Writer(parent) << real << (by_parent && length > 1 ? "/" : "") << (by_parent ? name : "");
  report_path(parent, writes, real);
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
    if (path != nullptr) denied |= report_if_denied(where.base(call), path, writes, is_about_name);
  }
  return denied ? -EACCES : result;
}

// A program that asks first must hear what an open would say.
inline i64 rule_confined_access(Call& call) {
  const i64 result = call.impersonate();
  const PathArgument where = paths_of(call).first;
  const int mode = call.integer(where.path + 1);
  if (result != 0 || (mode & (R_OK | W_OK)) == 0) return result;
  i64 ignored = 0;
  const char* path = freeze_path(call, where.path, ignored);
  if (path == nullptr || *path == '\0') return result;
  return report_if_denied(where.base(call), path, (mode & W_OK) != 0, false) ? -EACCES : 0;
}

// Makes the call if the descriptor is no file, or one under --dir.
inline i64 call_if_writable(Call& call, int descriptor) {
  const Held held(call.thread, descriptor);
  char real[kMaxPath];
  if (const i64 length = real_path(descriptor, real); length < 0) return length;
  struct stat status {};
  if ((call.number == SYS_chmod || call.number == SYS_fchmod || call.number == SYS_fchmodat) &&
      (system_call(SYS_fstat, descriptor, &status) != 0 || !S_ISDIR(status.st_mode))) {
    drop_set_id_bits(call, call.number == SYS_fchmodat ? 2 : 1);
  }
  const bool is_device = is_beneath(real, "/dev") && !is_beneath(real, "/dev/shm");
  if (real[0] != '/' || (is_allowed(real, true) && !is_device)) return call.impersonate();
  report_path(real, true, real);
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
  const Temporary file(is_base && base != AT_FDCWD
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
  const Temporary file(locate(AT_FDCWD, path, follows));
  result = file.get() < 0 ? file.get() : stage_descriptor(call, file.get());
  if (result < 0) return result;
  call[where.path] = result;
  if (call.number == SYS_lgetxattr) call.number = SYS_getxattr;
  if (call.number == SYS_llistxattr) call.number = SYS_listxattr;
  const Held held(call.thread, file.get());
  char real[kMaxPath];
  if (const i64 length = real_path(file.get(), real); length < 0) return length;
  if (real[0] != '/' || is_allowed(real, false)) return call.impersonate();
  report_path(real, false, real);
  return -EACCES;
}

inline i64 deny_network() {
  report_once("the network. To allow it: --network");
  return -EACCES;
}

inline i64 rule_confined_bind(Call& call) {
  const u64 size = static_cast<u32>(call[2]);
  if (size > sizeof(sockaddr_storage)) return -EINVAL;
  const i64 frozen = call.freeze(call[1], size);
  if (frozen < 0) return frozen;
  call[1] = frozen;
  sockaddr_storage storage{};
  std::memcpy(&storage, pointer_to<void>(frozen), std::min<u64>(size, sizeof(sockaddr_un)));
  const auto& local = reinterpret_cast<sockaddr_un&>(storage);
  if (local.sun_family != AF_UNIX && !call.domain().network) return deny_network();
  const i64 result = call.impersonate();
  if (result == -EACCES && local.sun_family == AF_UNIX)
    report_if_denied(AT_FDCWD, local.sun_path, true, true);
  return result;
}

// `address` is the caller's, and `use(address, size)` puts the checked one in its place.
template <class Use>
i64 call_with_address(Call& call, u64 address, u32 size, Use use) {
  if (size > sizeof(sockaddr_storage)) return -EINVAL;
  const i64 frozen = call.freeze(address, size);
  if (frozen < 0) return frozen;
  use(frozen, size);
  sockaddr_storage storage{};
  std::memcpy(&storage, pointer_to<void>(frozen), std::min<u64>(size, sizeof(sockaddr_un)));
  auto& local = reinterpret_cast<sockaddr_un&>(storage);
  // A socket that it inherited leads only where it led then.
  if (local.sun_family != AF_UNIX && size != 0 && !call.domain().network) return deny_network();
  if (local.sun_family != AF_UNIX || local.sun_path[0] == '\0') return call.impersonate();
  const Temporary file(locate(AT_FDCWD, local.sun_path));
  if (file.get() < 0) return file.get();
  Writer(local.sun_path) << "/proc/thread-self/fd/" << file.get();
  const i64 staged = call.stage(&local, sizeof local);
  if (staged < 0) return staged;
  use(staged, sizeof local);
  return call_if_writable(call, file.get());
}

inline i64 rule_confined_address(Call& call) {
  const int index = call.number == SYS_connect ? 1 : 4;
  if (call[index] == 0) return call.impersonate();
  return call_with_address(call, call[index], call[index + 1], [&](u64 address, u32 size) {
    call[index] = address;
    call[index + 1] = size;
  });
}

inline i64 rule_confined_sendmsg(Call& call) {
  msghdr* header = freeze_message(call);
  if (header == nullptr) return -EFAULT;
  if (header->msg_name == nullptr) return call.impersonate();
  return call_with_address(call, address_of(header->msg_name), header->msg_namelen,
                           [&](u64 address, u32 size) {
                             header->msg_name = pointer_to<void>(address);
                             header->msg_namelen = size;
                           });
}

// One message at a time, which the call's contract allows.
inline i64 rule_sendmmsg(Call& call) {
  if (call.integer(2) == 0) return 0;
  const u64 first = call[1];
  call.number = SYS_sendmsg;
  call[2] = call[3];
  const i64 sent = call.domain().program ? rule_confined_sendmsg(call) : rule_sendmsg(call);
  if (sent < 0) return sent;
  return call.write(first + offsetof(mmsghdr, msg_len), static_cast<u32>(sent)) ? 1 : -EFAULT;
}

inline i64 rule_confined_socket(Call& call) {
  const int family = call.integer(0);
  const bool known =
      family == AF_UNIX || family == AF_INET || family == AF_INET6 || family == AF_NETLINK;
  if (!known) return -EAFNOSUPPORT;
  return family == AF_UNIX || call.domain().network ? call.impersonate() : deny_network();
}

// TCP_ZEROCOPY_RECEIVE changes mappings.
inline i64 rule_confined_socket_option(Call& call) {
  return call.integer(1) == kTcpLevel && call.integer(2) == 35 ? -ENOPROTOOPT : call.impersonate();
}

// Terminals and sockets, less what types into a terminal or takes one over.
inline i64 rule_confined_ioctl(Call& call) {
  constexpr u32 kCloneFile = 0x40049409;
  const u32 request = call[1];
  const bool is_terminal = (request >> 8 & 0xff) == 'T' && request != TIOCSTI &&
                           request != TIOCLINUX && request != TIOCCONS && request != TIOCSETD &&
                           request != TIOCVHANGUP && request != TIOCGPTPEER;
  const bool is_socket = request >> 8 == 0x89;
  return is_terminal || is_socket || request == kCloneFile ? call.impersonate() : -ENOTTY;
}

}  // namespace privbox::monitor
