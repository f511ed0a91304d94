// SPDX-License-Identifier: MIT
// <privbox/batch.h>.
#include <privbox/batch.h>

#include <privbox/batch.hpp>

namespace batch = privbox::batch;

void privbox_batch_expect_filter() { batch::expect_filter(); }

int privbox_batch_start() { return batch::start(); }

const char* privbox_batch_back_end() { return batch::back_end(); }

uint64_t privbox_batch_batched_calls() { return batch::batched_calls(); }

void privbox_batch_add(int fd) { batch::add(fd); }

size_t privbox_batch_remove(int fd) { return batch::remove(fd); }

int privbox_batch_flush() { return batch::flush(); }

int privbox_batch_watch(int epoll, int operation, int fd, epoll_event* event) {
  return batch::watch(epoll, operation, fd, event);
}

int privbox_batch_wait(int epoll, epoll_event* events, int most, int timeout) {
  return batch::wait(epoll, events, most, timeout);
}

int privbox_batch_poll(pollfd* fds, nfds_t count, int timeout) {
  return batch::poll(fds, count, timeout);
}

int privbox_batch_readable(int fd) { return batch::readable(fd); }

ssize_t privbox_batch_read(int fd, void* data, size_t size) { return batch::read(fd, data, size); }

ssize_t privbox_batch_recv(int fd, void* data, size_t size, int flags) {
  return batch::recv(fd, data, size, flags);
}

ssize_t privbox_batch_write(int fd, const void* data, size_t size) {
  return batch::write(fd, data, size);
}

ssize_t privbox_batch_send(int fd, const void* data, size_t size, int flags) {
  return batch::send(fd, data, size, flags);
}

ssize_t privbox_batch_writev(int fd, const iovec* parts, int count) {
  return batch::writev(fd, parts, count);
}

ssize_t privbox_batch_sendmsg(int fd, const msghdr* message, int flags) {
  return batch::sendmsg(fd, message, flags);
}

int privbox_batch_shutdown(int fd, int how) { return batch::shutdown(fd, how); }

int privbox_batch_close(int fd) { return batch::close(fd); }
