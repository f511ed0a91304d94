/* SPDX-License-Identifier: MIT */
/* The event loop of Redis and of Valkey: batched, and in a box, as its I/O threads are. */
#ifndef PRIVBOX_LOOP_H
#define PRIVBOX_LOOP_H

#include <privbox/batch.h>

struct aeEventLoop;

/* Translates the loops, or says why not and exits. Call it before threads start. */
void privbox_loop_load(void);

/* Takes the place of aeMain(). */
void privbox_loop_run(struct aeEventLoop* loop);

/* As IOThreadMain(). */
void* privbox_io_thread(void* id);

/* Offers an accepted socket for batching. */
void privbox_loop_add(int fd);

/* As write() and writev(). */
ssize_t privbox_loop_write(int fd, const void* data, size_t size);
ssize_t privbox_loop_writev(int fd, const struct iovec* parts, int count);

#endif
