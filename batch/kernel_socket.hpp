// SPDX-License-Identifier: MIT
// What the kernel says of a socket, and how it is made to take bytes that were promised.
#pragma once

#include <fcntl.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>

#include <climits>

#include "transfer.hpp"

namespace privbox::batch::core {

// Returns the length of the value, or -errno.
template <class Value>
i64 get_option(int fd, int level, int name, Value& value) {
  socklen_t length = sizeof value;
  const i64 error =
      system_call(SYS_getsockopt, fd, level, name, address_of(&value), address_of(&length));
  return error != 0 ? error : length;
}

inline int option(int fd, int level, int name) {
  int value = -1;
  get_option(fd, level, name, value);
  return value;
}

inline void set_option(int fd, int level, int name, int value) {
  system_call(SYS_setsockopt, fd, level, name, address_of(&value), sizeof value);
}

// Non-blocking, and either TCP with no layer such as kernel TLS on it, or a Unix stream.
inline bool is_bare_stream(int fd) {
  std::array<char, 16> layer;
  const i64 layer_length = get_option(fd, IPPROTO_TCP, TCP_ULP, layer);
  const bool is_bare =
      layer_length == 0 || (layer_length < 0 && option(fd, SOL_SOCKET, SO_DOMAIN) == AF_UNIX &&
                            option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM);
  const i64 flags = is_bare ? system_call(SYS_fcntl, fd, F_GETFL) : 0;
  return flags > 0 && (flags & O_NONBLOCK) != 0;
}

struct SendBuffer {
  u32 size;
  u32 used;

  static SendBuffer of(int fd) {
    std::array<u32, SK_MEMINFO_VARS> memory{};
    get_option(fd, SOL_SOCKET, SO_MEMINFO, memory);
    return {memory[SK_MEMINFO_SNDBUF],
            std::max(memory[SK_MEMINFO_WMEM_QUEUED], memory[SK_MEMINFO_WMEM_ALLOC])};
  }

  u32 room() const { return size - std::min(size, used); }
};

// The most that the kernel charges a send buffer for one write.
constexpr u64 charge_for(u64 size) { return 2 * size + 2048; }

// Lifts the socket's own limits on what it queues, by enough for one write.
class LimitsLifted {
 public:
  LimitsLifted(int fd, u32 size)
      : fd_(fd), most_unsent_(option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT)) {
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, INT_MAX);
    const SendBuffer buffer = SendBuffer::of(fd);
    if (buffer.room() >= charge_for(size)) return;
    buffer_size_ = static_cast<int>(buffer.size);
    set_option(fd, SOL_SOCKET, SO_SNDBUF, static_cast<int>(buffer.used + charge_for(size)));
  }
  LimitsLifted(const LimitsLifted&) = delete;

  ~LimitsLifted() {
    set_option(fd_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, most_unsent_);
    // The kernel doubles what it is given.
    if (buffer_size_ != 0) set_option(fd_, SOL_SOCKET, SO_SNDBUF, buffer_size_ / 2);
  }

 private:
  int fd_;
  int most_unsent_;
  int buffer_size_ = 0;
};

inline void pause_for(int milliseconds) { system_call(SYS_poll, 0, 0, milliseconds); }

// So that the peer sees an error, and not a stream that is short and ends well.
inline void break_connection(int fd) {
  const sockaddr nowhere{.sa_family = AF_UNSPEC, .sa_data = {}};
  if (system_call(SYS_connect, fd, address_of(&nowhere), sizeof nowhere) != 0) {
    system_call(SYS_shutdown, fd, SHUT_RDWR);
  }
}

}  // namespace privbox::batch::core
