// SPDX-License-Identifier: MIT
// usage: example-batch PORT. A batched and boxed server that answers each line with "+OK".
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <privbox.hpp>
#include <privbox/batch.hpp>
#include <string>

namespace batch = privbox::batch;

namespace {

// False once the connection is over. A client that lets its replies pile up is dropped.
bool answer(int client) {
  std::array<char, 4096> request;
  const ssize_t size = batch::read(client, request.data(), request.size());
  if (size <= 0) return size < 0 && errno == EAGAIN;
  std::string reply;
  for (auto lines = std::count(request.begin(), request.begin() + size, '\n'); lines-- != 0;) {
    reply += "+OK\r\n";
  }
  return batch::send(client, reply.data(), reply.size(), MSG_NOSIGNAL) == std::ssize(reply);
}

// Returns the errno that ended it.
int serve(int listener) {
  const int epoll = epoll_create1(0);
  const auto watch = [epoll](int fd) {
    epoll_event event{EPOLLIN, {.fd = fd}};
    batch::watch(epoll, EPOLL_CTL_ADD, fd, &event);
  };
  watch(listener);
  for (std::array<epoll_event, 256> events;;) {
    const int ready = batch::wait(epoll, events.data(), events.size(), -1);
    if (ready < 0 && errno != EINTR) return errno;
    for (int index = 0; index < ready; ++index) {
      if (const int fd = events[index].data.fd; fd != listener) {
        if (!answer(fd)) batch::close(fd);
      } else if (const int client = accept4(fd, nullptr, nullptr, SOCK_NONBLOCK); client >= 0) {
        batch::add(client);
        watch(client);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (batch::start() != 0) return 1;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  sockaddr_in local{.sin_family = AF_INET,
                    .sin_port = htons(argc > 1 ? std::atoi(argv[1]) : 0),
                    .sin_addr = {htonl(INADDR_LOOPBACK)},
                    .sin_zero = {}};
  socklen_t length = sizeof local;
  if (bind(listener, reinterpret_cast<sockaddr*>(&local), length) == 0 &&
      listen(listener, SOMAXCONN) == 0 &&
      getsockname(listener, reinterpret_cast<sockaddr*>(&local), &length) == 0) {
    std::printf("back end %s, listening on port %d\n", batch::back_end(), ntohs(local.sin_port));
    std::fflush(stdout);
    errno = privbox::boxed<serve>(listener);
  }
  std::perror("example-batch");
  return 1;
}
