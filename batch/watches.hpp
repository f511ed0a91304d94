// SPDX-License-Identifier: MIT
// An event has to name its socket for that to be read ahead. So the kernel is given a tag in place
// of the program's data, and each wait puts the data back.
#pragma once

#include "socket.hpp"

namespace privbox::batch::core {

// The upper half of no pointer, and of no small number.
inline constexpr u64 kTag = u64{0xfba7c4ed} << 32;

inline epoll_event tagged(int fd, u32 events) { return {events, {.u64 = kTag | fd}}; }

inline int tagged_fd(const epoll_event& event) {
  return event.data.u64 >> 32 == kTag >> 32 ? static_cast<int>(event.data.u64) : -1;
}

inline void untag(std::span<epoll_event> events) {
  for (epoll_event& event : events) {
    if (Socket* socket = sockets.find(tagged_fd(event))) {
      event.data.u64 = socket->data;
      socket->reported = true;
    }
  }
}

inline bool is_watched_in(const Socket& socket, int epoll) {
  return socket.interest != 0 && socket.epoll == epoll;
}

inline bool wants_to_read(const Socket& socket, int epoll) {
  return is_watched_in(socket, epoll) && (socket.interest & EPOLLIN) != 0;
}

// If it has bytes that were read ahead.
inline bool is_owed_event(const Socket& socket, int epoll) {
  return wants_to_read(socket, epoll) && !((socket.interest & EPOLLET) != 0 && socket.reported);
}

inline void record_watch(Socket& socket, int epoll, const epoll_event& event) {
  socket.data = event.data.u64;
  socket.epoll = epoll;
  socket.interest = event.events | EPOLLHUP;  // as the kernel has it, and so never 0
  socket.reported = false;
}

}  // namespace privbox::batch::core
