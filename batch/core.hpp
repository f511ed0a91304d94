// SPDX-License-Identifier: MIT
// What comes before each of a program's calls. An Answer is the call's result or -errno; with none,
// the caller makes the call, and all that had to precede it has been done.
#pragma once

#include "process.hpp"

namespace privbox::batch::core {

using Answer = std::optional<i64>;

inline ssize_t with_errno(i64 result) {
  if (result >= 0) return result;
  errno = static_cast<int>(-result);
  return -1;
}

// Null in a handler that interrupted the core, which could only deadlock.
inline Socket* known_socket(int fd) {
  Socket* socket = sockets.find(fd);
  return socket != nullptr && socket->is_known() && this_thread.locks == 0 ? socket : nullptr;
}

inline Loop* own_loop() { return this_thread.locks == 0 ? this_thread.loop : nullptr; }

// Calls visit(loop), locked, if a loop has buffers for the socket.
template <class Visit>
void with_holder(Socket& socket, Visit visit) {
  while (Loop* loop = socket.holder) {
    const std::scoped_lock locked(*loop);
    if (socket.holder == loop) return visit(*loop);
  }
}

inline void send_own() {
  if (Loop* loop = own_loop()) {
    const std::scoped_lock locked(*loop);
    loop->send();
  }
}

inline Answer late_error_of(Socket& socket) {
  const int error = socket.take_late_error();
  return error != 0 ? Answer(-error) : std::nullopt;
}

// Before a write of `size` bytes that is not held.
inline Answer make_way(Socket& socket, u64 size) {
  send_own();
  bool is_behind = false;
  with_holder(socket, [&](Loop& loop) {
    if (socket.unsent == nullptr) return;
    loop.send();
    loop.replies().retry_backlog();
    is_behind = socket.holder == &loop && socket.unsent != nullptr;
  });
  if (is_behind) return -EAGAIN;
  socket.spend(size);
  if (size > Buffer::kCapacity) socket.rest = kRest;
  return late_error_of(socket);
}

inline constexpr u64 kAnySize = u64{1} << 32;

inline Answer before_other_write(int fd) {
  Socket* socket = known_socket(fd);
  return socket != nullptr ? make_way(*socket, kAnySize) : std::nullopt;
}

inline Answer before_writev(int fd, const iovec* first, u64 count, int flags) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr) return std::nullopt;
  if (first == nullptr || count > IOV_MAX || (flags & ~flags_for(Direction::send)) != 0) {
    return make_way(*socket, kAnySize);
  }
  const Parts parts(first, count);
  u64 size = 0;
  for (const iovec& part : parts) {
    size +=
        part.iov_base == nullptr && part.iov_len != 0 ? kAnySize : std::min(part.iov_len, kAnySize);
  }
  Loop* loop = this_thread.loop;
  if (loop != nullptr && size != 0 && size <= Buffer::kCapacity && socket->late_error == 0) {
    const std::scoped_lock locked(*loop);
    if (loop->hold(fd, *socket, parts, size)) return size;
  }
  return make_way(*socket, size);
}

inline Answer before_write(int fd, const void* data, u64 size, int flags) {
  const iovec part{const_cast<void*>(data), size};
  return before_writev(fd, &part, 1, flags);
}

inline Answer before_sendmsg(int fd, const msghdr* message, int flags) {
  if (known_socket(fd) == nullptr) return std::nullopt;
  const bool is_bytes_only =
      message != nullptr && message->msg_namelen == 0 && message->msg_controllen == 0;
  return is_bytes_only ? before_writev(fd, message->msg_iov, message->msg_iovlen, flags)
                       : before_other_write(fd);
}

// The bytes that came before an error are read first.
inline Answer before_plain_read(int fd) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr || socket->late_error == 0) return std::nullopt;
  char byte = 0;
  const i64 found = system_call(SYS_recvfrom, fd, address_of(&byte), 1, MSG_PEEK | MSG_DONTWAIT);
  return found > 0 ? std::nullopt : late_error_of(*socket);
}

// The read may block, or be tried again and again for the answer to what is held.
inline void send_before_reading(const Socket& socket) {
  Loop* loop = this_thread.loop;
  if (loop == nullptr || !loop->holds()) return;
  const std::scoped_lock locked(*loop);
  socket.kind == Socket::Kind::stream ? loop->send_if_overdue() : loop->send();
}

inline Answer before_read(int fd, void* data, u64 size, int flags) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr) return std::nullopt;
  if (const void* last = socket->reader; last != this_thread.loop || last == nullptr) {
    const bool is_first = last == nullptr && this_thread.loop != nullptr &&
                          socket->reader.compare_exchange_strong(last, this_thread.loop);
    if (!is_first && last != socket) socket->reader = socket;
  }
  // But for the first, these change nothing on a socket that does not block.
  constexpr int kOrdinary = MSG_PEEK | MSG_DONTWAIT | MSG_WAITALL | MSG_NOSIGNAL | MSG_CMSG_CLOEXEC;
  const bool is_ordinary = (flags & ~kOrdinary) == 0;
  if (!is_ordinary) socket->may_read_ahead = false;
  Answer answer;
  with_holder(*socket, [&](Loop& loop) {
    if (socket->unread == nullptr || (flags & (MSG_OOB | MSG_ERRQUEUE)) != 0) return;
    answer = is_ordinary ? loop.take(*socket, data, size, flags) : -EBUSY;
  });
  if (answer) return answer;
  send_before_reading(*socket);
  return before_plain_read(fd);
}

