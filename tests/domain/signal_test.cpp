// SPDX-License-Identifier: MIT
#include <poll.h>
#include <sys/epoll.h>
#include <sys/time.h>

#include <atomic>
#include <csetjmp>
#include <thread>

#include "support.hpp"

namespace {

using Signals = DomainTest;

std::atomic<int> host_count;
std::atomic<bool> ran_inside;

void count_in_host(int) {
  ++host_count;
  if (domain::inside()) ran_inside = true;
}

class Handler {
 public:
  Handler(int number, void (*handler)(int), int flags = 0) : number_(number) {
    struct sigaction action {};
    action.sa_handler = handler;
    action.sa_flags = flags;
    sigaction(number, &action, &old_);
    host_count = 0;
  }
  Handler(const Handler&) = delete;
  ~Handler() { sigaction(number_, &old_, nullptr); }

 private:
  int number_;
  struct sigaction old_ {};
};

// Sends SIGUSR1 to its maker, again as soon as the last has been handled.
std::jthread storm() {
  return std::jthread([target = pthread_self()](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      pthread_kill(target, SIGUSR1);
      usleep(20);
    }
  });
}

thread_local int handled;

int install(int number) {
  struct sigaction action {};
  action.sa_handler = [](int) { handled += domain::inside() ? 1 : 1000; };
  return sigaction(number, &action, nullptr) == 0 ? 0 : errno;
}

TEST_F(Signals, HaveOneOwnerWhomAParentOverrides) {
  const domain one = make({.owned_signals = {SIGUSR1}});
  const domain two = make({.owned_signals = {SIGUSR1}});
  EXPECT_EQ(*one.call(install, SIGUSR1), 0);
  EXPECT_EQ(*two.call(install, SIGUSR1), EBUSY);
  EXPECT_EQ(*one.call([] { return raise(SIGUSR1), handled; }), 1);
  EXPECT_EQ(call_from(two, SYS_kill, getpid(), SIGUSR1), -EPERM);
  raise(SIGUSR1);
  EXPECT_EQ(*one.call([] { return handled; }), 2);
  const Handler handler(SIGUSR1, count_in_host);
  raise(SIGUSR1);
  EXPECT_EQ(host_count, 1);
  EXPECT_EQ(*one.call(install, SIGUSR1), EBUSY);
  EXPECT_EQ(call_from(one, SYS_kill, getppid(), 0), -EPERM);
}

TEST_F(Signals, OfALibraryNeverInterruptTheHost) {
  domain one = make({.owned_signals = {SIGUSR1}});
  int filtered = 0;
  one.filter(500, [&](auto&) { return ++filtered; }).value();
  one.call([] { signal(SIGUSR1, [](int) { system_call(500); }); }).value();
  raise(SIGUSR1);
  EXPECT_EQ(filtered, 0);
  one.call([] {}).value();
  EXPECT_EQ(filtered, 1);
}

TEST_F(Signals, OfALibraryCannotEndTheHost) {
  const domain one = make();
  one.call([] { signal(SIGCHLD, SIG_IGN), signal(SIGALRM, SIG_DFL); }).value();
  EXPECT_EQ(in_child([] { return 5; }), 5);
  EXPECT_EQ(call_from(one, SYS_alarm, 1), -EPERM);
  int* ends = one.allocate<int>(2);
  call_from(one, SYS_pipe, ends);
  call_from(one, SYS_close, ends[0]);
  EXPECT_EQ(call_from(one, SYS_write, ends[1], "x", 1), -EPIPE);
  EXPECT_EQ(in_child([] { return raise(SIGPIPE); }), 128 + SIGPIPE);
  const auto wait_for_alarm = [] {
    signal(SIGALRM, SIG_DFL);
    for (ualarm(1000, 0);;) pause();
  };
  EXPECT_EQ(make({.owned_signals = {SIGALRM}}).call(wait_for_alarm).error().cause,
            domain::Cause::ended);
  EXPECT_FALSE(domain::create({.owned_signals = {SIGSEGV}}));
}

TEST_F(Signals, OfALibraryGoWithIt) {
  const auto start_timer = [] { signal(SIGALRM, [](int) {}), ualarm(900000, 900000); };
  make({.owned_signals = {SIGALRM}}).call(start_timer).value();
  const itimerval never{};
  itimerval left{};
  setitimer(ITIMER_REAL, &never, &left);
  EXPECT_EQ(left.it_interval.tv_usec, 0);
}

TEST_F(Signals, OfTheHostArriveAnywhereAndChangeNothing) {
  domain one = make();
  one.filter(SYS_getppid, [](auto& call) { return call.proceed() + 1; }).value();
  const Handler handler(SIGUSR1, count_in_host);
  const std::jthread sender = storm();
  const auto work = [](double start, long parent) {
    for (int count = 0; count < 8; ++count) {
      start += static_cast<double>(system_call(SYS_getppid) - parent + system_call(SYS_brk, 0));
    }
    return start;
  };
  while (host_count < 1000) ASSERT_EQ(*one.call(work, 0.5, getppid()), 8.5);
  EXPECT_FALSE(ran_inside);
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  EXPECT_TRUE(sigisemptyset(&mask));
}

