// SPDX-License-Identifier: MIT
#pragma once

#include <sys/socket.h>
#include <sys/types.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "../support/posix.hpp"

namespace bench {

// Where a server is to listen: a free loopback port, or a Unix socket in its directory.
enum class Transport { tcp, unix_socket };

// How to start a server. The word ADDRESS in the command or a file stands for the port or the path.
struct Launch {
  std::vector<std::string> command;                // a bare name is looked up beside this program
  std::map<std::string, std::string> variables{};  // it inherits none of Privbox's
  std::map<std::string, std::string> files{};      // for its directory: the text of each name
};

// A server that runs as a child, in a scratch directory, and ends with its owner.
class ServerProcess {
 public:
  ServerProcess(Launch launch, Transport transport);
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess();

  // Waits until the server listens.
  [[nodiscard]] std::vector<File> connect(size_t count) const;

  // Ends the server in good order, and returns the lines that its processes wrote to PRIVBOX_STATS.
  std::vector<std::string> stop();

  [[nodiscard]] pid_t pid() const { return pid_; }

  // The server and its workers.
  [[nodiscard]] std::vector<pid_t> processes() const;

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

// User and system time of all their threads, by the scheduler's clock.
double cpu_ns(std::span<const pid_t> processes);

std::vector<pid_t> threads_of(std::span<const pid_t> processes);

}  // namespace bench
