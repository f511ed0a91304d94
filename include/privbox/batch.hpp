// SPDX-License-Identifier: MIT
// The batching loop. Link privbox::batch. docs/batching.md is the reference.
#pragma once

#if __cplusplus < 202002L
#error "<privbox/batch.hpp> needs C++20. From C++17, include <privbox/batch.h>."
#endif

#include <sys/ioctl.h>
#include <unistd.h>

#include "../../batch/core.hpp"

namespace privbox::batch {

// Call it before start() if the program is going to install a seccomp filter.
inline void expect_filter() { core::expects_filter = true; }

namespace detail {

// The box's runtime writes the stats line where there is one.
inline void configure() {
  [[maybe_unused]] static const bool done = [] {
    base::stats_line.open();
    base::stats_line.batch = core::Process::figures;
    std::atexit([] {
      if (base::stats_line.box == nullptr && base::stats_line.is_wanted()) {
        base::stats_line.write(getpid());
      }
    });
    core::Process::configure();
    return true;
  }();
}

}  // namespace detail

// Lets the calling thread batch. Returns 0, or prints the reason and returns -errno.
inline int start() {
  detail::configure();
  const base::Failure failure = core::Process::start_thread();
  if (failure) {
    core::report_failure(core::Process::choice(), failure);
    core::Process::stop_thread();
  }
  return -failure.code;
}

// "uring", "calls" or "off": what would make the calling thread's next group.
inline const char* back_end() {
  core::Loop* loop = core::this_thread.loop;
  return core::name_of(loop != nullptr ? loop->back_end().current() : core::Choice::off);
}

// Of the whole process so far: the writes that were held, and the reads that were made ahead.
inline std::uint64_t batched_calls() { return core::Process::figures(getpid()).calls; }

// Offers a new socket for batching, before it is watched. From here on, the program reads, writes,
// watches and closes it with the calls below.
inline void add(int fd) {
  detail::configure();
  core::add(fd, true);
}

// Ends a socket's batching, so that it can be duplicated, shared or given to other code. Returns
// how many bytes were read ahead, which read() still gives.
inline std::size_t remove(int fd) {
  core::stop_batching(fd);
  return core::unread_bytes(fd);
}

// Sends what the thread holds. Returns 0, or -EAGAIN if the kernel had no memory for some of it.
inline int flush() {
  core::Loop* loop = core::own_loop();
  if (loop == nullptr) return 0;
  const std::scoped_lock locked(*loop);
  return loop->flush() ? 0 : -EAGAIN;
}

// The rest take any descriptor, and have the results and the errno of the calls that they replace.

// As epoll_ctl.
inline int watch(int epoll, int operation, int fd, epoll_event* event) {
  return core::watch(epoll, operation, fd, event,
                     [=](epoll_event* own) { return epoll_ctl(epoll, operation, fd, own); });
}

// As epoll_pwait, or with no `mask` as epoll_wait. It sends what is held first.
inline int wait(int epoll, epoll_event* events, int most, int timeout,
                const sigset_t* mask = nullptr) {
  if (const core::Loop* loop = core::own_loop(); loop != nullptr && loop->needs_back_end) {
    if (const int error = start()) return static_cast<int>(core::with_errno(error));
  }
  const int count = core::wait(epoll, events, most, timeout, [=](int room, int milliseconds) {
    return mask != nullptr ? epoll_pwait(epoll, events, room, milliseconds, mask)
                           : epoll_wait(epoll, events, room, milliseconds);
  });
  if (count > 0) core::untag(std::span(events, count));
  return count;
}

inline int poll(pollfd* fds, nfds_t count, int timeout) {
  const std::span all(fds, count);
  const auto is_read_ahead = [](const pollfd& one) {
    return (one.events & (POLLIN | POLLRDNORM)) != 0 && core::unread_bytes(one.fd) != 0;
  };
  const auto block = [=](int milliseconds) { return ::poll(fds, count, milliseconds); };
  const bool is_ready = std::ranges::any_of(all, is_read_ahead);
  if (is_ready) timeout = 0;
  const int ready =
      flush() == 0 ? block(timeout) : core::own_loop()->block_while_sending(timeout, true, block);
  if (ready < 0 || !is_ready) return ready;
  for (pollfd& one : all) {
    if (is_read_ahead(one)) one.revents |= one.events & (POLLIN | POLLRDNORM);
  }
  return static_cast<int>(std::ranges::count_if(all, &pollfd::revents));
}

// What FIONREAD gives.
inline int readable(int fd) {
  int queued = 0;
  return ioctl(fd, FIONREAD, &queued) == 0 ? queued + static_cast<int>(core::unread_bytes(fd)) : -1;
}

inline ssize_t read(int fd, void* data, std::size_t size) {
  const core::Answer answer = core::before_read(fd, data, size, 0);
  return answer ? core::with_errno(*answer) : ::read(fd, data, size);
}

inline ssize_t recv(int fd, void* data, std::size_t size, int flags) {
  const core::Answer answer = core::before_read(fd, data, size, flags);
  return answer ? core::with_errno(*answer) : ::recv(fd, data, size, flags);
}

inline ssize_t write(int fd, const void* data, std::size_t size) {
  const core::Answer answer = core::before_write(fd, data, size, 0);
  return answer ? core::with_errno(*answer) : ::write(fd, data, size);
}

inline ssize_t send(int fd, const void* data, std::size_t size, int flags) {
  const core::Answer answer = core::before_write(fd, data, size, flags);
  return answer ? core::with_errno(*answer) : ::send(fd, data, size, flags);
}

inline ssize_t writev(int fd, const iovec* parts, int count) {
  const core::Answer answer = core::before_writev(fd, parts, count, 0);
  return answer ? core::with_errno(*answer) : ::writev(fd, parts, count);
}

inline ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  const core::Answer answer = core::before_sendmsg(fd, message, flags);
  return answer ? core::with_errno(*answer) : ::sendmsg(fd, message, flags);
}

inline int shutdown(int fd, int how) {
  core::stop_batching(fd);
  return ::shutdown(fd, how);
}

inline int close(int fd) {
  core::before_close(fd);
  return ::close(fd);
}

}  // namespace privbox::batch
