/* SPDX-License-Identifier: MIT */
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <privbox.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>

#include "memcached.h"

enum { MOST_EVENTS = 256 };

struct worker {
  struct event_base* base;
  struct event* notify;
  bool stopped;
  int next, count;
  struct epoll_event ready[MOST_EVENTS];
  int epoll;
};

static __thread struct worker* worker;

static bool is_ours(const struct event_base* base) { return worker && base == worker->base; }

int privbox_loop_add(struct event* event, const struct timeval* timeout) {
  if (!is_ours(event->ev_base)) return (event_add)(event, timeout);
  assert(timeout == NULL && (event->ev_events & EV_PERSIST));
  struct epoll_event wanted = {.data.ptr = event};
  if (event->ev_events & EV_READ) wanted.events |= EPOLLIN;
  if (event->ev_events & EV_WRITE) wanted.events |= EPOLLOUT;
  const int result = privbox_batch_watch(worker->epoll, EPOLL_CTL_ADD, event->ev_fd, &wanted);
  return result == 0 || errno == EEXIST ? 0 : -1;
}

int privbox_loop_del(struct event* event) {
  if (!is_ours(event->ev_base)) return (event_del)(event);
  for (int i = worker->next; i < worker->count; i++) {
    if (worker->ready[i].data.ptr == event) worker->ready[i].data.ptr = NULL;
  }
  const int result = privbox_batch_watch(worker->epoll, EPOLL_CTL_DEL, event->ev_fd, NULL);
  return result == 0 || errno == ENOENT ? 0 : -1;
}

int privbox_loop_exit(struct event_base* base, const struct timeval* timeout) {
  if (!is_ours(base)) return (event_base_loopexit)(base, timeout);
  worker->stopped = true;
  return 0;
}

static void dispatch(struct event* event, uint32_t happened) {
  /* Another thread may be asking this one to pause. */
  if (event == worker->notify) privbox_batch_flush();
  int which = 0;
  if (happened & (EPOLLIN | EPOLLERR | EPOLLHUP)) which |= EV_READ;
  if (happened & (EPOLLOUT | EPOLLERR | EPOLLHUP)) which |= EV_WRITE;
  event_get_callback(event)(event->ev_fd, (short)(which & event->ev_events),
                            event_get_callback_arg(event));
}

/* All that it calls back, the whole of request handling, is boxed with it. */
PRIVBOX_MARKER static void worker_loop(struct event_base* base) {
  if (!is_ours(base)) event_base_loop(base, 0);
  while (worker && !worker->stopped) {
    worker->count = privbox_batch_wait(worker->epoll, worker->ready, MOST_EVENTS, -1);
    if (worker->count < 0 && errno != EINTR) {
      perror("epoll_wait");
      exit(EX_OSERR);
    }
    for (worker->next = 0; worker->next < worker->count;) {
      const struct epoll_event ready = worker->ready[worker->next++];
      if (ready.data.ptr != NULL) dispatch(ready.data.ptr, ready.events);
    }
  }
  privbox_batch_flush();
}

void privbox_loop_load(void) {
  if (settings.drop_privileges) privbox_batch_expect_filter();
  if (privbox_load(worker_loop) != 0 || privbox_batch_start() != 0) exit(EX_OSERR);
}

void privbox_loop_start(void) {
#ifdef PROXY
  /* The proxy gives the workers' bases timers, which this loop does not have. */
  if (settings.proxy_enabled) return;
#endif
  if (privbox_batch_start() != 0) exit(EX_OSERR);
  worker = calloc(1, sizeof *worker);
  if (worker == NULL || (worker->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0) {
    perror("Can't make a worker's event loop");
    exit(EX_OSERR);
  }
}

void privbox_loop_run(struct event_base* base, struct event* notify) {
  if (worker != NULL) {
    event_del(notify);
    worker->base = base;
    worker->notify = notify;
    if (event_add(notify, NULL) != 0) {
      perror("Can't monitor a worker's notifications");
      exit(EX_OSERR);
    }
  }
  privbox_invoke(worker_loop, base);
}

#ifdef HAVE_DROP_PRIVILEGES
#include <seccomp.h>

int privbox_loop_allow(void* filter) {
#define ALLOW(call, ...) seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(call), __VA_ARGS__)
#define ALLOW_OPTION(level, name) \
  ALLOW(setsockopt, 2, SCMP_A1(SCMP_CMP_EQ, level), SCMP_A2(SCMP_CMP_EQ, name))
  const char* back_end = privbox_batch_back_end();
  if (strcmp(back_end, "off") == 0) return 0;
  /* With connect, a thread could reach any host. The loop does without. */
  int failed = seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(connect), 0);
  failed |= ALLOW(sendto, 1, SCMP_A4(SCMP_CMP_EQ, 0)) | ALLOW(shutdown, 0) | ALLOW(poll, 0);
  failed |= ALLOW(getsockopt, 0) | ALLOW(fcntl, 1, SCMP_A1(SCMP_CMP_EQ, F_GETFL));
  failed |= ALLOW_OPTION(SOL_SOCKET, SO_SNDBUF) | ALLOW_OPTION(IPPROTO_TCP, TCP_NOTSENT_LOWAT);
  /* The thread's ring can only send and receive, and it cannot make another. */
  if (strcmp(back_end, "uring") == 0) {
    failed |= ALLOW(io_uring_enter, 0) | ALLOW(io_uring_register, 0);
  }
  return failed;
}
#endif
