// SPDX-License-Identifier: MIT
// What may happen to bytes that were read ahead.
#include <sys/resource.h>

#include <fstream>
#include <thread>

#include "support.hpp"

namespace {

using Reads = Connected;
ON_EACH_TRANSPORT(Reads);

TEST_P(Reads, WhatIsLeftStaysReadable) {
  read_ahead("abcdef");
  EXPECT_EQ(take(server, 2), "ab");
  EXPECT_EQ(events_of(server, kPatienceMs), EPOLLIN);
  pollfd one{server, POLLIN, 0};
  EXPECT_EQ(batch::poll(&one, 1, kPatienceMs), 1);
  EXPECT_EQ(one.revents, POLLIN);
  EXPECT_EQ(batch::readable(server), 4);
  EXPECT_EQ(take(server, 9, MSG_PEEK), "cdef");
  EXPECT_EQ(take(server, 9), "cdef");
  EXPECT_EQ(events_of(server), 0);
}

TEST_P(Reads, EventsFollowTheInterest) {
  read_ahead("abc");
  ASSERT_EQ(watch(server, EPOLLOUT), 0);
  EXPECT_EQ(events_of(server), EPOLLOUT);
  ASSERT_EQ(watch(server, 0, EPOLL_CTL_DEL), 0);
  EXPECT_EQ(events_of(server), 0);
  ASSERT_EQ(watch(server, EPOLLIN | EPOLLOUT, EPOLL_CTL_ADD), 0);
  EXPECT_EQ(events_of(server), EPOLLIN | EPOLLOUT);
  ASSERT_EQ(watch(server, EPOLLIN | EPOLLET), 0);
  EXPECT_EQ(events_of(server), EPOLLIN);
  EXPECT_EQ(events_of(server), 0);
  arrive("def");
  EXPECT_EQ(events_of(server, kPatienceMs), EPOLLIN);
  EXPECT_EQ(take(server, 9), "abcdef");
}

// As a Redis module's thread does, while the main one waits for the lock that it has.
TEST_P(Reads, AThreadThatStandsInSeesWhatWasReadAhead) {
  read_ahead("abc");
  std::thread([&] {
    EXPECT_EQ(events_of(server), EPOLLIN);
    EXPECT_EQ(events_of(server, kPatienceMs), EPOLLIN);
    EXPECT_EQ(take(server, 9), "abc");
    EXPECT_EQ(events_of(server), 0);
  }).join();
}

TEST_P(Reads, APeekSeesWhatCameSinceTheLast) {
  read_ahead("ab");
  EXPECT_EQ(take(server, 9, MSG_PEEK), "ab");
  arrive("cd");
  EXPECT_EQ(take(server, 9, MSG_PEEK), "abcd");
}

TEST_P(Reads, AReadGivesAllThatWasCounted) {
  read_ahead("ab");
  arrive("cd");
  EXPECT_EQ(batch::readable(server), 4);
  EXPECT_EQ(take(server, 4), "abcd");
}

TEST_P(Reads, FlagsThatChangeNothingAreAccepted) {
  read_ahead("abcd");
  EXPECT_EQ(take(server, 2, MSG_NOSIGNAL), "ab");
  EXPECT_EQ(take(server, 9, MSG_WAITALL), "cd");
}

TEST_P(Reads, BytesComeBeforeAReset) {
  ASSERT_TRUE(hold(server, "unread"));
  read_ahead("last");
  ASSERT_TRUE(comes(peer, POLLIN));
  close_early(peer);
  ASSERT_TRUE(comes(server, 0));
  next_turn();
  EXPECT_EQ(take(server, 9), "last");
  EXPECT_EQ(take(server, 9), "ECONNRESET");
}

TEST_P(Reads, AnInterestThatCannotBeServedIsRefused) {
  read_ahead("ab");
  EXPECT_EQ(take(server, 1), "a");
  EXPECT_EQ(watch(server, EPOLLIN | EPOLLONESHOT), EBUSY);
  ASSERT_EQ(watch(server, EPOLLIN | EPOLLET), 0);
  EXPECT_EQ(events_of(server), EPOLLIN);
  // This thread could be asleep, and the kernel has nothing to wake it for.
  std::thread([&] { EXPECT_EQ(watch(server, EPOLLIN | EPOLLET), EBUSY); }).join();
}

TEST_P(Reads, ASocketThatWasNeverReadCanLeaveWhole) {
  read_ahead("seen");
  EXPECT_EQ(take(server, 9), "seen");
  const Ends unseen = adopt(connect_ends(GetParam()));
  ASSERT_EQ(write(unseen.peer, "whole", 5), 5);
  EXPECT_EQ(events_of(unseen.server, kPatienceMs), EPOLLIN);
  EXPECT_EQ(batch::remove(unseen.server), 0);
  EXPECT_EQ(queued_in_kernel(unseen.server), 5);
}

TEST_P(Reads, RemoveCountsWhatCannotLeave) {
  read_ahead("abc");
  EXPECT_EQ(batch::remove(server), 3);
  EXPECT_EQ(take(server, 9), "abc");
  arrive("de");
  EXPECT_EQ(events_of(server), EPOLLIN);
  EXPECT_EQ(queued_in_kernel(server), 2);
}

TEST_P(Reads, ASecondReaderGetsTheBytesAndEndsReadingAhead) {
  read_ahead("abc");
  std::thread([&] { EXPECT_EQ(take(server, 9), "abc"); }).join();
  EXPECT_EQ(take(server, 9), "EAGAIN");
  arrive("de");
  EXPECT_EQ(events_of(server), EPOLLIN);
  EXPECT_EQ(queued_in_kernel(server), 2);
}

TEST_P(Reads, TheNumbersNextOwnerInheritsNothing) {
  read_ahead("old");
  EXPECT_EQ(take(server, 1), "o");
  const Ends fresh = connect_ends(GetParam());
  close_early(server);
  ASSERT_EQ(dup2(fresh.server, server), server);
  close(fresh.server);
  EXPECT_EQ(take(server, 9), "EAGAIN");
  adopt({server, fresh.peer});
  EXPECT_EQ(events_of(server), 0);
}

TEST_P(Reads, UrgentDataIsNeitherHeldNorReadAhead) {
  ASSERT_TRUE(hold(server, "a"));
  const Ends tcp = adopt(connect_ends(Transport::tcp));
  ASSERT_EQ(take(tcp.server, 1), "EAGAIN");
  ASSERT_EQ(batch::send(tcp.server, "!", 1, MSG_OOB), 1);
  EXPECT_TRUE(comes(tcp.peer, POLLPRI));
  ASSERT_EQ(watch(tcp.server, EPOLLIN | EPOLLPRI), 0);
  ASSERT_EQ(send(tcp.peer, "ab?", 3, MSG_OOB), 3);
  EXPECT_EQ(events_of(tcp.server, kPatienceMs), EPOLLIN | EPOLLPRI);
  EXPECT_EQ(queued_in_kernel(tcp.server), 2);
  EXPECT_EQ(take(tcp.server, 1, MSG_OOB), "?");
}

std::size_t resident_bytes() {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize();
}

// Both ends of each pair are batched, which makes 10,000 with as many descriptors.
TEST_P(Reads, IdleConnectionsHaveNoBuffers) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ASSERT_TRUE(setrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur > 10'100);
  const std::size_t before = resident_bytes();
  for (int count = 0; count < 10'000; count += 2) {
    const Ends ends = adopt(connect_ends(GetParam()));
    batch::add(ends.peer);
    ASSERT_EQ(take(ends.server, 1), "EAGAIN");
    ASSERT_TRUE(hold(ends.peer, pattern(4000)));
    ASSERT_EQ(events_of(ends.server, kPatienceMs), EPOLLIN);
    ASSERT_EQ(queued_in_kernel(ends.server), 0);
    ASSERT_EQ(take(ends.server, 4000).size(), 4000);
    ASSERT_TRUE(hold(ends.server, "reply"));
  }
  EXPECT_LT(resident_bytes(), before + (2 << 20));
}

}  // namespace
