// SPDX-License-Identifier: MIT
// One seeded script of socket calls drives a batched and a plain server. TEST_SEED is the first
// seed, and TEST_SEEDS says how many to run.
#include <random>
#include <thread>

#include "support.hpp"

namespace {

struct Calls {
  void (*add)(int);
  std::size_t (*remove)(int);
  int (*flush)();
  int (*watch)(int, int, int, epoll_event*);
  int (*wait)(int, epoll_event*, int, int, const sigset_t*);
  int (*poll)(pollfd*, nfds_t, int);
  int (*readable)(int);
  ssize_t (*read)(int, void*, std::size_t);
  ssize_t (*recv)(int, void*, std::size_t, int);
  ssize_t (*write)(int, const void*, std::size_t);
  ssize_t (*send)(int, const void*, std::size_t, int);
  ssize_t (*writev)(int, const iovec*, int);
  ssize_t (*sendmsg)(int, const msghdr*, int);
  int (*shutdown)(int, int);
  int (*close)(int);
};

const Calls kBatched{batch::add,  batch::remove,   batch::flush,   batch::watch,    batch::wait,
                     batch::poll, batch::readable, batch::read,    batch::recv,     batch::write,
                     batch::send, batch::writev,   batch::sendmsg, batch::shutdown, batch::close};

const Calls kPlain{[](int) {},
                   [](int) { return std::size_t{0}; },
                   [] { return 0; },
                   epoll_ctl,
                   epoll_pwait,
                   poll,
                   queued_in_kernel,
                   read,
                   recv,
                   write,
                   send,
                   writev,
                   sendmsg,
                   shutdown,
                   close};

// One direction. The script decides what is to be written, whatever the calls' results.
struct Stream {
  std::string unsent() const {
    return pattern(std::min<std::size_t>(due - sent, 300'000), salt + sent);
  }
  std::size_t in_flight() const { return sent - got.size(); }

  std::uint64_t salt = 0;
  std::size_t due = 0;
  std::size_t sent = 0;
  std::string got;
};

struct Connection {
  bool is_owed_event() const {
    return (interest & EPOLLIN) != 0 && !is_spent && in.in_flight() != 0 &&
           ((interest & EPOLLET) == 0 || has_edge);
  }

  Ends ends{};
  Stream in, out;
  std::uint32_t interest = 0;  // 0 if it is not watched
  bool has_edge = false;
  bool is_spent = false;  // its one shot
};

// Drawn whole, so that both servers get the same script.
struct Step {
  explicit Step(std::mt19937_64& random)
      : action(random() % 1000), index(random()), variant(random() % 1'000'000) {
    const std::uint64_t scale = random() % 1000;
    const std::size_t most = scale < 30 ? 1 : scale < 900 ? 200 : scale < 980 ? 8192 : 20'000;
    size = scale == 999 ? 300'000 : scale >= 990 ? 8188 + scale % 9 : random() % most;
  }

  std::uint64_t action, index, variant;
  std::size_t size;
};

class Server {
 public:
  explicit Server(const Calls& calls) : calls_(calls) {}

  // Returns what each side of each connection got.
  std::vector<std::string> run(std::uint64_t seed) {
    std::mt19937_64 random(seed);
    for (Connection& one : all_) open(one, random());
    for (int count = 0; count < 6000 && !testing::Test::HasFailure(); ++count) {
      const Step step(random);
      if (step.variant % 397 == 0 && step.action < 800) {
        std::thread([&] { take_step(step); }).join();
      } else {
        take_step(step);
      }
    }
    for (Connection& one : all_) finish(one, false);
    close(epoll_);
    return transcript_;
  }

 private:
  void take_step(const Step& step) {
    Connection& one = all_[step.index % all_.size()];
    if (step.action < 220) return peer_writes(one, step.size);
    if (step.action < 440)
      return server_reads(one, step.size * (1 + step.variant % 5), step.variant / 5);
    if (step.action < 680) return server_writes(one, step.size, step.variant);
    if (step.action < 730)
      return peer_reads(one, step.index % all_.size() == 0 ? 10 : step.size * 20);
    if (step.action < 770) return change_interest(one, step.variant);
    if (step.action < 790) return look(one);
    if (step.action < 800) return disturb(one, step.variant);
    if (step.action < 995) return wait(step.variant % 4 == 0 ? 1 + step.size % 3 : all_.size());
    step.action == 995 ? vanish(one) : finish(one, step.variant % 2 == 0);
    open(one, step.variant);
  }

  void open(Connection& one, std::uint64_t variant) {
    one = {};
    one.ends = connect_ends(variant / 2 % 2 == 0 ? Transport::tcp : Transport::local);
    one.in.salt = variant << 32;
    one.out.salt = ~variant << 32;
    calls_.add(one.ends.server);
    change_interest(one, 0);
  }

  static void count_sent(Stream& stream, ssize_t result) {
    ASSERT_TRUE(result >= 0 || errno == EAGAIN) << strerrorname_np(errno);
    stream.sent += std::max<ssize_t>(result, 0);
  }

  static void count_got(Stream& stream, const std::string& buffer, ssize_t result, bool keep) {
    ASSERT_TRUE(result >= 0 || errno == EAGAIN) << strerrorname_np(errno);
    const std::string bytes = buffer.substr(0, std::max<ssize_t>(result, 0));
    ASSERT_LE(bytes.size(), stream.in_flight());
    ASSERT_TRUE(bytes == pattern(bytes.size(), stream.salt + stream.got.size())) << "wrong bytes";
    if (keep) stream.got += bytes;
  }

  static void peer_writes(Connection& one, std::size_t more) {
    one.in.due += more;
    if (one.in.in_flight() == 0) one.has_edge = true;
    const std::string bytes = one.in.unsent();
    count_sent(one.in, write(one.ends.peer, bytes.data(), bytes.size()));
  }

  static void peer_reads(Connection& one, std::size_t size) {
    std::string buffer(size, 0);
    count_got(one.out, buffer, read(one.ends.peer, buffer.data(), size), true);
  }

  void server_reads(Connection& one, std::size_t size, std::uint64_t variant) const {
    constexpr std::array<int, 4> kFlags{0, MSG_PEEK, MSG_DONTWAIT, MSG_WAITALL};
    const int flags = kFlags[variant % kFlags.size()];
    std::string buffer(size, 0);
    const ssize_t result = flags == 0 ? calls_.read(one.ends.server, buffer.data(), size)
                                      : calls_.recv(one.ends.server, buffer.data(), size, flags);
    count_got(one.in, buffer, result, flags != MSG_PEEK);
    EXPECT_TRUE(result != 0 || size == 0) << "the stream ended early";
  }

  void server_writes(Connection& one, std::size_t more, std::uint64_t variant) const {
    one.out.due += more;
    std::string bytes = one.out.unsent();
    const std::size_t cut = variant / 4 % (bytes.size() + 1);
    std::array<iovec, 3> parts{
        {{bytes.data(), cut}, {nullptr, 0}, {bytes.data() + cut, bytes.size() - cut}}};
    const msghdr message{nullptr, 0, parts.data(), parts.size(), nullptr, 0, 0};
    const int fd = one.ends.server;
    switch (variant % 4) {
      case 0: return count_sent(one.out, calls_.write(fd, bytes.data(), bytes.size()));
      case 1: return count_sent(one.out, calls_.send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL));
      case 2: return count_sent(one.out, calls_.writev(fd, parts.data(), parts.size()));
      default: return count_sent(one.out, calls_.sendmsg(fd, &message, 0));
    }
  }

  void change_interest(Connection& one, std::uint64_t variant) {
    constexpr std::array<std::uint32_t, 9> kInterests{EPOLLIN,
                                                      EPOLLIN | EPOLLRDHUP,
                                                      EPOLLIN | EPOLLOUT,
                                                      EPOLLIN | EPOLLET,
                                                      EPOLLIN | EPOLLOUT | EPOLLET,
                                                      EPOLLIN | EPOLLONESHOT,
                                                      EPOLLOUT,
                                                      EPOLLIN,
                                                      0};
    const std::uint32_t interest = kInterests[variant % kInterests.size()];
    if (interest == 0 && one.interest == 0) return;
    const int operation = interest == 0       ? EPOLL_CTL_DEL
                          : one.interest == 0 ? EPOLL_CTL_ADD
                                              : EPOLL_CTL_MOD;
    epoll_event event{interest, {.ptr = &one}};
    if (calls_.watch(epoll_, operation, one.ends.server, &event) != 0) {
      const bool may_refuse = (interest & EPOLLONESHOT) != 0 || gettid() != getpid();
      ASSERT_TRUE(errno == EBUSY && may_refuse && one.in.in_flight() != 0)
          << strerrorname_np(errno);
      return;
    }
    one.interest = interest;
    one.has_edge = true;
    one.is_spent = false;
  }

  void look(Connection& one) const {
    const bool has_bytes = one.in.in_flight() != 0;
    pollfd asked{one.ends.server, POLLIN, 0};
    EXPECT_EQ(calls_.poll(&asked, 1, has_bytes ? kPatienceMs : 0), has_bytes);
    const int size = calls_.readable(one.ends.server);
    EXPECT_EQ(size > 0, has_bytes);
    EXPECT_LE(size, one.in.in_flight());
  }

  void disturb(Connection& one, std::uint64_t variant) const {
    const int fd = one.ends.server;
    if (variant % 16 == 0) {
      EXPECT_LE(calls_.remove(fd), one.in.in_flight());
    } else if (variant % 16 > 4) {
      EXPECT_EQ(calls_.flush(), 0);
    } else if (batch::core::option(fd, SOL_SOCKET, SO_DOMAIN) == AF_UNIX) {
      batch::core::set_option(fd, SOL_SOCKET, SO_SNDBUF, 1);
    } else {
      batch::core::set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1);
    }
  }

