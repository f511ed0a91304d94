// SPDX-License-Identifier: MIT
// The program's calls on one socket. Each is held, waits for what is held, or ends its batching.
#include <sys/ioctl.h>

#include "batching.hpp"

namespace privbox::preload {

void share_sockets_in(const msghdr* message) {
  if (message == nullptr) return;
  for (cmsghdr* part = CMSG_FIRSTHDR(message); part != nullptr;
       part = CMSG_NXTHDR(const_cast<msghdr*>(message), part)) {
    if (part->cmsg_level != SOL_SOCKET || part->cmsg_type != SCM_RIGHTS) continue;
    const u64 end = std::min(address_of(part) + part->cmsg_len,
                             address_of(message->msg_control) + message->msg_controllen);
    for (u64 at = address_of(CMSG_DATA(part)); at + sizeof(int) <= end; at += sizeof(int)) {
      stop_batching(peek<int>(at));
    }
  }
}

void before_close_range(u32 first, u32 last) {
  sockets.for_each_known([=](u32 fd, Socket&) {
    if (fd >= first && fd <= last) before_close(static_cast<int>(fd));
  });
}

namespace {

// stdio writes to the first three descriptors by itself.
int accepted(int fd) {
  if (fd > STDERR_FILENO && is_batching()) add(fd, false);
  return fd;
}

Answer send_message(int fd, const msghdr* message, int flags) {
  share_sockets_in(message);
  return before_sendmsg(fd, message, flags);
}

Answer send_messages(int fd, const mmsghdr* messages, u32 count) {
  for (u32 index = 0; messages != nullptr && index < std::min<u32>(count, IOV_MAX); ++index) {
    share_sockets_in(&messages[index].msg_hdr);
  }
  return before_other_write(fd);
}

Answer move_bytes(int from, int to) {
  const Answer answer = before_plain_read(from);
  return answer ? answer : before_other_write(to);
}

// The call may make it block, shrink its buffer or put TLS on it, or ask what it has sent.
void reconsider(int fd) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr) return;
  deliver(*socket);
  socket->credit = 0;
  socket->rest = kRest;
  Socket::Kind checked = Socket::Kind::stream;
  socket->kind.compare_exchange_strong(checked, Socket::Kind::unchecked);
}

void control(int fd, int command) {
  if (command == F_DUPFD || command == F_DUPFD_CLOEXEC) stop_batching(fd);
  if (command == F_SETFL) reconsider(fd);
}

void replace(int fd, int target) {
  stop_batching(fd);
  if (target != fd) before_close(target);
}

Answer ask_option(int fd, int level, int name, int* value, socklen_t* length) {
  Socket* socket = known_socket(fd);
  if (socket == nullptr) return std::nullopt;
  send_own();
  const bool wants_error = level == SOL_SOCKET && name == SO_ERROR && value != nullptr &&
                           length != nullptr && *length >= sizeof(int);
  if (!wants_error || socket->late_error == 0) return std::nullopt;
  *value = socket->take_late_error();
  *length = sizeof(int);
  return 0;
}

}  // namespace

PRIVBOX_EXPORT int own_accept(int fd, sockaddr* peer, socklen_t* length) asm("accept");
int own_accept(int fd, sockaddr* peer, socklen_t* length) {
  return accepted(PRIVBOX_NEXT(decltype(own_accept), accept)(fd, peer, length));
}

PRIVBOX_EXPORT int own_accept4(int fd, sockaddr* peer, socklen_t* length, int flags) asm("accept4");
int own_accept4(int fd, sockaddr* peer, socklen_t* length, int flags) {
  return accepted(PRIVBOX_NEXT(decltype(own_accept4), accept4)(fd, peer, length, flags));
}

