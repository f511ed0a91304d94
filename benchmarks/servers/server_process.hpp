// SPDX-License-Identifier: MIT
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "../support/posix.hpp"

namespace bench {

// Where a server is to listen: a free loopback port, or a Unix socket in its directory.
enum class Transport { tcp, unix_socket };

// The values of PRIVBOX_MODE and PRIVBOX_GUARDS.
struct Boxing {
  std::string mode = "off";
  std::string guards = "full";
};

// A server that runs as a child, in a scratch directory, and ends with its owner.
class ServerProcess {
 public:
  // The word ADDRESS in the command stands for the port or the path. A program's name is
  // looked up beside this one.
  ServerProcess(std::vector<std::string> command, const Boxing& boxing, Transport transport);
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess();

  // Waits until the server listens.
  [[nodiscard]] std::vector<File> connect(size_t count) const;

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] double cpu_ns() const;

  // Those that a boxed build runs in the box: memcached's workers, or else the main thread.
  [[nodiscard]] std::vector<pid_t> loop_threads() const;

  // A line of /proc/PID/privbox, or 0 on a kernel without it.
  [[nodiscard]] uint64_t box_count(const std::string& name) const;

  // Leaves one CPU to the calling client and the others to servers, if there are several.
  static void reserve_cpus();

 private:
  std::string choose_address(Transport transport);

  std::string directory_;
  sockaddr_storage address_{};
  socklen_t address_size_ = 0;
  pid_t pid_ = -1;
};

}  // namespace bench
