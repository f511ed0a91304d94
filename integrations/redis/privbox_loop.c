/* SPDX-License-Identifier: MIT */
#include "server.h"

/* These come second, since server.h chooses what the system's headers declare. */
#include <privbox.h>

#include "privbox_loop.h"

/* ae.c's, which redis-cli links too. */
extern int (*aeEpollCtl)(int, int, int, struct epoll_event*);
extern int (*aeEpollWait)(int, struct epoll_event*, int, int);

void* IOThreadMain(void* id);

/*
 * Redis 7's I/O threads work while the main one waits for them. Later ones work beside it: in
 * Redis 8 a client moves between the threads' epolls, where bytes read ahead cannot follow it, and
 * Valkey lets a thread wait in place of the main one, which would then never send what it holds.
 * Valkey 9 can start and stop them at any time, and its loop is not the same until a turn later.
 */
static int may_batch(void) {
#if defined(VALKEY_VERSION) || REDIS_VERSION_NUM >= 0x080000
  static int has_had_threads;
  if (server.io_threads_num > 1) has_had_threads = 1;
  return !has_had_threads;
#else
  return 1;
#endif
}

void privbox_loop_add(int fd) {
  if (may_batch()) privbox_batch_add(fd);
}

/*
 * Redis writes nearly all replies just before it waits. Any other is sent at once, since the next
 * command may run for seconds.
 */
static __thread int is_about_to_wait;
static aeBeforeSleepProc* before_sleep;

static void write_replies(aeEventLoop* loop) {
  is_about_to_wait = may_batch();
  before_sleep(loop);
  is_about_to_wait = 0;
}

static ssize_t after_write(ssize_t result) {
  if (!is_about_to_wait) privbox_batch_flush();
  return result;
}

ssize_t privbox_loop_write(int fd, const void* data, size_t size) {
  return after_write(privbox_batch_write(fd, data, size));
}

ssize_t privbox_loop_writev(int fd, const struct iovec* parts, int count) {
  return after_write(privbox_batch_writev(fd, parts, count));
}

/* All that the loop calls back, commands, scripts and modules too, is boxed with it. */
PRIVBOX_MARKER static void event_loop(aeEventLoop* loop) {
  for (loop->stop = 0; !loop->stop;) {
    aeProcessEvents(loop, AE_ALL_EVENTS | AE_CALL_BEFORE_SLEEP | AE_CALL_AFTER_SLEEP);
  }
}

PRIVBOX_MARKER static void* io_loop(void* id) { return IOThreadMain(id); }

void privbox_loop_load(void) {
  if (privbox_load(event_loop) != 0 || privbox_load(io_loop) != 0 || privbox_batch_start() != 0) {
    exit(EXIT_FAILURE);
  }
  if (!may_batch()) return;
  aeEpollCtl = privbox_batch_watch;
  aeEpollWait = privbox_batch_wait;
}

void privbox_loop_run(aeEventLoop* loop) {
  before_sleep = loop->beforesleep;
  aeSetBeforeSleepProc(loop, write_replies);
  privbox_invoke(event_loop, loop);
}

void* privbox_io_thread(void* id) { return privbox_invoke(io_loop, id); }
