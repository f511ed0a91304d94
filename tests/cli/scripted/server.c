// SPDX-License-Identifier: MIT
// usage: server LISTENER CLIENTS. The step "turn" goes back to the event loop.
#include "server.h"

#include <dlfcn.h>
#include <poll.h>

void fail(const char* what) {
  fprintf(stderr, "failed: %s: %m\n", what);
  _exit(99);
}

void put(int fd, const char* data, size_t size) {
  while (size != 0) {
    const ssize_t sent = write(fd, data, size);
    if (sent < 0) {
      CHECK(errno == EAGAIN);
      poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
      continue;
    }
    data += sent;
    size -= sent;
  }
}

STEP(write) { put(c->fd, c->text, c->size); }

static void run_step(struct client* c, const char* name) {
  char symbol[64];
  snprintf(symbol, sizeof symbol, "step_%s", name);
  void (*step)(struct client*) = dlsym(RTLD_DEFAULT, symbol);
  CHECK(step != NULL);
  const int dots = c->steps_done * 37 % 200;
  c->size = sprintf(c->text, "%d", c->steps_done);
  memset(c->text + c->size, '.', dots);
  c->size += dots;
  c->size += sprintf(c->text + c->size, ";");
  step(c);
  ++c->steps_done;
}

static void watch(int epoll, int operation, int fd, unsigned events, struct client* c) {
  CHECK(epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.ptr = c}}) == 0);
}

// Returns whether the script has ended.
static int serve(int epoll, struct client* c) {
  if (c->rest == NULL) {
    const ssize_t size = read(c->fd, c->script + c->received, sizeof c->script - c->received);
    CHECK(size > 0);
    c->received += size;
    if (c->script[c->received - 1] != '\n') return 0;
    c->script[c->received - 1] = '\0';
    c->rest = c->script;
  }
  watch(epoll, EPOLL_CTL_DEL, c->fd, 0, c);
  for (const char* name; (name = strsep(&c->rest, " ")) != NULL;) {
    if (strcmp(name, "turn") == 0) {
      watch(epoll, EPOLL_CTL_ADD, c->fd, EPOLLOUT, c);
      return 0;
    }
    run_step(c, name);
  }
  if (c->fd >= 0) CHECK(close(c->fd) == 0);
  free(c);
  return 1;
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  const int listener = atoi(argv[1]);
  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  watch(epoll, EPOLL_CTL_ADD, listener, EPOLLIN, NULL);
  for (int left = atoi(argv[2]); left > 0;) {
    struct epoll_event events[16];
    const int count = epoll_wait(epoll, events, 16, -1);
    CHECK(count > 0 || errno == EINTR);
    for (int index = 0; index < count; ++index) {
      struct client* c = events[index].data.ptr;
      if (c != NULL) {
        left -= serve(epoll, c);
        continue;
      }
      c = calloc(1, sizeof *c);
      c->fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
      watch(epoll, EPOLL_CTL_ADD, c->fd, EPOLLIN, c);
    }
  }
  return 0;
}
