// SPDX-License-Identifier: MIT
#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "../support/posix.hpp"
#include "protocols.hpp"

namespace bench {

using Clock = std::chrono::steady_clock;
using Latencies = std::vector<Clock::duration>;

// Keeps one request in flight on each socket, and throws at a wrong or missing reply.
class Client {
 public:
  // With `reconnect`, each request has a connection of its own.
  Client(std::vector<File> sockets, Protocol protocol, std::function<File()> reconnect = {});

  // Returns when every reply is in, so the server is idle between runs.
  Latencies run(size_t requests, Clock::time_point deadline = Clock::time_point::max());

 private:
  struct Stream {
    File socket;
    size_t sent = 0;
    Exchange exchange{};
    size_t received = 0;
    Clock::time_point started{};
  };

  void watch(size_t index);
  void send_next(size_t index);
  bool receive(Stream& stream);

  Protocol protocol_;
  std::function<File()> reconnect_;
  File epoll_;
  std::vector<char> buffer_;
  std::vector<Stream> streams_;
};

}  // namespace bench
