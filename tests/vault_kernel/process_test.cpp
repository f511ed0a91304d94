// SPDX-License-Identifier: MIT
// A vault in the life of its process: threads, fork, exec, signals and memory limits.
#include <sched.h>

#include <barrier>
#include <set>
#include <thread>

#include "support.hpp"

namespace vault_test {
namespace {

constexpr uint64_t mebibyte = 1 << 20;

VAULT_TEST(Threads, EachHasARoom) {
  open_vault();
  constexpr int count = 6;
  std::array<uint64_t, count> rooms{};
  std::barrier all_attached(count);
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (uint64_t& room : rooms) {
    threads.emplace_back([&] {
      EXPECT_EQ(attach(), 0);
      all_attached.arrive_and_wait();
      room = ask(Call::room);
      for (int i = 1; i <= 300; i++) {
        ASSERT_EQ(ask(Call::count), i);
        sched_yield();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(std::set(rooms.begin(), rooms.end()).size(), count);
  for (const uint64_t room : rooms) {
    EXPECT_EQ(room & 0xffffffff, PRIVBOX_VAULT_ROOMS + (room >> 32) * PRIVBOX_VAULT_ROOM_SIZE +
                                     PRIVBOX_VAULT_ROOM_STACK);
  }
}

VAULT_TEST(Threads, ARoomPassesOnAsItWasLeft) {
  open_vault();
  for (int i = 1; i <= 3; i++) {
    std::thread([&] {
      ASSERT_EQ(attach(), 0);
      EXPECT_EQ(ask(Call::room) >> 32, 1);
      EXPECT_EQ(ask(Call::count), i);
    }).join();
  }
  EXPECT_EQ(status().threads, 1);
}

VAULT_TEST(Threads, RoomsRunOut) {
  open_vault();
  static std::atomic<int> attached;
  static std::atomic<int> refused;
  const auto body = [](void*) -> int {
    const long result = attach();
    if (result == 0 && privcall(Call::count).value == 1) attached++;
    if (result == -EAGAIN) refused++;
    return static_cast<int>(syscall(SYS_pause));
  };
  // Lighter than a pthread, which would have a copy of the harness's thread variables.
  constexpr int thread = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_FILES;
  for (int i = 0; i < PRIVBOX_VAULT_MAX_THREADS; i++) {
    ASSERT_GT(
        clone(body, static_cast<char*>(map_pages(2)) + 2 * PRIVBOX_VAULT_PAGE, thread, nullptr), 0);
  }
  wait_until([] { return attached + refused == PRIVBOX_VAULT_MAX_THREADS; });
  EXPECT_EQ(refused, 1);
}

// On one CPU the second thread runs only if the first is preempted.
VAULT_TEST(Threads, ArePreemptedInTheVault) {
  pin_to_cpu(0);
  open_vault();
  std::array<Flags, 2> flags{};
  const auto hold = [](Flags* own) {
    ASSERT_EQ(attach(), 0);
    EXPECT_EQ(ask(Call::hold, address(own)), 1);
  };
  std::thread first(hold, flags.data());
  std::thread second(hold, &flags[1]);
  wait_until([&] { return flags[0].inside != 0 && flags[1].inside != 0; });
  flags[0].release = flags[1].release = 1;
  first.join();
  second.join();
}

// The return from an interrupt rewrites a null selector of 1 to 3, and must keep its base.
VAULT_TEST(Threads, KeepTheirBasesWhateverTheSelectors) {
  pin_to_cpu(0);
  open_vault();
  for (const uint16_t selector : {1, 3, 0x2b}) {
    Flags flags{};
    std::thread releaser([&] {
      wait_until([&] { return flags.inside != 0; });
      flags.release = 1;
    });
    asm volatile("rdfsbase %%rax; mov %0, %%gs; mov %0, %%fs; wrfsbase %%rax"
                 :
                 : "r"(selector)
                 : "rax");
    EXPECT_EQ(ask(Call::hold, address(&flags)), 1);
    releaser.join();
  }
}

int64_t random_word() {
  EXPECT_EQ(ask(Call::service, PRIVBOX_VAULT_RANDOM, FIXTURE_ZEROS, 8), 8);
  return ask(Call::peek, FIXTURE_ZEROS);
}

VAULT_TEST(Fork, AWorkerKeepsACopy) {
  open_vault();
  EXPECT_EQ(ask(Call::count), 1);
  auto* childs_random = shared<int64_t>();
  const auto worker = [&] {
    become_nobody();
    EXPECT_EQ(ask(Call::ring), 2);
    EXPECT_TRUE(vault_keeps_secret());
    EXPECT_EQ(ask(Call::count), 2);
    EXPECT_EQ(ask(Call::peek, PRIVBOX_VAULT_FACTS), 2);
    EXPECT_EQ(in_child([] { EXPECT_EQ(ask(Call::peek, PRIVBOX_VAULT_FACTS), 3); }), 0);
    *childs_random = random_word();
    ask(Call::poke, FIXTURE_SECRET, 0);
  };
  EXPECT_EQ(in_child(worker), 0);
  EXPECT_TRUE(vault_keeps_secret());
  EXPECT_EQ(ask(Call::count), 2);
  EXPECT_EQ(ask(Call::peek, PRIVBOX_VAULT_FACTS), 1);
  EXPECT_NE(random_word(), *childs_random);
}

VAULT_TEST(Fork, NeverCopiesHalfAPrivcall) {
  open_vault();
  std::atomic<bool> stop = false;
  std::thread busy([&] {
    ASSERT_EQ(attach(), 0);
    while (!stop) ask(Call::raise_pair, 100'000);
  });
  wait_until([] { return ask(Call::peek, FIXTURE_PAIR) != data_word; });
  const auto check = [] {
    EXPECT_EQ(ask(Call::peek, FIXTURE_PAIR), ask(Call::peek, FIXTURE_PAIR + 8));
    EXPECT_EQ(status().threads, 1);
  };
  for (int i = 0; i < 20; i++) EXPECT_EQ(in_child(check), 0);
  stop = true;
  busy.join();
}

VAULT_TEST(Fork, GivesUpOnAPrivcallThatDoesNotEnd) {
  open_vault();
  Flags flags{};
  std::thread holder([&] {
    ASSERT_EQ(attach(), 0);
    EXPECT_EQ(ask(Call::hold, address(&flags)), 1);
  });
  wait_until([&] { return flags.inside != 0; });
  const pid_t child = fork();
  if (child == 0) _exit(0);
  EXPECT_EQ(errno, EAGAIN);
  EXPECT_EQ(child, -1);
  EXPECT_TRUE(vault_keeps_secret());
  flags.release = 1;
  holder.join();
}

// What Exec.EndsTheVault runs.
VAULT_TEST(AfterExec, DISABLED_HasNoVault) {
  EXPECT_EQ(status().state, PRIVBOX_VAULT_ABSENT);
  EXPECT_EQ(WTERMSIG(in_child([] { privcall(Call::ring); })), SIGSEGV);
  ASSERT_EQ(create_vault(fixture_image()).error, 0);
  ASSERT_EQ(attach(), 0);
  EXPECT_EQ(ask(Call::peek, FIXTURE_SECRET), data_word);
  EXPECT_EQ(ask(Call::count), 1);
}

VAULT_TEST(Exec, EndsTheVault) {
  open_vault();
  EXPECT_EQ(ask(Call::count), 1);
  execl("/proc/self/exe", "test", "--gtest_also_run_disabled_tests", "--gtest_filter=AfterExec.*",
        "--gtest_brief=1", nullptr);
  ADD_FAILURE() << "exec failed";
}

bool is_blocked(pid_t task, int signal) {
  const std::string text = read_file("/proc/" + std::to_string(task) + "/status");
  return (std::stoull(text.substr(text.find("SigBlk:") + 7), nullptr, 16) >> (signal - 1) & 1) != 0;
}

VAULT_TEST(Signals, AHandlerWaitsForThePrivcall) {
  open_vault();
  static std::vector<int> values;
  static Flags flags;
  values.reserve(8);
  handle(SIGRTMIN, [](int, siginfo_t* info, void*) {
    values.push_back(flags.release != 0 ? info->si_value.sival_int : -1);
    EXPECT_EQ(ask(Call::ring), 2);
  });
  sigset_t own;
  sigemptyset(&own);
  sigaddset(&own, SIGUSR2);
  handle(SIGUSR2, [](int, siginfo_t*, void*) {});
  sigprocmask(SIG_BLOCK, &own, nullptr);
  std::thread sender([caller = pthread_self()] {
    wait_until([] { return flags.inside != 0; });
    for (const int value : {1, 2, 3}) pthread_sigqueue(caller, SIGRTMIN, {value});
    wait_until([] { return is_blocked(getpid(), SIGRTMIN); });
    flags.release = 1;
  });
  EXPECT_EQ(ask(Call::hold, address(&flags)), 1);
  EXPECT_EQ(values, (std::vector{1, 2, 3}));
  sender.join();
  EXPECT_FALSE(is_blocked(getpid(), SIGRTMIN));
  EXPECT_TRUE(is_blocked(getpid(), SIGUSR2));
}

VAULT_TEST(Signals, LandAnywhereInTheDoors) {
  open_vault();
  static std::atomic<int> ticks;
  static std::atomic<bool> leaked;
  handle(SIGALRM, [](int, siginfo_t*, void* context) {
    const mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
    if (shows_secret(machine.gregs) || shows_secret(*machine.fpregs)) leaked = true;
    ticks++;
  });
  Flags flags{0, 1};
  tick_every(1000);
  while (ticks < 1000) {
    ASSERT_EQ(privcall(Call::hold, address(&flags)).value, 1);
    for (int i = 0; i < 20; i++) ASSERT_EQ(privcall(Call::litter).status, 0);
  }
  tick_every(0);
  EXPECT_FALSE(leaked);
}

pid_t spawn_holder(Flags* flags) {
  const pid_t child = spawn([&] { EXPECT_EQ(ask(Call::hold, address(flags)), 1); });
  wait_until([&] { return flags->inside != 0; });
  return child;
}

VAULT_TEST(Signals, KillAndStopAtOnce) {
  open_vault();
  for (const int signal : {SIGKILL, SIGTERM, SIGINT}) {
    std::signal(signal, SIG_DFL);
    const pid_t child = spawn_holder(shared<Flags>());
    kill(child, signal);
    EXPECT_EQ(finish(child), signal);
  }
  auto* flags = shared<Flags>();
  const pid_t child = spawn_holder(flags);
  int stopped = 0;
  kill(child, SIGSTOP);
  ASSERT_EQ(waitpid(child, &stopped, WUNTRACED), child);
  EXPECT_TRUE(WIFSTOPPED(stopped));
  flags->release = 1;
  kill(child, SIGCONT);
  EXPECT_EQ(finish(child), 0);
}

VAULT_TEST(Signals, KillingAPrivcallWipesTheVault) {
  open_vault();
  static Flags flags;
  const auto sibling = [](void*) -> int {
    attach();
    return static_cast<int>(privcall(Call::hold, address(&flags)).status);
  };
  char* stack = static_cast<char*>(map_pages(16)) + 16 * PRIVBOX_VAULT_PAGE;
  const pid_t child = clone(sibling, stack, CLONE_VM | SIGCHLD, nullptr);
  wait_until([] { return flags.inside != 0; });
  kill(child, SIGKILL);
  EXPECT_EQ(finish(child), SIGKILL);
  EXPECT_EQ(privcall(Call::ring).status, ENOTRECOVERABLE);
  EXPECT_EQ(status().fault_error, EINTR);
}

void touch(uint64_t size) {
  for (uint64_t at = 0; at < size; at += PRIVBOX_VAULT_PAGE)
    privcall(Call::poke, FIXTURE_ZEROS + at);
}

VAULT_TEST(Memory, IsChargedAndGivenBack) {
  const std::string group = join_new_cgroup();
  const auto charged = [&] { return std::stoull(read_file(group + "/memory.current")); };
  const auto use = [&] {
    open_vault();
    touch(16 * mebibyte);
    EXPECT_GE(charged(), 16 * mebibyte);
    EXPECT_GE(status().resident_bytes, 16 * mebibyte);
  };
  EXPECT_EQ(in_child(use), 0);
  EXPECT_LT(charged(), 8 * mebibyte);
}

VAULT_TEST(Memory, ObeysTheCgroupsLimit) {
  const auto exceed = [] {
    open_vault();
    write_file(join_new_cgroup() + "/memory.max", std::to_string(8 * mebibyte));
    touch(64 * mebibyte);
  };
  EXPECT_EQ(in_child(exceed), SIGKILL);
}

// A far call is a side exit, so the loop leaves the box for each request.
VAULT_TEST(Box, ALoopInRing0UsesAVault) {
  open_vault();
  Box box;
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  static uint64_t request;
  const uint32_t receive = box.add([&](Code& code) {
    code.mov(edi, ends[0]);
    code.constant(rsi, address(&request));
    code.mov(edx, sizeof request);
    code.system_call(SYS_read);
  });
  for (uint64_t i = 0; i < 200; i++) {
    ASSERT_EQ(write(ends[1], &i, sizeof i), sizeof i);
    ASSERT_EQ(Box::run(receive).r15, ring0_cs);
    ASSERT_EQ(ask(Call::copy_in, FIXTURE_ZEROS, address(&request), sizeof request), 0);
    ASSERT_EQ(ask(Call::peek, FIXTURE_ZEROS), i);
    ASSERT_EQ(ask(Call::ring), 2);
  }
  EXPECT_EQ(counts().gate_calls, 200);
}

}  // namespace
}  // namespace vault_test
