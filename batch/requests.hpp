// SPDX-License-Identifier: MIT
// The bytes that a loop has read ahead, and the events that the kernel can no longer give for them.
#pragma once

#include "buffers.hpp"
#include "replies.hpp"
#include "watches.hpp"

namespace privbox::batch::core {

class Requests {
 public:
  Requests(Loop* loop, Buffers& buffers) : loop_(loop), buffers_(buffers) {}

  // `events` are still tagged.
  template <class MakeTransfers>
  void read_ahead(std::span<const epoll_event> events, bool eager, MakeTransfers make) {
    std::array<Transfer, kLargestGroup> group;
    std::array<Buffer*, kLargestGroup> filled;
    u32 count = 0;
    for (const epoll_event& event : events) {
      if (buffers_.available() <= kMostHeld) break;
      const int fd = tagged_fd(event);
      Socket* socket = sockets.find(fd);
      if (socket == nullptr || (event.events & ~EPOLLOUT) != EPOLLIN) continue;
      if (!claim(fd, *socket, eager)) continue;
      filled[count] = socket->unread = buffers_.take(fd, *socket);
      group[count++] = {fd, Buffer::kCapacity, socket->unread->bytes.data(), 0};
    }
    make(Direction::receive, std::span(group.data(), count));
    for (u32 index = 0; index < count; ++index) account(*filled[index], group[index].result);
  }

  // As recv, for a socket with bytes here.
  i64 take(Socket& socket, char* data, u64 size, int flags) {
    Buffer& buffer = *socket.unread;
    const u64 taken = std::min<u64>(size, buffer.size());
    std::copy_n(&buffer.bytes[buffer.start], taken, data);
    // A short read tells the program that the socket is empty, so the kernel's bytes follow.
    i64 more = 0;
    if (taken < size && !buffer.is_all) {
      more = system_call(SYS_recvfrom, buffer.fd, address_of(data + taken), size - taken,
                         MSG_DONTWAIT | (flags & MSG_PEEK));
      note_error(socket, more);
    }
    if ((flags & MSG_PEEK) == 0) {
      buffer.start += taken;
    } else {
      buffer.is_all = false;  // The program may peek until more has come.
    }
    if (buffer.size() == 0) drop(socket);
    return static_cast<i64>(taken) + std::max<i64>(more, 0);
  }

  void drop(Socket& socket) {
    unread_.erase(socket.unread);
    buffers_.give_back(socket.unread);
  }

  // Returns how many events a wait on `epoll` is owed.
  u32 end_turn(int epoll) {
    u32 owed = 0;
    for (Buffer* buffer : unread_) {
      buffer->is_all = false;
      owed += is_owed_event(*buffer->socket, epoll) ? 1 : 0;
    }
    return owed;
  }

  // Adds to the kernel's `count` tagged events, and returns the new count.
  int add_events(int epoll, std::span<epoll_event> events, int count) {
    Buffer** next = unread_.begin();
    for (Buffer*& buffer : unread_) {
      const Socket& socket = *buffer->socket;
      if (!wants_to_read(socket, epoll)) continue;
      const std::span found = events.first(count);
      if (auto own = std::ranges::find(found, buffer->fd, tagged_fd); own != found.end()) {
        own->events |= EPOLLIN;
      } else if (is_owed_event(socket, epoll) && std::cmp_less(count, events.size())) {
        events[count++] = tagged(buffer->fd, EPOLLIN);
        next = &buffer + 1;
      }
    }
    // Those that found no place come first next time.
    std::rotate(unread_.begin(), next, unread_.end());
    return count;
  }

 private:
  static void note_error(Socket& socket, i64 result) {
    if (result < 0 && !is_temporary(result)) socket.late_error = static_cast<int>(-result);
  }

  // Only where this thread, and no other, has been seen to read it.
  bool claim(int fd, Socket& socket, bool eager) {
    if (!socket.may_read_ahead || (socket.interest & (EPOLLONESHOT | EPOLLPRI)) != 0) return false;
    if (socket.reader != loop_ || !socket.is_worth_batching(fd, eager)) return false;
    if (!socket.claim(loop_)) return false;
    if (socket.unread == nullptr && socket.reader == loop_ && socket.kind == Socket::Kind::stream) {
      return true;
    }
    socket.release_if_empty();
    return false;
  }

  void account(Buffer& buffer, i64 result) {
    Socket& socket = *buffer.socket;
    if (result <= 0) {
      note_error(socket, result);
      return buffers_.give_back(socket.unread);
    }
    buffer.end = result;
    buffer.is_all = result < Buffer::kCapacity;
    if (!buffer.is_all) socket.rest = kRest;
    unread_.push(&buffer);
  }

  Loop* loop_;
  Buffers& buffers_;
  BufferList unread_;
};

}  // namespace privbox::batch::core
