/* SPDX-License-Identifier: MIT */
/*
 * Echoes through all of <privbox/batch.h>, and prints the back end and the calls that it batched.
 * Its arguments are done first, in order: start, expect, one (connection), or a filter to install.
 */
#include <errno.h>
#include <privbox/batch.h>
#include <seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST = 3, TURNS = 100, NOT_STARTED = 3 };

static void check(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "line %d failed: %s\n", line, strerror(errno));
  exit(1);
}

#define CHECK(condition) check(condition, __LINE__)

static void filter(uint32_t action, int first, int second) {
  scmp_filter_ctx rules = seccomp_init(SCMP_ACT_ALLOW);
  CHECK(seccomp_rule_add(rules, action, first, 0) == 0);
  CHECK(seccomp_rule_add(rules, action, second, 0) == 0);
  CHECK(seccomp_load(rules) == 0);
  seccomp_release(rules);
}

static void filter_uring(uint32_t action) {
  filter(action, SCMP_SYS(io_uring_setup), SCMP_SYS(io_uring_enter));
}

static void start(void) {
  const int error = privbox_batch_start();
  if (error == 0) return;
  printf("%d\n", error);
  exit(NOT_STARTED);
}

static void echo(int fd, int turn) {
  char byte = 0;
  struct iovec part = {&byte, 1};
  const struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
  CHECK((turn < TURNS / 2 ? privbox_batch_read(fd, &byte, 1)
                          : privbox_batch_recv(fd, &byte, 1, 0)) == 1);
  switch (turn < TURNS / 2 ? 0 : turn % 3 + 1) {
    case 0: CHECK(privbox_batch_write(fd, &byte, 1) == 1); break;
    case 1: CHECK(privbox_batch_send(fd, &byte, 1, 0) == 1); break;
    case 2: CHECK(privbox_batch_writev(fd, &part, 1) == 1); break;
    default: CHECK(privbox_batch_sendmsg(fd, &message, 0) == 1);
  }
}

static void serve(int connections) {
  const int epoll = epoll_create1(0);
  int ends[MOST][2];
  for (int i = 0; i < connections; i++) {
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends[i]) == 0);
    privbox_batch_add(ends[i][0]);
    struct epoll_event event = {EPOLLIN, {.fd = ends[i][0]}};
    CHECK(privbox_batch_watch(epoll, EPOLL_CTL_ADD, ends[i][0], &event) == 0);
  }
  char sent[TURNS];
  for (int turn = 0; turn < TURNS; turn++) {
    sent[turn] = (char)turn;
    for (int i = 0; i < connections; i++) CHECK(write(ends[i][1], &sent[turn], 1) == 1);
    struct epoll_event events[MOST];
    CHECK(privbox_batch_wait(epoll, events, MOST, -1) == connections);
    struct pollfd first = {ends[0][0], POLLIN, 0};
    CHECK(privbox_batch_poll(&first, 1, 0) == 1 && privbox_batch_readable(first.fd) == 1);
    for (int i = 0; i < connections; i++) echo(events[i].data.fd, turn);
  }
  CHECK(privbox_batch_flush() == 0);
  for (int i = 0; i < connections; i++) {
    CHECK(privbox_batch_remove(ends[i][0]) == 0);
    CHECK(privbox_batch_shutdown(ends[i][0], SHUT_WR) == 0 && privbox_batch_close(ends[i][0]) == 0);
    char got[TURNS + 1];
    CHECK(read(ends[i][1], got, sizeof got) == TURNS && memcmp(got, sent, TURNS) == 0);
  }
}

int main(int argc, char** argv) {
  int connections = MOST;
  for (int i = 1; i < argc; i++) {
    if (strcmp(argv[i], "start") == 0) start();
    if (strcmp(argv[i], "expect") == 0) privbox_batch_expect_filter();
    if (strcmp(argv[i], "one") == 0) connections = 1;
    if (strcmp(argv[i], "kill") == 0) filter_uring(SCMP_ACT_KILL_PROCESS);
    if (strcmp(argv[i], "enosys") == 0) filter_uring(SCMP_ACT_ERRNO(ENOSYS));
    if (strcmp(argv[i], "eperm") == 0) filter_uring(SCMP_ACT_ERRNO(EPERM));
    if (strcmp(argv[i], "harmless") == 0) {
      filter(SCMP_ACT_KILL_PROCESS, SCMP_SYS(listen), SCMP_SYS(accept));
    }
  }
  start();
  serve(connections);
  printf("%s %lu\n", privbox_batch_back_end(), privbox_batch_batched_calls());
  return 0;
}
