// SPDX-License-Identifier: MIT
// The steps that write in another way, or do something else to the socket.
#include <dlfcn.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <semaphore.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include "server.h"

#define WHOLE(call) CHECK((call) == (ssize_t)c->size)
#define TEXT (&(struct iovec){c->text, c->size})

typedef ssize_t writer(int, const void*, size_t);

STEP(send) { WHOLE(send(c->fd, c->text, c->size, MSG_NOSIGNAL)); }
STEP(more) { WHOLE(send(c->fd, c->text, c->size, MSG_MORE)); }
STEP(sendmsg) { WHOLE(sendmsg(c->fd, &(struct msghdr){.msg_iov = TEXT, .msg_iovlen = 1}, 0)); }
STEP(pwritev2) { WHOLE(pwritev2(c->fd, TEXT, 1, -1, 0)); }
STEP(dprintf) { WHOLE(dprintf(c->fd, "%s", c->text)); }
STEP(syscall) { WHOLE(syscall(SYS_write, c->fd, c->text, c->size)); }

STEP(writev) {
  const struct iovec parts[] = {{c->text, 1}, {NULL, 0}, {c->text + 1, c->size - 1}};
  WHOLE(writev(c->fd, parts, 3));
}

STEP(sendmmsg) {
  struct mmsghdr message = {.msg_hdr = {.msg_iov = TEXT, .msg_iovlen = 1}};
  CHECK(sendmmsg(c->fd, &message, 1, 0) == 1);
}

STEP(sendfile) {
  const int file = memfd_create("text", 0);
  put(file, c->text, c->size);
  WHOLE(sendfile(c->fd, file, &(off_t){0}, c->size));
  close(file);
}

STEP(splice) {
  int ends[2];
  CHECK(pipe(ends) == 0);
  put(ends[1], c->text, c->size);
  WHOLE(splice(ends[0], NULL, c->fd, NULL, c->size, 0));
  close(ends[0]);
  close(ends[1]);
}

// The first write would be held if the socket were still batched.
static void write_to_both(struct client* c, int copy) {
  step_write(c);
  put(copy, "copy;", 5);
  close(copy);
}

STEP(dup) { write_to_both(c, dup(c->fd)); }
STEP(dup2) { write_to_both(c, dup2(c->fd, 200)); }
STEP(dupfd) { write_to_both(c, fcntl(c->fd, F_DUPFD, 200)); }

STEP(rights) {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
  struct msghdr message = {
      .msg_iov = TEXT, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  struct cmsghdr* part = CMSG_FIRSTHDR(&message);
  part->cmsg_len = CMSG_LEN(sizeof(int));
  part->cmsg_level = SOL_SOCKET;
  part->cmsg_type = SCM_RIGHTS;
  memcpy(CMSG_DATA(part), &c->fd, sizeof(int));
  WHOLE(sendmsg(ends[0], &message, 0));
  WHOLE(recvmsg(ends[1], &message, 0));
  write_to_both(c, *(int*)CMSG_DATA(part));
  close(ends[0]);
  close(ends[1]);
}

static void* write_there(void* c) {
  step_write(c);
  return NULL;
}

// Not by pthread_join, which would send what is held.
STEP(thread) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, write_there, c) == 0);
  while (pthread_tryjoin_np(thread, NULL) != 0) sched_yield();
}

static void write_by(struct client* c, const char* library, int flags, const char* name) {
  void* handle = dlopen(library, RTLD_NOW | flags);
  CHECK(handle != NULL);
  writer* function = dlsym(handle, name);
  step_write(c);
  CHECK(function(c->fd, "other;", 6) == 6);
}

STEP(dlsym) { write_by(c, "libc.so.6", 0, "write"); }
STEP(plugin) { write_by(c, "./plain.so", 0, "plugin_write"); }
STEP(deepbind) { write_by(c, "./plain.so", RTLD_DEEPBIND, "plugin_write"); }
STEP(inline) { write_by(c, "./inline.so", 0, "plugin_write"); }

void (*while_loading)(void);
static struct client* loading_for;
static pthread_t second_loader;

static void* load_and_write(void* unused) {
  writer* function = dlsym(dlopen("./inline.so", RTLD_NOW), "plugin_write");
  CHECK(function(loading_for->fd, "other;", 6) == 6);
  return unused;
}

// The loader's lock keeps the other thread's dlopen waiting, while this one begins a turn.
static void take_turn_during_load(void) {
  while_loading = NULL;
  CHECK(pthread_create(&second_loader, NULL, load_and_write, NULL) == 0);
  usleep(20000);
  const int epoll = epoll_create1(0);
  struct epoll_event event = {.events = EPOLLOUT};
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, loading_for->fd, &event) == 0);
  CHECK(epoll_wait(epoll, &event, 1, -1) == 1);
  step_write(loading_for);
}

