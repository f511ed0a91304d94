/* SPDX-License-Identifier: MIT */
/*
 * The batching loop for C. Link privbox::c and privbox::batch. Each function is the one of its name
 * in <privbox/batch.hpp>, and docs/batching.md is the reference.
 */
#ifndef PRIVBOX_BATCH_H
#define PRIVBOX_BATCH_H

#include <poll.h>
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

#ifdef __cplusplus
extern "C" {
#endif

void privbox_batch_expect_filter(void);
int privbox_batch_start(void);
const char* privbox_batch_back_end(void);
uint64_t privbox_batch_batched_calls(void);

void privbox_batch_add(int fd);
size_t privbox_batch_remove(int fd);
int privbox_batch_flush(void);

int privbox_batch_watch(int epoll, int operation, int fd, struct epoll_event* event);
int privbox_batch_wait(int epoll, struct epoll_event* events, int most, int timeout);
int privbox_batch_poll(struct pollfd* fds, nfds_t count, int timeout);
int privbox_batch_readable(int fd);

ssize_t privbox_batch_read(int fd, void* data, size_t size);
ssize_t privbox_batch_recv(int fd, void* data, size_t size, int flags);
ssize_t privbox_batch_write(int fd, const void* data, size_t size);
ssize_t privbox_batch_send(int fd, const void* data, size_t size, int flags);
ssize_t privbox_batch_writev(int fd, const struct iovec* parts, int count);
ssize_t privbox_batch_sendmsg(int fd, const struct msghdr* message, int flags);

int privbox_batch_shutdown(int fd, int how);
int privbox_batch_close(int fd);

#ifdef __cplusplus
}
#endif

#endif
