// SPDX-License-Identifier: MIT
// The steps that take signals.
#include <setjmp.h>
#include <sys/un.h>
#include <time.h>

#include "server.h"

enum { kTimers = 2, kQueued = 2000 };

static struct client* target;
static struct sigaction tick_action;
static timer_t timers[kTimers];
static _Atomic int has_ended[kTimers];
static volatile int is_calm;

static int timer_signal(int index) { return index == 0 ? SIGALRM : SIGRTMIN; }

// Later each time that no step was done, or a slow machine would only run handlers.
static void arm(int index) {
  static int last_seen[kTimers], stalls[kTimers];
  stalls[index] = last_seen[index] == target->steps_done ? (stalls[index] + 1) % 1000 : 0;
  last_seen[index] = target->steps_done;
  const struct itimerspec soon = {.it_value.tv_nsec =
                                      (40000 + 17000 * index) * (1 + stalls[index])};
  timer_settime(timers[index], 0, &soon, NULL);
}

// Writes how many steps it has seen done. Each signal asks for the next, so none may be lost.
static void on_tick(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const int index = signal != SIGALRM;
  if (tick_action.sa_flags & SA_SIGINFO) CHECK(info->si_value.sival_int == 7 + index);
  if (tick_action.sa_flags & SA_RESETHAND) sigaction(signal, &tick_action, NULL);
  if (is_calm) {
    has_ended[index] = 1;
    return;
  }
  char text[32];
  put(target->fd, text, sprintf(text, "<%d;", target->steps_done));
  arm(index);
  errno = saved_errno;
}

static void start_storm(struct client* c, int flags) {
  target = c;
  tick_action = (struct sigaction){.sa_sigaction = on_tick, .sa_flags = flags};
  for (int index = 0; index < kTimers; ++index) {
    struct sigevent event = {.sigev_signo = timer_signal(index),
                             .sigev_value.sival_int = 7 + index};
    struct sigaction seen;
    CHECK(sigaction(event.sigev_signo, &tick_action, NULL) == 0);
    CHECK(sigaction(event.sigev_signo, NULL, &seen) == 0 && seen.sa_sigaction == on_tick);
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timers[index]) == 0);
  }
  for (int index = 0; index < kTimers; ++index) arm(index);
}

STEP(storm) { start_storm(c, 0); }
STEP(storm_siginfo) { start_storm(c, SA_SIGINFO); }
STEP(storm_nodefer) { start_storm(c, SA_SIGINFO | SA_NODEFER); }
STEP(storm_resethand) { start_storm(c, SA_RESETHAND); }

STEP(calm) {
  sigset_t blocked;
  sigprocmask(SIG_BLOCK, NULL, &blocked);
  CHECK(!sigismember(&blocked, SIGALRM) && !sigismember(&blocked, SIGRTMIN));
  is_calm = 1;
  while (!has_ended[0] || !has_ended[1]) continue;
}

static volatile int taken;

static void on_queued(int signal, siginfo_t* info, void* context) {
  CHECK(info->si_value.sival_int == taken);
  ++taken;
}

// Not by sigqueue, which would send what is held.
static void* queue_signals(void* unused) {
  for (int value = 0; value < kQueued; ++value) {
    siginfo_t info = {.si_code = SI_QUEUE};
    info.si_value.sival_int = value;
    CHECK(syscall(SYS_rt_sigqueueinfo, getpid(), SIGRTMIN, &info) == 0);
    if (value % 4 == 0) usleep(1);
  }
  return unused;
}

STEP(queue) {
  sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = on_queued, .sa_flags = SA_SIGINFO}, NULL);
  sigset_t all;
  sigfillset(&all);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setsigmask_np(&attributes, &all);
  CHECK(pthread_create(&(pthread_t){0}, &attributes, queue_signals, NULL) == 0);
}

STEP(all_taken) {
  while (taken != kQueued) continue;
}

static volatile int has_arrived;
static sigjmp_buf before_wait;

static void note_arrival(int signal) { has_arrived = 1; }
static void jump_back(int signal) { siglongjmp(before_wait, 1); }

// Makes a write that raises SIGIO when it reaches the kernel, and then waits for nothing else.
static void write_and_await_signal(void (*handler)(int)) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  socklen_t length = sizeof address;
  const int listener = socket(AF_UNIX, SOCK_STREAM, 0);
  const int peer = socket(AF_UNIX, SOCK_STREAM, 0);
  CHECK(bind(listener, (void*)&address, sizeof(sa_family_t)) == 0 && listen(listener, 1) == 0);
  CHECK(getsockname(listener, (void*)&address, &length) == 0);
  CHECK(connect(peer, (void*)&address, length) == 0);
  CHECK(fcntl(peer, F_SETOWN, getpid()) == 0 && fcntl(peer, F_SETFL, O_ASYNC) == 0);
  const int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
  const int epoll = epoll_create1(0);
  signal(SIGIO, handler);
  if (sigsetjmp(before_wait, 1) == 0) {
    put(fd, "x", 1);
    while (!has_arrived) CHECK(epoll_wait(epoll, &(struct epoll_event){0}, 1, -1) < 0);
  }
  signal(SIGIO, SIG_IGN);
}

STEP(interrupted) { write_and_await_signal(note_arrival); }
STEP(jump) { write_and_await_signal(jump_back); }
