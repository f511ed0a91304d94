// SPDX-License-Identifier: MIT
// A batching loop in a box: in mode user on the host, and in ring 0 in the guest.
#include "../library/support.hpp"
#include "support.hpp"

namespace {

constexpr int kConnections = 4;
constexpr int kTurns = 100;

struct Outcome {
  bool was_boxed = true;
  int echoed = 0;
  const char* back_end = "";
};

void echo_turns(int epoll, const Ends* all, Outcome* outcome) {
  for (int turn = 0; turn < kTurns; ++turn) {
    for (const Ends& ends : std::span(all, kConnections)) {
      if (write(ends.peer, &turn, sizeof turn) < 0 || !comes(ends.server, POLLIN)) return;
    }
    std::array<epoll_event, kConnections> events;
    const int count = batch::wait(epoll, events.data(), kConnections, kPatienceMs);
    for (const epoll_event& event : std::span(events.data(), std::max(count, 0))) {
      std::array<char, 64> bytes;
      const ssize_t size = batch::read(event.data.fd, bytes.data(), bytes.size());
      outcome->echoed += size > 0 && batch::write(event.data.fd, bytes.data(), size) == size;
    }
    outcome->was_boxed = outcome->was_boxed && is_boxed();
  }
  batch::flush();
  outcome->back_end = batch::back_end();
}

TEST(Boxed, EchoesThroughTheLoop) {
  ASSERT_EQ(batch::start(), 0);
  const int epoll = epoll_create1(0);
  std::array<Ends, kConnections> all;
  for (std::size_t index = 0; index < all.size(); ++index) {
    all[index] = connect_ends(index % 2 == 0 ? Transport::tcp : Transport::local);
    batch::add(all[index].server);
    epoll_event event{EPOLLIN, {.fd = all[index].server}};
    ASSERT_EQ(batch::watch(epoll, EPOLL_CTL_ADD, all[index].server, &event), 0);
  }
  Outcome outcome;
  privbox::boxed<echo_turns>(epoll, all.data(), &outcome);

  EXPECT_TRUE(outcome.was_boxed);
  EXPECT_EQ(outcome.echoed, kConnections * kTurns);
  EXPECT_GT(batch::batched_calls(), kConnections * kTurns);
  // It is run with `auto` only in ring 0.
  const std::string asked = std::getenv("PRIVBOX_BATCH");
  EXPECT_EQ(outcome.back_end, asked == "auto" ? "calls" : asked);
  std::string sent;
  for (int turn = 0; turn < kTurns; ++turn)
    sent.append(reinterpret_cast<char*>(&turn), sizeof turn);
  for (const Ends& ends : all) EXPECT_EQ(receive(ends.peer, sent.size()), sent);
}

}  // namespace