// clang-format off
PRIVBOX_ANSWER(write, before_write(a, pointer_to<void>(b), c, 0))
PRIVBOX_ANSWER(__write, before_write(a, pointer_to<void>(b), c, 0))
PRIVBOX_ANSWER(send, before_write(a, pointer_to<void>(b), c, d))
PRIVBOX_ANSWER(__send, before_write(a, pointer_to<void>(b), c, d))
PRIVBOX_ANSWER(sendto, e == 0 ? before_write(a, pointer_to<void>(b), c, d) : before_other_write(a))
PRIVBOX_ANSWER(writev, before_writev(a, pointer_to<iovec>(b), static_cast<int>(c), 0))
PRIVBOX_ANSWER(sendmsg, send_message(a, pointer_to<msghdr>(b), c))

PRIVBOX_ANSWER(sendmmsg, send_messages(a, pointer_to<mmsghdr>(b), c))
PRIVBOX_ANSWER(pwritev2, before_other_write(a))
PRIVBOX_ANSWER(pwritev64v2, before_other_write(a))
PRIVBOX_ANSWER(sendfile, move_bytes(b, a))
PRIVBOX_ANSWER(sendfile64, move_bytes(b, a))
PRIVBOX_ANSWER(splice, move_bytes(a, c))

PRIVBOX_ANSWER(read, before_plain_read(a))
PRIVBOX_ANSWER(__read_chk, before_plain_read(a))
PRIVBOX_ANSWER(readv, before_plain_read(a))
PRIVBOX_ANSWER(recv, before_plain_read(a))
PRIVBOX_ANSWER(__recv_chk, before_plain_read(a))
PRIVBOX_ANSWER(recvfrom, before_plain_read(a))
PRIVBOX_ANSWER(__recvfrom_chk, before_plain_read(a))
PRIVBOX_ANSWER(recvmsg, before_plain_read(a))
PRIVBOX_ANSWER(recvmmsg, before_plain_read(a))
PRIVBOX_ANSWER(getsockopt, ask_option(a, b, c, pointer_to<int>(d), pointer_to<socklen_t>(e)))

PRIVBOX_BEFORE(setsockopt, reconsider(call.fd()))
PRIVBOX_BEFORE(ioctl, if (static_cast<u32>(call.arguments[1]) != FIONREAD) reconsider(call.fd()))
PRIVBOX_BEFORE(fcntl, control(call.fd(), call.arguments[1]))
PRIVBOX_BEFORE(fcntl64, control(call.fd(), call.arguments[1]))

PRIVBOX_BEFORE(shutdown, stop_batching(call.fd()))
PRIVBOX_BEFORE(connect, stop_batching(call.fd()))
PRIVBOX_BEFORE(dup, stop_batching(call.fd()))
PRIVBOX_BEFORE(pidfd_getfd, stop_batching(call.fd(1)))
PRIVBOX_BEFORE(dup2, replace(call.fd(), call.fd(1)))
PRIVBOX_BEFORE(dup3, replace(call.fd(), call.fd(1)))
PRIVBOX_BEFORE(close, before_close(call.fd()))
PRIVBOX_BEFORE(__close, before_close(call.fd()))
PRIVBOX_BEFORE(close_range, before_close_range(call.fd(), call.fd(1)))
PRIVBOX_BEFORE(closefrom, before_close_range(std::max(call.fd(), 0), INT_MAX))

// glibc makes these writes by itself.
PRIVBOX_BEFORE(fdopen, before_close(call.fd()))
PRIVBOX_BEFORE(dprintf, stop_batching(call.fd()))
PRIVBOX_BEFORE(vdprintf, stop_batching(call.fd()))
PRIVBOX_BEFORE(__dprintf_chk, stop_batching(call.fd()))
PRIVBOX_BEFORE(__vdprintf_chk, stop_batching(call.fd()))
PRIVBOX_BEFORE(eventfd_write, stop_batching(call.fd()))
PRIVBOX_BEFORE(backtrace_symbols_fd, stop_batching(call.fd(2)))
PRIVBOX_BEFORE(aio_write, stop_batching(*call.pointer<int>(0)))
PRIVBOX_BEFORE(aio_write64, stop_batching(*call.pointer<int>(0)))
PRIVBOX_BEFORE(lio_listio, share_all_sockets())
PRIVBOX_BEFORE(lio_listio64, share_all_sockets())
// clang-format on

}  // namespace privbox::preload