STEP(racing_load) {
  loading_for = c;
  while_loading = take_turn_during_load;
  CHECK(dlopen("./plain.so", RTLD_NOW) != NULL);
  while (pthread_tryjoin_np(second_loader, NULL) != 0) sched_yield();
}

static void set_tcp(struct client* c, int name, int value) {
  CHECK(setsockopt(c->fd, IPPROTO_TCP, name, &value, sizeof value) == 0);
}

STEP(cork) { set_tcp(c, TCP_CORK, 1); }
STEP(uncork) { set_tcp(c, TCP_CORK, 0); }
STEP(lowat) { set_tcp(c, TCP_NOTSENT_LOWAT, 1); }
STEP(blocking) { CHECK(fcntl(c->fd, F_SETFL, 0) == 0); }
STEP(nonblocking) { CHECK(ioctl(c->fd, FIONBIO, &(int){1}) == 0); }
STEP(shutdown) { CHECK(shutdown(c->fd, SHUT_WR) == 0); }

// The number's next owner must get nothing of the socket's, and the socket nothing of its.
static void reuse_number(struct client* c) {
  const int file = memfd_create("next", 0);
  if (file != c->fd) CHECK(fcntl(file, F_DUPFD, c->fd) == c->fd && close(file) == 0);
  step_write(c);
  WHOLE(lseek(c->fd, 0, SEEK_END));
}

STEP(close) {
  CHECK(close(c->fd) == 0);
  reuse_number(c);
}

STEP(close_range) {
  CHECK(close_range(c->fd, c->fd, 0) == 0);
  reuse_number(c);
}

STEP(fdopen) {
  FILE* stream = fdopen(c->fd, "w");
  step_write(c);
  CHECK(fputs("stdio;", stream) >= 0 && fclose(stream) == 0);
  reuse_number(c);
}

STEP(replace) {
  const int file = memfd_create("next", 0);
  CHECK(dup2(file, c->fd) == c->fd && close(file) == 0);
  step_write(c);
  WHOLE(lseek(c->fd, 0, SEEK_END));
}

// The client answers each question mark with one byte.
STEP(spin) {
  char answer = 0;
  int waiting = 0;
  put(c->fd, "?", 1);
  while (recv(c->fd, &answer, 1, MSG_PEEK) != 1) CHECK(errno == EAGAIN);
  CHECK(ioctl(c->fd, FIONREAD, &waiting) == 0 && waiting == 1);
  CHECK(read(c->fd, &answer, 1) == 1 && answer == '!');
}

static sem_t answered;
static pid_t answerer;

static void* take_answer(void* fd) {
  char answer = 0;
  poll(&(struct pollfd){.fd = *(int*)fd, .events = POLLIN}, 1, -1);
  answerer = gettid();
  CHECK(read(*(int*)fd, &answer, 1) == 1 && sem_post(&answered) == 0);
  return NULL;
}

STEP(block) {
  pthread_t thread;
  CHECK(sem_init(&answered, 0, 0) == 0 && pthread_create(&thread, NULL, take_answer, &c->fd) == 0);
  put(c->fd, "?", 1);
  CHECK(sem_wait(&answered) == 0 && pthread_join(thread, NULL) == 0);
  // The kernel counts a joined thread for a moment longer, which `unshare` would see.
  while (tgkill(getpid(), answerer, 0) == 0) sched_yield();
}

// Writes without end to a client that reads nothing, until the socket pushes back. Then says how
// much it was told had been written.
STEP(fill) {
  char data[1000];
  size_t total = 0;
  for (ssize_t sent = 0; sent >= 0; sent = write(c->fd, data, sizeof data)) {
    total += sent;
    for (size_t index = 0; index < sizeof data; ++index) data[index] = (total + index) % 251;
  }
  CHECK(errno == EAGAIN);
  printf("%zu\n", total);
  fflush(stdout);
}

// Says on standard output what the calls on a socket that its peer has reset come to.
STEP(reset) {
  signal(SIGPIPE, SIG_IGN);
  puts("ready");
  fflush(stdout);
  // With no events asked for, only the reset ends this wait.
  const int epoll = epoll_create1(0);
  struct epoll_event event = {0};
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, c->fd, &event) == 0 && epoll_wait(epoll, &event, 1, -1));
  for (int errors = 0; errors < 2; poll(NULL, 0, 0)) {
    if (write(c->fd, "x", 1) < 0 && ++errors) puts(strerrorname_np(errno));
  }
}