  // Until all that is readable has been reported.
  void wait(std::size_t room) {
    std::vector<Connection*> owed;
    for (Connection& one : all_) {
      if (one.is_owed_event()) owed.push_back(&one);
    }
    std::vector<epoll_event> events(room);
    const Patience patience;
    do {
      const int count =
          calls_.wait(epoll_, events.data(), room, owed.empty() ? 0 : kPatienceMs, nullptr);
      ASSERT_GE(count, 0);
      for (const epoll_event& event : std::span(events.data(), count)) {
        Connection& one = *static_cast<Connection*>(event.data.ptr);
        const bool is_readable = (event.events & EPOLLIN) != 0;
        ASSERT_TRUE((event.events & ~one.interest) == 0 && !one.is_spent) << "an unwanted event";
        ASSERT_TRUE(!is_readable || one.in.in_flight() != 0) << "a spurious event";
        one.is_spent = (one.interest & EPOLLONESHOT) != 0;
        if (is_readable) one.has_edge = false;
        if (is_readable) std::erase(owed, &one);
      }
    } while (!owed.empty() && patience.lasts());
    ASSERT_TRUE(owed.empty()) << "readiness was lost";
  }

  void finish(Connection& one, bool by_shutdown) {
    const Patience patience;
    while ((one.in.got.size() < one.in.due || one.out.sent < one.out.due) &&
           !testing::Test::HasFailure()) {
      ASSERT_TRUE(patience.lasts()) << "bytes were lost";
      peer_writes(one, 0);
      server_reads(one, 65536, 0);
      server_writes(one, 0, 0);
      peer_reads(one, 65536);
    }
    EXPECT_EQ(
        by_shutdown ? calls_.shutdown(one.ends.server, SHUT_WR) : calls_.close(one.ends.server), 0);
    transcript_.push_back(one.in.got);
    transcript_.push_back(one.out.got + receive(one.ends.peer));
    if (by_shutdown) calls_.close(one.ends.server);
    close(one.ends.peer);
  }

