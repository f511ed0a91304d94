// SPDX-License-Identifier: MIT
// usage: example-echo PORT. An epoll echo server whose event loop runs in a box.
#include <netinet/in.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <privbox.hpp>
#include <span>
#include <string>
#include <unordered_map>

namespace {

void watch(int epoll, int operation, int fd, unsigned events) {
  epoll_event event{events, {.fd = fd}};
  epoll_ctl(epoll, operation, fd, &event);
}

// Reads only when all that came before has been sent. False once the connection is over.
bool echo(int epoll, int fd, std::string& unsent) {
  const bool was_blocked = !unsent.empty();
  if (!was_blocked) {
    std::array<char, 4096> buffer;
    const ssize_t received = read(fd, buffer.data(), buffer.size());
    if (received <= 0) return received < 0 && errno == EAGAIN;
    unsent.assign(buffer.data(), received);
  }
  const ssize_t sent = send(fd, unsent.data(), unsent.size(), MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) return false;
  if (sent > 0) unsent.erase(0, sent);
  const bool blocked = !unsent.empty();
  if (blocked != was_blocked) watch(epoll, EPOLL_CTL_MOD, fd, blocked ? EPOLLOUT : EPOLLIN);
  return true;
}

// Ordinary code. Returns the errno that ended it.
int serve(int listener) {
  const int epoll = epoll_create1(0);
  watch(epoll, EPOLL_CTL_ADD, listener, EPOLLIN);
  std::unordered_map<int, std::string> unsent;
  std::array<epoll_event, 64> events;
  for (;;) {
    const int ready = epoll_wait(epoll, events.data(), events.size(), -1);
    if (ready < 0 && errno != EINTR) return errno;
    for (const epoll_event& event : std::span(events).first(ready < 0 ? 0 : ready)) {
      const int fd = event.data.fd;
      if (fd == listener) {
        const int client = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
        if (client >= 0) watch(epoll, EPOLL_CTL_ADD, client, EPOLLIN);
      } else if (!echo(epoll, fd, unsent[fd])) {
        unsent.erase(fd);
        close(fd);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  sockaddr_in address{
      AF_INET, htons(argc > 1 ? std::atoi(argv[1]) : 0), {htonl(INADDR_LOOPBACK)}, {}};
  auto* name = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  if (bind(listener, name, size) == 0 && listen(listener, SOMAXCONN) == 0) {
    getsockname(listener, name, &size);
    std::printf("listening on port %d\n", ntohs(address.sin_port));
    std::fflush(stdout);
    errno = privbox::boxed<serve>(listener);  // in place of serve(listener)
  }
  std::perror("echo");
  return 1;
}
