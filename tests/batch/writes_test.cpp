// SPDX-License-Identifier: MIT
// What may happen to a write while it is held.
#include <sys/mman.h>
#include <sys/sendfile.h>

#include <future>
#include <thread>

#include "../library/support.hpp"
#include "support.hpp"

namespace {

using Writes = Connected;
ON_EACH_TRANSPORT(Writes);

TEST_P(Writes, TheRestOfAShortSendFollows) {
  ASSERT_TRUE(hold(server, pattern(1)));
  next_turn();
  batch::core::set_option(server, SOL_SOCKET, SO_SNDBUF, 1);
  batch::core::set_option(server, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1);
  std::size_t size = 1;
  for (; hold(server, pattern(8000, size)); size += 8000) {
    next_turn();
    if (batch::core::sockets.find(server)->unsent != nullptr) break;
  }
  ASSERT_NE(batch::core::sockets.find(server)->unsent, nullptr) << "no send was short";
  close_early(server);
  EXPECT_TRUE(receive(peer) == pattern(size + 8000));
}

TEST_P(Writes, BacklogGivesEagainAndDrainsDuringAWait) {
  const std::string owed = hold_too_much();
  next_turn();
  EXPECT_EQ(batch::write(server, "late", 4), -1);
  EXPECT_EQ(errno, EAGAIN);
  auto got = std::async(std::launch::async, [&] {
    std::string bytes = receive(peer, owed.size());
    arrive("done");
    return bytes;
  });
  EXPECT_EQ(events_of(server, -1), EPOLLIN);
  EXPECT_TRUE(got.get() == owed);
}

TEST_P(Writes, CloseDeliversBacklog) {
  const std::string owed = hold_too_much();
  close_early(server);
  EXPECT_TRUE(receive(peer) == owed);
}

TEST_P(Writes, ShutdownDeliversBacklog) {
  const std::string owed = hold_too_much();
  ASSERT_EQ(batch::shutdown(server, SHUT_WR), 0);
  EXPECT_TRUE(receive(peer) == owed);
}

TEST_P(Writes, FlushDeliversBacklog) {
  const std::string owed = hold_too_much();
  ASSERT_EQ(batch::flush(), 0);
  EXPECT_TRUE(receive(peer, owed.size()) == owed);
}

TEST_P(Writes, TheNextCallReportsAFailure) {
  ASSERT_TRUE(hold(server, "unread"));
  next_turn();
  ASSERT_TRUE(comes(peer, POLLIN));
  close_early(peer);
  ASSERT_TRUE(comes(server, 0));
  ASSERT_TRUE(hold(server, "lost"));
  next_turn();
  EXPECT_NE(events_of(server) & EPOLLHUP, 0);
  EXPECT_EQ(take(server, 1), "ECONNRESET");
  EXPECT_EQ(batch::write(server, "x", 1), -1);
  EXPECT_EQ(errno, EPIPE);
}

TEST_P(Writes, AWaitAndAPollSendFirst) {
  ASSERT_TRUE(hold(server, "wait"));
  EXPECT_EQ(events_of(server), 0);
  EXPECT_EQ(receive(peer, 4), "wait");
  next_turn();
  ASSERT_TRUE(hold(server, "poll"));
  pollfd answer{peer, POLLIN, 0};
  EXPECT_EQ(batch::poll(&answer, 1, kPatienceMs), 1);
}

TEST_P(Writes, AReadThatMayBlockSendsFirst) {
  const Ends blocking = adopt(connect_ends(GetParam()));
  fcntl(blocking.server, F_SETFL, 0);
  auto relayed = std::async(std::launch::async, [&] {
    const std::string bytes = receive(peer, 3) + ".";
    return write(blocking.peer, bytes.data(), bytes.size());
  });
  EXPECT_TRUE(hold(server, "ask"));
  EXPECT_EQ(take(blocking.server, 9), "ask.");
}

TEST_P(Writes, AThreadThatOnlyReadsStillSends) {
  ASSERT_TRUE(hold(server, "ask"));
  for (const Patience patience; patience.lasts() && queued_in_kernel(peer) == 0;) take(server, 1);
  EXPECT_EQ(queued_in_kernel(peer), 3);
}

TEST_P(Writes, AForkSendsFirstAndOnce) {
  ASSERT_TRUE(hold(server, "parent "));
  EXPECT_EQ(status_of([&] { return batch::write(server, "child", 5) != 5 || batch::flush(); }), 0);
  close_early(server);
  EXPECT_EQ(receive(peer), "parent child");
}

TEST_P(Writes, ExitDeliversBacklog) {
  ASSERT_TRUE(hold(server, "first"));
  ASSERT_EQ(std::fflush(nullptr), 0);
  const int status = status_of([&]() -> int {
    next_turn();
    const std::string size = std::to_string(hold_too_much().size());
    arrive(size);
    std::exit(HasFailure() || batch::back_end() != std::string(std::getenv("PRIVBOX_BATCH")));
  });
  ASSERT_EQ(status, 0);
  const std::size_t size = std::stoul(take(server, 20));
  close_early(server);
  EXPECT_TRUE(receive(peer) == "first" + pattern(size));
}

TEST_P(Writes, AThreadsEndDeliversBacklog) {
  std::string owed;
  std::thread([&] {
    ASSERT_EQ(batch::start(), 0);
    next_turn();
    owed = hold_too_much();
  }).join();
  EXPECT_TRUE(receive(peer, owed.size()) == owed);
}

// The first may be a copy for a replica, and the second the reply that vouches for it.
TEST_P(Writes, AWriteThatIsNotHeldOvertakesNone) {
  const Ends other = adopt(connect_ends(GetParam()));
  ASSERT_TRUE(hold(server, "stored"));
  ASSERT_EQ(batch::write(other.server, pattern(9000).data(), 9000), 9000);
  EXPECT_EQ(receive(peer, 6), "stored");
}

TEST_P(Writes, AtMost64AreHeld) {
  std::vector<Ends> all(65);
  for (Ends& ends : all) ends = adopt(connect_ends(GetParam()));
  for (const Ends& ends : all) ASSERT_TRUE(hold(ends.server, "x"));
  EXPECT_EQ(receive(all[0].peer, 1), "x");
}

TEST_P(Writes, ACallAfterLongWorkSends) {
  ASSERT_TRUE(hold(server, "old"));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  ASSERT_TRUE(hold(server, "new"));
  EXPECT_EQ(receive(peer, 3), "old");
}

TEST_P(Writes, ThreadsThatTakeTurnsKeepTheOrder) {
  constexpr std::size_t kSize = 60'000;
  std::mutex mutex;
  std::size_t sent = 0;
  const auto writer = [&] {
    ASSERT_EQ(batch::start(), 0);
    for (const Patience patience; patience.lasts(); std::this_thread::yield()) {
      next_turn();
      for (int count = 0; count < 3; ++count, std::this_thread::yield()) {
        const std::scoped_lock locked(mutex);
        if (sent == kSize) return;
        const std::string part = pattern(std::min<std::size_t>(100, kSize - sent), sent);
        sent += std::max<ssize_t>(batch::write(server, part.data(), part.size()), 0);
      }
    }
  };
  const std::array<std::jthread, 2> writers{std::jthread(writer), std::jthread(writer)};
  EXPECT_TRUE(receive(peer, kSize) == pattern(kSize));
}

TEST_P(Writes, AThreadThatDoesNotBatchKeepsTheOrder) {
  ASSERT_TRUE(hold(server, "one "));
  std::thread([&] { EXPECT_EQ(batch::write(server, "two", 3), 3); }).join();
  EXPECT_EQ(receive(peer, 7), "one two");
}

TEST_P(Writes, AfterRemoveADuplicateAndSendfileKeepTheOrder) {
  ASSERT_TRUE(hold(server, "held "));
  EXPECT_EQ(batch::remove(server), 0);
  EXPECT_FALSE(hold(server, "plain "));
  const int duplicate = dup(server);
  const int file = memfd_create("file", 0);
  ASSERT_EQ(pwrite(file, "file", 4, 0), 4);
  EXPECT_EQ(sendfile(duplicate, file, nullptr, 4), 4);
  close(duplicate);
  close(file);
  EXPECT_EQ(receive(peer, 15), "held plain file");
}

TEST_P(Writes, ASlowReaderGivesBackPressure) {
  batch::core::set_option(server, SOL_SOCKET, SO_SNDBUF, 50'000);
  std::size_t size = 0;
  for (ssize_t sent = 0; sent >= 0; size += std::max<ssize_t>(sent, 0)) {
    ASSERT_LT(size, 1 << 20);
    next_turn();
    sent = batch::write(server, pattern(1000, size).data(), 1000);
  }
  EXPECT_EQ(errno, EAGAIN);
  ASSERT_EQ(watch(server, EPOLLOUT | EPOLLET), 0);
  EXPECT_TRUE(receive(peer, size) == pattern(size));
  EXPECT_EQ(events_of(server, kPatienceMs), EPOLLOUT);
}

TEST_P(Writes, AncillaryDataIsNotHeldAndKeepsItsPlace) {
  ASSERT_TRUE(hold(server, "a"));
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof epoll)> control{};
  char byte = 'b';
  iovec part{&byte, 1};
  const msghdr message{nullptr, 0, &part, 1, control.data(), control.size(), 0};
  cmsghdr* header = CMSG_FIRSTHDR(&message);
  header->cmsg_len = CMSG_LEN(sizeof epoll);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), &epoll, sizeof epoll);
  const std::uint64_t before = batch::batched_calls();
  EXPECT_EQ(batch::sendmsg(server, &message, 0), 1);
  EXPECT_EQ(batch::batched_calls(), before);
  EXPECT_EQ(receive(peer, 2), "ab");
}

TEST_P(Writes, DatagramsAndBlockingSocketsAreNotBatched) {
  ASSERT_TRUE(hold(server, "a stream is"));
  std::vector<Ends> all{connect_ends(GetParam())};
  fcntl(all[0].server, F_SETFL, 0);
  for (const int type : {SOCK_DGRAM, SOCK_SEQPACKET}) {
    std::array<int, 2> pair{};
    ASSERT_EQ(socketpair(AF_UNIX, type | SOCK_NONBLOCK, 0, pair.data()), 0);
    all.push_back({pair[0], pair[1]});
  }
  for (const Ends& ends : all) {
    adopt(ends);
    EXPECT_EQ(take(ends.server, 1, MSG_DONTWAIT), "EAGAIN");
    ASSERT_EQ(write(ends.peer, "in", 2), 2);
    EXPECT_EQ(events_of(ends.server, kPatienceMs), EPOLLIN);
    EXPECT_EQ(queued_in_kernel(ends.server), 2);
    EXPECT_EQ(take(ends.server, 9), "in");
    EXPECT_FALSE(hold(ends.server, "out"));
    EXPECT_EQ(receive(ends.peer, 3), "out");
  }
}

}  // namespace
