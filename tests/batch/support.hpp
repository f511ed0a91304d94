// SPDX-License-Identifier: MIT
// Connections on loopback, and a fixture that fails unless PRIVBOX_BATCH's back end batched.
#pragma once

#include <gtest/gtest.h>
#include <sys/eventfd.h>

#include <chrono>
#include <privbox/batch.hpp>
#include <string>
#include <vector>

namespace batch = privbox::batch;

// Only a failing test waits for this long.
inline constexpr int kPatienceMs = 20'000;

class Patience {
 public:
  bool lasts() const { return std::chrono::steady_clock::now() < end_; }

 private:
  std::chrono::steady_clock::time_point end_ =
      std::chrono::steady_clock::now() + std::chrono::milliseconds(kPatienceMs);
};

// Part of an endless stream in which a lost, doubled or moved byte shows.
inline std::string pattern(std::size_t size, std::uint64_t offset = 0) {
  std::string bytes(size, 0);
  for (char& byte : bytes) {
    const std::uint64_t mixed = ++offset * 0x9e3779b97f4a7c15;
    byte = static_cast<char>((mixed ^ mixed >> 29) * 0xbf58476d1ce4e5b9 >> 56);
  }
  return bytes;
}

enum class Transport : std::uint8_t { tcp, local };

// Neither end blocks.
struct Ends {
  int server;
  int peer;
};

inline Ends connect_ends(Transport transport) {
  if (transport == Transport::local) {
    std::array<int, 2> pair{};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.data()), 0);
    return {pair[0], pair[1]};
  }
  sockaddr_in place{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t length = sizeof place;
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int peer = socket(AF_INET, SOCK_STREAM, 0);
  EXPECT_TRUE(bind(listener, address, length) == 0 && listen(listener, 1) == 0 &&
              getsockname(listener, address, &length) == 0 && connect(peer, address, length) == 0);
  const int server = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK);
  close(listener);
  fcntl(peer, F_SETFL, O_NONBLOCK);
  for (const int fd : {server, peer}) batch::core::set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  return {server, peer};
}

inline bool comes(int fd, short events) {
  pollfd one{fd, events, 0};
  return poll(&one, 1, kPatienceMs) == 1;
}

inline int queued_in_kernel(int fd) {
  int size = -1;
  ioctl(fd, FIONREAD, &size);
  return size;
}

// Up to `size` bytes, or to the stream's end. It makes no call that would send what is held.
inline std::string receive(int fd, std::size_t size = std::string::npos) {
  std::string bytes;
  std::array<char, 65536> part;
  while (bytes.size() < size && comes(fd, POLLIN)) {
    const ssize_t got = read(fd, part.data(), std::min(part.size(), size - bytes.size()));
    if (got <= 0) break;
    bytes.append(part.data(), got);
  }
  return bytes;
}

inline std::string take(int fd, std::size_t size, int flags = 0) {
  std::string bytes(size, 0);
  const ssize_t got = batch::recv(fd, bytes.data(), size, flags);
  return got < 0 ? strerrorname_np(errno) : bytes.substr(0, got);
}

// Returns whether the write went through the loop.
inline bool hold(int fd, const std::string& bytes) {
  const std::uint64_t before = batch::batched_calls();
  const ssize_t written = batch::write(fd, bytes.data(), bytes.size());
  return std::cmp_equal(written, bytes.size()) && batch::batched_calls() == before + 1;
}

class Batched : public testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(batch::start(), 0); }

  void TearDown() override {
    EXPECT_GT(batch::batched_calls(), calls_before_) << "nothing was batched";
    EXPECT_STREQ(batch::back_end(), std::getenv("PRIVBOX_BATCH"));
  }

 private:
  std::uint64_t calls_before_ = batch::batched_calls();
};

// One connection, which has been seen to be read, in a turn that holds writes. It needs
// PRIVBOX_BATCH_LEAST=1.
class Connected : public Batched, public testing::WithParamInterface<Transport> {
 protected:
  void SetUp() override {
    Batched::SetUp();
    epoll_event always{EPOLLIN, {}};
    ASSERT_EQ(epoll_ctl(busy_epoll_, EPOLL_CTL_ADD, always_ready_, &always), 0);
    const Ends ends = adopt(connect_ends(GetParam()));
    server = ends.server;
    peer = ends.peer;
    ASSERT_EQ(take(server, 1), "EAGAIN");
    next_turn();
  }

  void TearDown() override {
    Batched::TearDown();
    for (const int fd : opened_) batch::close(fd);
  }

  Ends adopt(Ends ends) {
    opened_.insert(opened_.end(), {ends.server, ends.peer});
    batch::add(ends.server);
    EXPECT_EQ(watch(ends.server, EPOLLIN, EPOLL_CTL_ADD), 0);
    return ends;
  }

  void close_early(int fd) {
    std::erase(opened_, fd);
    EXPECT_EQ(fd == server ? batch::close(fd) : close(fd), 0);
  }

  int watch(int fd, std::uint32_t events, int operation = EPOLL_CTL_MOD) const {
    epoll_event event{events, {.u64 = kData + fd}};
    return batch::watch(epoll, operation, fd, &event) == 0 ? 0 : errno;
  }

  // What one wait reports for `fd`.
  std::uint32_t events_of(int fd, int timeout = 0) const {
    std::array<epoll_event, 256> events;
    const int count = batch::wait(epoll, events.data(), events.size(), timeout);
    for (int index = 0; index < count; ++index) {
      if (events[index].data.u64 == kData + fd) return events[index].events;
    }
    return 0;
  }

  void next_turn() const {
    epoll_event event;
    EXPECT_EQ(batch::wait(busy_epoll_, &event, 1, 0), 1);
  }

  void arrive(const std::string& bytes) const {
    ASSERT_EQ(write(peer, bytes.data(), bytes.size()), std::ssize(bytes));
    ASSERT_TRUE(comes(server, POLLIN));
  }

  void read_ahead(const std::string& bytes) const {
    arrive(bytes);
    ASSERT_EQ(events_of(server), EPOLLIN);
    ASSERT_EQ(queued_in_kernel(server), 0) << "it was not read ahead";
  }

  // Holds a write for which the kernel then has no room. Returns all that the peer is owed.
  std::string hold_too_much() const {
    EXPECT_TRUE(hold(server, pattern(1)));
    next_turn();
    batch::core::set_option(server, SOL_SOCKET, SO_SNDBUF, 100'000);
    std::size_t size = 1;
    for (ssize_t sent = 0; sent >= 0; size += std::max<ssize_t>(sent, 0)) {
      sent = write(server, pattern(65536, size).data(), 65536);
    }
    batch::core::set_option(server, SOL_SOCKET, SO_SNDBUF, 1);
    EXPECT_TRUE(hold(server, pattern(8000, size)));
    return pattern(size + 8000);
  }

  static constexpr std::uint64_t kData = 0x1234'5678'0000'0000;
  int epoll = epoll_create1(0);
  int server = -1;
  int peer = -1;

 private:
  int busy_epoll_ = epoll_create1(0);
  int always_ready_ = eventfd(1, 0);
  std::vector<int> opened_{epoll, busy_epoll_, always_ready_};
};

#define ON_EACH_TRANSPORT(suite)                                                         \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values(Transport::tcp, Transport::local), \
                           [](const auto& run) { return run.index == 0 ? "Tcp" : "Unix"; })