// The caller may add the kernel's bytes to these, so the next read looks there too.
inline u32 unread_bytes(int fd) {
  u32 size = 0;
  if (Socket* socket = known_socket(fd)) {
    with_holder(*socket, [&](Loop&) {
      if (socket->unread == nullptr) return;
      socket->unread->is_all = false;
      size = socket->unread->size();
    });
  }
  return size;
}

// Gives the kernel all that was written to the socket, and all that was written before that.
inline void deliver(Socket& socket) {
  send_own();
  with_holder(socket, [&](Loop& loop) {
    if (socket.unsent != nullptr) loop.send();
    if (socket.holder == &loop && socket.unsent != nullptr) loop.replies().deliver(socket);
  });
}

// For good. Bytes that were read ahead can still be read.
inline void stop_batching(int fd) {
  if (Socket* socket = known_socket(fd)) {
    socket->pass_through();
    deliver(*socket);
  }
}

inline void forget(Socket& socket) {
  socket.kind = Socket::Kind::unknown;
  with_holder(socket, [&](Loop& loop) {
    const bool has_unread = socket.unread != nullptr;
    if (socket.unsent != nullptr) loop.replies().drop(socket);
    if (has_unread) loop.requests().drop(socket);
  });
  socket.interest = 0;
}

inline void before_close(int fd) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr) return;
  stop_batching(fd);
  forget(*socket);
}

inline void add(int fd, bool may_read_ahead) {
  if (Process::choice() == Choice::off || this_thread.locks != 0) return;
  Socket* socket = sockets.find_or_make(fd);
  if (socket == nullptr) return;
  // If it is known, its number's last owner was closed behind our back.
  if (socket->is_known()) forget(*socket);
  socket->reader.store(nullptr, std::memory_order_relaxed);
  socket->may_read_ahead = may_read_ahead;
  socket->rest = kRest;
  socket->late_error = 0;
  socket->credit = 0;
  socket->kind = Socket::Kind::unchecked;
}

// As epoll_ctl, which control(event) calls.
template <class Control>
int watch(int epoll, int operation, int fd, epoll_event* event, Control control) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr) return control(event);
  const bool is_ours = is_watched_in(*socket, epoll);
  if (operation == EPOLL_CTL_DEL || event == nullptr) {
    const int result = control(event);
    if (result == 0 && is_ours) socket->interest = 0;
    return result;
  }
  const bool is_second = !is_ours && socket->interest != 0;
  if (is_second) socket->may_read_ahead = false;
  // Only the holder's own waits can report what it has read ahead, and not just once.
  const bool newly_reads = (event->events & EPOLLIN) != 0 && !is_owed_event(*socket, epoll);
  const bool is_elsewhere = is_second || socket->holder != this_thread.loop;
  const bool has_unread = unread_bytes(fd) != 0;
  if (has_unread && ((newly_reads && is_elsewhere) || (event->events & EPOLLONESHOT) != 0)) {
    return static_cast<int>(with_errno(-EBUSY));
  }
  if (is_second || (!is_ours && !socket->may_read_ahead && !has_unread)) return control(event);
  // Another thread's wait may report it before the call returns.
  const u64 old_data = socket->data;
  socket->data = event->data.u64;
  epoll_event own = tagged(fd, event->events);
  const int result = control(&own);
  if (result == 0) {
    record_watch(*socket, epoll, *event);
  } else {
    socket->data = old_data;
  }
  return result;
}

// A thread with no loop may stand in for one that has read ahead and then blocked, as a Redis
// module's thread does.
template <class Block>
int wait_for_others(int epoll, std::span<epoll_event> events, int timeout, Block block) {
  u32 owed = 0;
  Process::for_each_loop([&](Loop& loop) { owed += loop.requests().end_turn(epoll); });
  int count = block(static_cast<int>(events.size()), owed != 0 ? 0 : timeout);
  if (count < 0) return count;
  Process::for_each_loop(
      [&](Loop& loop) { count = loop.requests().add_events(epoll, events, count); });
  return count;
}

// As epoll_wait, which block(most, timeout) calls.
template <class Block>
int wait(int epoll, epoll_event* events, int most, int timeout, Block block) {
  if (events == nullptr || most <= 0) return block(most, timeout);
  const std::span room(events, most);
  Loop* loop = own_loop();
  return loop != nullptr ? loop->wait(epoll, room, timeout, block)
                         : wait_for_others(epoll, room, timeout, block);
}

}  // namespace privbox::batch::core
