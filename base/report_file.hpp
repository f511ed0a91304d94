// SPDX-License-Identifier: MIT
// A file that a process writes as it ends. It is opened at start-up, because by the end a server
// has changed its user and directory, and may have a seccomp filter.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>

#include "setting.hpp"

namespace privbox::base {

class ReportFile {
 public:
  // Does nothing if the variable is not set.
  void open(const char* variable, int flags) {
    const char* path = setting(variable);
    if (path == nullptr) return;
    flags_ = flags | O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY;
    const int fd = ::open(path, flags_, 0666);
    if (fd < 0) {
      print(2, "privbox: cannot open %s=%.600s: %s.\n  Name a file that this user can write.\n",
            variable, path, error_text(errno));
      end_process(2);
    }
    if (realpath(path, path_.data()) == nullptr) path_[0] = '\0';
    keep(fd);
  }

  // A new file in a directory that others can write. Returns 0 or -errno, and leaves errno alone.
  i64 create_private(const char* path) {
    flags_ = O_RDWR | O_APPEND | O_NOFOLLOW | O_CLOEXEC;
    system_call(SYS_unlink, address_of(path));
    const i64 fd = system_call(SYS_open, address_of(path), flags_ | O_CREAT | O_EXCL, 0600);
    if (fd < 0) return fd;
    std::strncpy(path_.data(), path, path_.size() - 1);
    keep(static_cast<int>(fd));
    return 0;
  }

  bool is_open() const { return fd_ >= 0; }

  // The program may have closed ours, and got its number for another file. Returns -errno if the
  // file cannot be opened again.
  int descriptor() const {
    if (identify(fd_) == identity_) return fd_;
    return static_cast<int>(system_call(SYS_open, address_of(path_.data()), flags_, 0666));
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

  static std::pair<dev_t, ino_t> identify(int fd) {
    struct stat status {};
    system_call(SYS_fstat, fd, address_of(&status));
    return {status.st_dev, status.st_ino};
  }

  int fd_ = -1;
  int flags_ = 0;
  std::pair<dev_t, ino_t> identity_;
  std::array<char, PATH_MAX> path_{};
};

}  // namespace privbox::base
