// SPDX-License-Identifier: MIT
// A file that a process writes as it ends. It is opened at start-up, because by the end a server
// has changed its user and directory, and may have a seccomp filter.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <csignal>
#include <utility>

#include "setting.hpp"

namespace privbox::base {

// Runs `write`, which returns 0 or -errno. A closed pipe or a limit on a file's size would also
// raise a signal, and the program's end is not ours to change.
template <class Write>
i64 without_write_signals(Write write) {
  const u64 raised = u64{1} << (SIGPIPE - 1) | u64{1} << (SIGXFSZ - 1);
  u64 before = 0;
  system_call(SYS_rt_sigprocmask, SIG_BLOCK, address_of(&raised), address_of(&before), 8);
  const i64 result = write();
  const timespec no_wait{};
  while (result < 0 &&
         system_call(SYS_rt_sigtimedwait, address_of(&raised), 0, address_of(&no_wait), 8) > 0) {
  }
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, address_of(&before), 0, 8);
  return result;
}

class ReportFile {
 public:
  // Does nothing if the variable is not set.
  void open(const char* variable, int flags) {
    const char* path = setting(variable);
    if (path == nullptr) return;
    name_ = variable;
    flags_ = flags | O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY;
    const int fd = ::open(path, flags_, 0666);
    if (fd < 0) {
      complain("cannot open ", variable, "=", Clipped{path, 600}, ": ", error_text(errno),
               ".\n  Name a file that this user can write.");
      end_process(2);
    }
    if (realpath(path, path_.data()) == nullptr) path_[0] = '\0';
    keep(fd);
  }

  // A new file in a directory that others can write. Returns 0 or -errno, and leaves errno alone.
  i64 create_private(const char* path) {
    name_ = "the map for perf";
    flags_ = O_RDWR | O_APPEND | O_NOFOLLOW | O_CLOEXEC;
    system_call(SYS_unlink, address_of(path));
    const i64 fd = system_call(SYS_open, address_of(path), flags_ | O_CREAT | O_EXCL, 0600);
    if (fd < 0) return fd;
    std::strncpy(path_.data(), path, path_.size() - 1);
    keep(static_cast<int>(fd));
    return 0;
  }

  bool is_open() const { return fd_ >= 0; }

  // Whether no other process has claimed the file. A claim ends at exec, and no child inherits it.
  bool claim() const {
    if (S_ISCHR(status_of(fd_).st_mode)) return true;
    struct flock whole {};
    whole.l_type = F_WRLCK;
    const i64 result = system_call(SYS_fcntl, fd_, F_SETLK, address_of(&whole));
    return result != -EAGAIN && result != -EACCES;
  }

  void close() { system_call(SYS_close, std::exchange(fd_, -1)); }

  // In one write, so that processes that share the file do not interleave. What does not fit is
  // taken back, so that the rest of the file still opens.
  void append(const char* data, u64 size) const {
    with_descriptor([&](int fd) {
      u64 done = 0;
      i64 written = 0;
      while (done < size && (written >= 0 || written == -EINTR)) {
        written = system_call(SYS_write, fd, address_of(data) + done, size - done);
        done += std::max<i64>(written, 0);
      }
      if (done == size) return i64{0};
      const i64 end = system_call(SYS_lseek, fd, 0, SEEK_CUR);
      if (done != 0 && end == system_call(SYS_lseek, fd, 0, SEEK_END)) {
        system_call(SYS_ftruncate, fd, end - done);
      }
      return written;
    });
  }

  // Leaves what `write(fd)` writes, or nothing if that returns -errno.
  template <class Write>
  void replace(Write write) const {
    with_descriptor([&](int fd) {
      // Not where it is empty anyway, since a seccomp filter may forbid the call.
      if (status_of(fd).st_size != 0) system_call(SYS_ftruncate, fd, 0);
      const i64 result = write(fd);
      if (result < 0) system_call(SYS_ftruncate, fd, 0);
      return result;
    });
  }

  // Runs `use(fd)`, which returns 0 or -errno, and tells of the first failure.
  template <class Use>
  void with_descriptor(Use use) const {
    without_write_signals([&] {
      // The program may have closed ours, and got its number for another file.
      const bool is_lost = identify(fd_) != identity_;
      const i64 fd = is_lost ? system_call(SYS_open, address_of(path_.data()), flags_, 0666) : fd_;
      const i64 result = fd < 0 ? fd : use(static_cast<int>(fd));
      if (is_lost && fd >= 0) system_call(SYS_close, fd);
      if (result < 0 && !has_failed_.exchange(true)) {
        complain("cannot write ", name_, ": ", error_text(result), ".\n  ",
                 fd < 0
                     ? "The program closed it. Name a file that it can open again at its end."
                     : "It needs a file with room, within `ulimit -f`, or a pipe with a reader.");
      }
      return result;
    });
  }

 private:
  // Out of the way of the descriptors that the program expects to get.
  void keep(int fd) {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlim_t lowest = std::clamp<rlim_t>(limit.rlim_cur, 8, 1024) - 8;
    fd_ = static_cast<int>(system_call(SYS_fcntl, fd, F_DUPFD_CLOEXEC, lowest));
    if (fd_ < 0) {
      fd_ = fd;
    } else {
      system_call(SYS_close, fd);
    }
    identity_ = identify(fd_);
  }

  static struct stat status_of(int fd) {
    struct stat status {};
    system_call(SYS_fstat, fd, address_of(&status));
    return status;
  }

  static std::pair<dev_t, ino_t> identify(int fd) {
    const struct stat status = status_of(fd);
    return {status.st_dev, status.st_ino};
  }

  const char* name_ = nullptr;
  mutable std::atomic<bool> has_failed_ = false;
  int fd_ = -1;
  int flags_ = 0;
  std::pair<dev_t, ino_t> identity_;
  std::array<char, PATH_MAX> path_{};
};

}  // namespace privbox::base
