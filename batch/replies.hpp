// SPDX-License-Identifier: MIT
// The writes that a loop holds. One is held only if the kernel is known to have room for it, so a
// full socket still gives the program its short count or EAGAIN.
#pragma once

#include <sys/uio.h>

#include "buffers.hpp"
#include "calls.hpp"

namespace privbox::batch::core {

inline constexpr u32 kMostHeld = 64;

using Parts = std::span<const iovec>;

class Replies {
 public:
  explicit Replies(Buffers& buffers) : buffers_(buffers) {}

  bool empty() const { return held_.empty(); }
  bool has_backlog() const { return !backlog_.empty(); }

  // If not, what is held has to go first: writes leave in the order in which they were made.
  bool has_place_for(const Socket& socket, u64 size) const {
    if (socket.unsent == nullptr) return held_.size() < kMostHeld && buffers_.available() != 0;
    return !empty() && socket.unsent == held_.last() &&
           socket.unsent->end + size <= Buffer::kCapacity;
  }

  static bool has_credit(int fd, Socket& socket, u64 size) {
    if (socket.credit >= charge_for(size)) return true;
    // Within twice the default net.core.wmem_max, which is as far as LimitsLifted can go.
    constexpr u32 kMostCredit = 400 * 1024;
    socket.credit = std::min(SendBuffer::of(fd).room(), kMostCredit);
    if (socket.unsent != nullptr) socket.spend(socket.unsent->size());
    if (socket.credit >= charge_for(size)) return true;
    socket.rest = kRest;
    return false;
  }

  void hold(int fd, Socket& socket, Parts parts) {
    if (socket.unsent == nullptr) held_.push(socket.unsent = buffers_.take(fd, socket));
    Buffer& buffer = *socket.unsent;
    for (const iovec& part : parts) {
      if (part.iov_len != 0) std::memcpy(&buffer.bytes[buffer.end], part.iov_base, part.iov_len);
      buffer.end += part.iov_len;
    }
  }

  // What the kernel does not take becomes backlog.
  template <class MakeTransfers>
  void send_held(MakeTransfers make) {
    std::array<Transfer, kMostHeld> group;
    std::transform(held_.begin(), held_.end(), group.begin(), rest_of);
    make(Direction::send, std::span(group.data(), held_.size()));
    const Transfer* sent = group.data();
    for (Buffer* buffer : held_) {
      if (!account(*buffer, sent++->result)) backlog_.push(buffer);
    }
    held_.clear();
  }

  void retry_backlog() {
    for (u32 index = backlog_.size(); index-- != 0;) retry(*backlog_.begin()[index]);
  }

  // Sends a socket's backlog past its limits. That fails only if the kernel is short of memory.
  bool force(Socket& socket) {
    if (retry(*socket.unsent)) return true;
    const LimitsLifted lifted(socket.unsent->fd, socket.unsent->size());
    return retry(*socket.unsent);
  }

  // For a socket that is leaving: afterwards nothing of it is left here.
  void deliver(Socket& socket) {
    constexpr int kPauseMs = 10;
    constexpr int kPatienceMs = 1000;
    for (int waited = 0; !force(socket); waited += kPauseMs) {
      if (waited >= kPatienceMs) {
        break_connection(socket.unsent->fd);
        socket.late_error = ECONNABORTED;
        return drop(socket);
      }
      pause_for(kPauseMs);
    }
  }

  template <class Visit>
  void for_each_with_backlog(Visit visit) {
    for (u32 index = backlog_.size(); index-- != 0;) visit(*backlog_.begin()[index]->socket);
  }

  void drop(Socket& socket) {
    held_.erase(socket.unsent);
    backlog_.erase(socket.unsent);
    buffers_.give_back(socket.unsent);
  }

 private:
  static Transfer rest_of(Buffer* buffer) {
    return {buffer->fd, buffer->size(), &buffer->bytes[buffer->start], 0};
  }

  bool retry(Buffer& buffer) {
    Transfer rest = rest_of(&buffer);
    transfer_by_calls(Direction::send, {&rest, 1});
    if (!account(buffer, rest.result)) return false;
    backlog_.erase(&buffer);
    return true;
  }

  // Returns whether the buffer is done with.
  bool account(Buffer& buffer, i64 result) {
    Socket& socket = *buffer.socket;
    if (result != buffer.size()) {
      socket.pass_through();  // Its credit was no good.
      if (result >= 0 || is_temporary(result)) {
        buffer.start += std::max<i64>(result, 0);
        return false;
      }
      // The kernel reports EPIPE again, with its signal, but any other error only once.
      if (result != -EPIPE) socket.late_error = static_cast<int>(-result);
    }
    buffers_.give_back(socket.unsent);
    return true;
  }

  Buffers& buffers_;
  BufferList held_;
  BufferList backlog_;
};

}  // namespace privbox::batch::core
