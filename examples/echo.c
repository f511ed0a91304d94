/* SPDX-License-Identifier: MIT */
/* usage: example-echo-c PORT. An epoll echo server whose event loop runs in a box. */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <privbox.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

struct client {
  int fd;
  ssize_t sent, received;
  char buffer[4096];
};

static int watch(int epoll, int operation, struct client* client, unsigned events) {
  struct epoll_event event = {events, {.ptr = client}};
  return epoll_ctl(epoll, operation, client->fd, &event);
}

static void admit(int epoll, int listener) {
  const int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK);
  if (fd < 0) return;
  struct client* client = calloc(1, sizeof *client);
  if (client != NULL) client->fd = fd;
  if (client != NULL && watch(epoll, EPOLL_CTL_ADD, client, EPOLLIN) == 0) return;
  free(client);
  close(fd);
}

/* Reads only when all that came before has been sent. False once the connection is over. */
static bool echo(int epoll, struct client* client) {
  const bool was_blocked = client->sent < client->received;
  if (!was_blocked) {
    client->sent = 0;
    client->received = read(client->fd, client->buffer, sizeof client->buffer);
    if (client->received <= 0) return client->received < 0 && errno == EAGAIN;
  }
  const ssize_t sent = send(client->fd, client->buffer + client->sent,
                            client->received - client->sent, MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) return false;
  if (sent > 0) client->sent += sent;
  const bool blocked = client->sent < client->received;
  if (blocked != was_blocked) watch(epoll, EPOLL_CTL_MOD, client, blocked ? EPOLLOUT : EPOLLIN);
  return true;
}

/* Ordinary code, but for the tag. Returns the errno that ended it. */
PRIVBOX_MARKER static int serve(int listener) {
  const int epoll = epoll_create1(0);
  struct epoll_event events[64] = {{EPOLLIN, {.ptr = NULL}}};
  epoll_ctl(epoll, EPOLL_CTL_ADD, listener, events);
  for (;;) {
    const int ready = epoll_wait(epoll, events, 64, -1);
    if (ready < 0 && errno != EINTR) return errno;
    for (int index = 0; index < ready; ++index) {
      struct client* client = events[index].data.ptr;
      if (client == NULL) {
        admit(epoll, listener);
      } else if (!echo(epoll, client)) {
        close(client->fd);
        free(client);
      }
    }
  }
}

int main(int argc, char** argv) {
  if (privbox_load(serve) != 0) return 1;
  struct sockaddr_in address = {.sin_family = AF_INET,
                                .sin_port = htons(argc > 1 ? atoi(argv[1]) : 0),
                                .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr* name = (struct sockaddr*)&address;
  socklen_t size = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  if (bind(listener, name, size) == 0 && listen(listener, SOMAXCONN) == 0) {
    getsockname(listener, name, &size);
    printf("listening on port %d\n", ntohs(address.sin_port));
    fflush(stdout);
    errno = privbox_invoke(serve, listener); /* in place of serve(listener) */
  }
  perror("echo");
  return 1;
}