TEST_F(Signals, InterruptOrRestartACallAsAsked) {
  const domain one = make();
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const int given = *one.share(ends[0]);
  char* byte = one.allocate<char>();
  {
    const Handler handler(SIGUSR1, count_in_host);
    const std::jthread sender = storm();
    EXPECT_EQ(call_from(one, SYS_read, given, byte, 1), -EINTR);
  }
  const Handler handler(SIGUSR1, count_in_host, SA_RESTART);
  const std::jthread sender = storm();
  const std::jthread writer([&] {
    while (host_count < 20) usleep(100);
    EXPECT_EQ(write(ends[1], "x", 1), 1);
  });
  EXPECT_EQ(call_from(one, SYS_read, given, byte, 1), 1);
  close(ends[0]);
  close(ends[1]);
}

TEST_F(Signals, ThatTheHostBlockedStayBlocked) {
  const domain one = make();
  const Handler handler(SIGUSR1, count_in_host);
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  raise(SIGUSR1);
  static constexpr long kNone = 0;
  EXPECT_EQ(call_from(one, SYS_rt_sigprocmask, SIG_SETMASK, &kNone, 0, 8), 0);
  EXPECT_EQ(host_count, 0);
  pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
  EXPECT_EQ(host_count, 1);
}

TEST_F(Signals, OfALibraryAreLetInByTheMaskOfAWait) {
  domain one = make({.owned_signals = {SIGUSR2}});
  one.filter(SYS_ppoll, [](auto& call) { return call.proceed(); }).value();
  const Handler handler(SIGUSR1, count_in_host);
  sigset_t hosts;
  sigemptyset(&hosts);
  sigaddset(&hosts, SIGUSR1);
  pthread_sigmask(SIG_BLOCK, &hosts, nullptr);
  raise(SIGUSR1);
  const auto wait = [](int way, bool to_thread) {
    sigset_t own;
    sigset_t none;
    sigemptyset(&none);
    sigemptyset(&own);
    sigaddset(&own, SIGUSR2);
    install(SIGUSR2);
    sigprocmask(SIG_BLOCK, &own, nullptr);
    handled = 0;
    to_thread ? raise(SIGUSR2) : kill(getpid(), SIGUSR2);
    const timespec limit{1, 0};
    epoll_event event;
    int result = 0;
    if (way == 0) result = ppoll(nullptr, 0, &limit, &none);
    if (way == 1) result = pselect(0, nullptr, nullptr, nullptr, &limit, &none);
    if (way == 2) result = epoll_pwait(epoll_create1(0), &event, 1, 1000, &none);
    const bool interrupted = result < 0 && errno == EINTR && handled == 1;
    sigprocmask(SIG_BLOCK, nullptr, &own);
    return interrupted && sigismember(&own, SIGUSR2) != 0;
  };
  for (int way = 0; way < 6; ++way) EXPECT_TRUE(*one.call(wait, way / 2, way % 2 == 0)) << way;
  EXPECT_EQ(host_count, 0);
  pthread_sigmask(SIG_UNBLOCK, &hosts, nullptr);
  EXPECT_EQ(host_count, 1);
}

TEST_F(Signals, OfTheHostsOwnFaultsWorkAsBefore) {
  const domain one = make();
  static sigjmp_buf recovery;
  static char alternate[1 << 16];
  static const char* handler_frame;
  const auto recover = [](int) {
    handler_frame = static_cast<char*>(__builtin_frame_address(0));
    siglongjmp(recovery, 1);
  };
  const auto child = [&] {
    const stack_t stack{alternate, 0, sizeof alternate};
    sigaltstack(&stack, nullptr);
    const Handler handler(SIGILL, recover, SA_ONSTACK | SA_RESETHAND);
    if (signal_of(one.call([] { __builtin_trap(); })) != SIGILL) return 1;
    if (sigsetjmp(recovery, 1) == 0) asm volatile("ud2");
    if (handler_frame < alternate || handler_frame >= std::end(alternate)) return 2;
    asm volatile("ud2");
    return 3;
  };
  EXPECT_EQ(in_child(child), 128 + SIGILL);
}

// The stack is set before the thread's first request, and then after it.
TEST_F(Signals, KeepTheHostsAutodisarm) {
  constexpr int kAutoDisarm = INT32_MIN;
  static char alternate[1 << 16];
  static int disarmed;
  const auto flags = [] {
    stack_t now{};
    return sigaltstack(nullptr, &now), now.ss_flags;
  };
  const auto look = [](int) {
    stack_t now{};
    sigaltstack(nullptr, &now);
    const auto* here = reinterpret_cast<char*>(&now);
    if (now.ss_flags == SS_DISABLE && here > alternate && here < std::end(alternate)) ++disarmed;
  };
  const Handler handler(SIGUSR2, look, SA_ONSTACK);
  std::thread([&] {
    for (int round = 0; round < 2; ++round) {
      const stack_t stack{alternate, kAutoDisarm, sizeof alternate};
      ASSERT_EQ(sigaltstack(&stack, nullptr), 0);
      make();
      disarmed = 0;
      raise(SIGUSR2);
      raise(SIGUSR2);
      EXPECT_EQ(disarmed, 2);
      EXPECT_EQ(flags(), kAutoDisarm);
    }
  }).join();
}

TEST_F(Signals, StillCancelAThreadThatUsedADomain) {
  const domain one = make();
  static std::atomic<bool> ready;
  const auto wait = [](void* in) -> void* {
    static_cast<const domain*>(in)->call([] {}).value();
    ready = true;
    for (;;) pause();
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, nullptr, wait, const_cast<domain*>(&one)), 0);
  while (!ready) usleep(1000);
  pthread_cancel(thread);
  void* result = nullptr;
  pthread_join(thread, &result);
  EXPECT_EQ(result, PTHREAD_CANCELED);
}

}  // namespace
