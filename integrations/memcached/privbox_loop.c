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
  /* A turn's events: the kernel's, and then those that the server activates. */
  struct epoll_event* ready;
  int next, count, capacity;
  int epoll;
};

static __thread struct worker* worker;

static bool is_ours(const struct event_base* base) { return worker && base == worker->base; }

static void fail(const char* what) {
  perror(what);
  exit(EX_OSERR);
}

static uint32_t as_epoll(int which) {
  return (which & EV_READ ? EPOLLIN : 0) | (which & EV_WRITE ? EPOLLOUT : 0);
}

static void grow_ready(void) {
  worker->capacity += MOST_EVENTS;
  worker->ready = realloc(worker->ready, worker->capacity * sizeof *worker->ready);
  if (worker->ready == NULL) fail("Can't allocate a worker's events");
}

/* An event is due once at most, as in libevent. */
static struct epoll_event* find_due(const struct event* event) {
  for (int i = worker->next; i < worker->count; i++) {
    if (worker->ready[i].data.ptr == event) return &worker->ready[i];
  }
  return NULL;
}

int privbox_loop_add(struct event* event, const struct timeval* timeout) {
  if (!is_ours(event->ev_base)) return (event_add)(event, timeout);
  assert(timeout == NULL && (event->ev_events & EV_PERSIST));
  struct epoll_event wanted = {as_epoll(event->ev_events), {.ptr = event}};
  const int result = privbox_batch_watch(worker->epoll, EPOLL_CTL_ADD, event->ev_fd, &wanted);
  return result == 0 || errno == EEXIST ? 0 : -1;
}

int privbox_loop_del(struct event* event) {
  if (!is_ours(event->ev_base)) return (event_del)(event);
  struct epoll_event* due = find_due(event);
  if (due != NULL) due->data.ptr = NULL;
  const int result = privbox_batch_watch(worker->epoll, EPOLL_CTL_DEL, event->ev_fd, NULL);
  return result == 0 || errno == ENOENT ? 0 : -1;
}

void privbox_loop_activate(struct event* event, int which, short calls) {
  if (!is_ours(event->ev_base)) {
    (event_active)(event, which, calls);
    return;
  }
  struct epoll_event* due = find_due(event);
  if (due == NULL) {
    if (worker->count == worker->capacity) grow_ready();
    due = &worker->ready[worker->count++];
    *due = (struct epoll_event){.data.ptr = event};
  }
  due->events |= as_epoll(which);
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

static void take_turn(void) {
  /* What was activated after the last turn must not wait for a socket. */
  if (worker->next == worker->count) {
    const int count = privbox_batch_wait(worker->epoll, worker->ready, MOST_EVENTS, -1);
    if (count < 0 && errno != EINTR) fail("epoll_wait");
    worker->next = 0;
    worker->count = count < 0 ? 0 : count;
  }
  while (worker->next < worker->count) {
    const struct epoll_event ready = worker->ready[worker->next++];
    if (ready.data.ptr != NULL) dispatch(ready.data.ptr, ready.events);
  }
}

/* All that it calls back, the whole of request handling, is boxed with it. */
PRIVBOX_MARKER static void worker_loop(struct event* notify, void (*finish_turn)(void*)) {
  struct event_base* base = notify->ev_base;
  while (worker ? !worker->stopped : !event_base_got_exit(base)) {
    if (worker) {
      take_turn();
    } else {
      event_base_loop(base, EVLOOP_ONCE);
    }
    if (finish_turn != NULL) finish_turn(event_get_callback_arg(notify));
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
    fail("Can't make a worker's event loop");
  }
  grow_ready();
}

static void take_over(struct event* event) {
  (event_del)(event);
  if (event_add(event, NULL) != 0) fail("Can't monitor a worker's notifications");
}

void privbox_loop_run(struct event* notify, struct event* io_notify, void (*finish_turn)(void*)) {
  if (worker != NULL) {
    worker->base = notify->ev_base;
    worker->notify = notify;
    take_over(notify);
    if (io_notify != NULL) take_over(io_notify);
  }
  privbox_invoke(worker_loop, notify, finish_turn);
}

#ifdef HAVE_DROP_PRIVILEGES
#include <seccomp.h>

#define ALLOW(call, ...) seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(call), __VA_ARGS__)
#define ALLOW_OPTION(level, name) \
  ALLOW(setsockopt, 2, SCMP_A1(SCMP_CMP_EQ, level), SCMP_A2(SCMP_CMP_EQ, name))
#define ALLOW_PRIVBOX(option) ALLOW(arch_prctl, 1, SCMP_A0(SCMP_CMP_EQ, option))

/* Privbox's arch_prctl() options. Creating a box (0x7002) stays forbidden. */
enum { OPTION_LOAD = 0x7003, OPTION_INVOKE, OPTION_COUNTS };

static int allow_batching(void* filter) {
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

/* For held replies and PRIVBOX_STATS at exit. */
int privbox_loop_allow_main(void* filter) {
  return allow_batching(filter) | ALLOW_PRIVBOX(OPTION_COUNTS) | ALLOW(getpid, 0);
}

int privbox_loop_allow_worker(void* filter) {
  return allow_batching(filter) | ALLOW_PRIVBOX(OPTION_LOAD) | ALLOW_PRIVBOX(OPTION_INVOKE) |
         ALLOW_PRIVBOX(OPTION_COUNTS) | ALLOW(sigaltstack, 0);
}
#endif