  // How much arrives is then a matter of chance, but both directions have to end.
  void vanish(Connection& one) const {
    close(one.ends.peer);
    const Patience patience;
    while (calls_.write(one.ends.server, "x", 1) == 1 || errno == EAGAIN) {
      ASSERT_TRUE(patience.lasts()) << "no write failed";
      calls_.flush();
    }
    std::string buffer(65536, 0);
    for (ssize_t got = 0;
         (got = calls_.read(one.ends.server, buffer.data(), buffer.size())) != 0;) {
      ASSERT_TRUE(patience.lasts()) << "no read ended";
      if (got > 0) count_got(one.in, buffer, got, true);
    }
    calls_.close(one.ends.server);
  }

  const Calls& calls_;
  int epoll_ = epoll_create1(0);
  std::array<Connection, 6> all_;
  std::vector<std::string> transcript_;
};

std::uint64_t number_from(const char* variable, std::uint64_t fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::stoull(value) : fallback;
}

using Property = Batched;

TEST_F(Property, BothServersMoveTheSameBytes) {
  const std::uint64_t first = number_from("TEST_SEED", 1);
  for (std::uint64_t seed = first; seed < first + number_from("TEST_SEEDS", 8) && !HasFailure();
       ++seed) {
    const std::uint64_t before = batch::batched_calls();
    std::cout << "TEST_SEED=" << seed << std::flush;
    EXPECT_TRUE(Server(kPlain).run(seed) == Server(kBatched).run(seed));
    std::cout << ": " << batch::batched_calls() - before << " calls batched\n";
  }
}

}  // namespace
