// SPDX-License-Identifier: MIT
// What a domain sees of the host's glibc, and a host that is careless.
#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <pwd.h>
#include <sys/personality.h>
#include <sys/random.h>
#include <sys/shm.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <mutex>
#include <span>
#include <thread>

#include "support.hpp"

namespace {

using Host = DomainTest;

TEST_F(Host, KeepsGlibcsVariables) {
  const domain one = make();
  const time_t when = 1234567890;
  char other[64];
  char* state = initstate(1, other, sizeof other);
  setstate(state);
  for (const void* variable :
       std::initializer_list<const void*>{gmtime(&when), getpwuid(0), state, stdin}) {
    EXPECT_EQ(signal_of(one.call([=] { return *static_cast<const volatile char*>(variable); })),
              SIGSEGV);
  }
}

TEST_F(Host, KeepsItsPointerGuard) {
  struct Search {
    domain one = make();
    long guard = 0;
    int readable_pages = 0;
  } search;
  asm("mov %%fs:0x30, %0" : "=r"(search.guard));
  const auto look = [](dl_phdr_info* object, size_t, void* data) {
    auto& [one, guard, readable_pages] = *static_cast<Search*>(data);
    for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
      const auto start = object->dlpi_addr + segment.p_vaddr;
      for (auto page = start & -4096; page < start + segment.p_memsz; page += 4096) {
        long words[512];
        if (!one.read(words, reinterpret_cast<void*>(page), sizeof words)) continue;
        ++readable_pages;
        EXPECT_EQ(std::ranges::count(words, guard), 0) << object->dlpi_name;
      }
    }
    return 0;
  };
  dl_iterate_phdr(look, &search);
  EXPECT_GT(search.readable_pages, 0);
  // The loader reports this by a longjmp of its own.
  EXPECT_EQ(dlopen("libnothing.so", RTLD_NOW), nullptr);
}

TEST_F(Host, LendsTheFunctionsOfGlibcThatReadVariables) {
  constexpr size_t kSize = 1 << 16;
  const domain one = make();
  char* block = one.allocate<char>(2 * kSize);
  const char* text = text_in(one, "One 42");
  const auto use = [block, text](size_t size, int lowest_signal) {
    std::memset(block, 'x', size);
    std::memcpy(block + size, block, size);
    std::mutex mutex;
    const std::lock_guard locked(mutex);
    const bool facts[] = {block[2 * size - 1] == 'x',
                          strcasecmp(text, "oNE 42") == 0,
                          strcasestr(text, "NE") == text + 1,
                          std::strtol(text + 3, nullptr, 10) == 42,
                          isupper(*text) != 0,
                          getrandom(block, 16, 0) == 16,
                          write(-1, text, 1) < 0 && errno == EBADF,
                          SIGRTMIN == lowest_signal};
    return std::ranges::find(facts, false) - facts;
  };
  for (int round = 0; round < 2; ++round) EXPECT_EQ(*one.call(use, kSize, SIGRTMIN), 8);
  // The host runs the same instructions, and must still read the real variable.
  const auto restarts = [] {
    struct sigaction action {};
    signal(SIGUSR2, SIG_DFL);
    return sigaction(SIGUSR2, nullptr, &action), (action.sa_flags & SA_RESTART) != 0;
  };
  const auto interrupt = reinterpret_cast<int (*)(int, int)>(dlsym(RTLD_DEFAULT, "siginterrupt"));
  interrupt(SIGUSR2, 1);
  EXPECT_TRUE(*one.call(restarts));
  EXPECT_FALSE(restarts());
  interrupt(SIGUSR2, 0);
}

TEST_F(Host, MakesNoUnscannedCodeByAnyFunction) {
  const domain one = make();
  const auto error_of = [](long result) { return result == -1 ? errno : 0; };
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS;
  const long page = syscall(SYS_mmap, 0, 4096, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  EXPECT_EQ(error_of(syscall(SYS_mmap, 0, 4096, PROT_WRITE | PROT_EXEC, kFlags, -1, 0)), EACCES);
  EXPECT_EQ(error_of(syscall(SYS_mprotect, page, 4096, PROT_WRITE | PROT_EXEC)), EACCES);
  EXPECT_EQ(error_of(syscall(SYS_mprotect, page, 4096, PROT_READ | PROT_EXEC)), 0);
  EXPECT_EQ(error_of(reinterpret_cast<long>(shmat(-1, nullptr, SHM_EXEC))), EACCES);
  EXPECT_EQ(error_of(personality(READ_IMPLIES_EXEC)), EINVAL);
  munmap(reinterpret_cast<void*>(page), 4096);
}

TEST_F(Host, InstallsAHandlerBySyscall) {
  static volatile sig_atomic_t handled;
  const auto child = [] {
    const domain one = make();
    void (*const handler)(int) = [](int) { handled = 1; };
    // With glibc's flags and restorer.
    long action[4] = {};
    signal(SIGALRM, SIG_IGN);
    syscall(SYS_rt_sigaction, SIGALRM, nullptr, action, 8);
    action[0] = reinterpret_cast<long>(handler);
    syscall(SYS_rt_sigaction, SIGALRM, action, nullptr, 8);
    ualarm(20000, 20000);
    return one.call([] { system_call(SYS_pause); }) ? handled : 0;
  };
  EXPECT_EQ(in_child(child), 1);
}

TEST_F(Host, TakesADescriptorBackByClosingIt) {
  const Folder folder;
  write_file(folder / "secret", "secret");
  using Close = void(int);
  for (Close* close_it : std::initializer_list<Close*>{
           [](int number) { close(number); }, [](int number) { closefrom(number); },
           [](int number) { syscall(SYS_close, number); }, [](int number) { dup2(2, number); },
           [](int number) { dup3(2, number, 0); }}) {
    const auto child = [&] {
      const int directory = open(folder.path(), O_PATH);
      const int folders_number = dup(directory);
      close(folders_number);
      const domain one = make({.folder = "/usr"});
      const int given = *one.share(directory);
      for (const int number : {given, folders_number}) close_it(number);
      // By the instruction, so that only `close_it` tells the monitor.
      for (const int number : {given, folders_number}) system_call(SYS_dup2, directory, number);
      return (call_from(one, SYS_dup, given) == -EBADF ? 1 : 0) +
             (call_from(one, SYS_open, "/secret", O_RDONLY) == -EBADF ? 2 : 0);
    };
    EXPECT_EQ(in_child(child), 3);
  }
}

TEST_F(Host, ClosesADescriptorThatIsInUseOnlyAfterwards) {
  const domain one = make();
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const int given = *one.share(ends[0]);
  std::atomic<pid_t> reader = 0;
  std::jthread thread([&] {
    char* byte = one.allocate<char>();
    reader = gettid();
    EXPECT_EQ(call_from(one, SYS_read, given, byte, 1), 1);
  });
  const auto waits_in = [&] { return "/proc/self/task/" + std::to_string(reader) + "/stat"; };
  while (read_file(waits_in()).find(") S ") == std::string::npos) usleep(1000);
  EXPECT_EQ(dup2(2, given) < 0 ? errno : 0, EBUSY);
  EXPECT_EQ(in_child([&] { return dup2(2, given) == given; }), 1);
  EXPECT_EQ(close(given), 0);
  EXPECT_GE(fcntl(given, F_GETFD), 0);
  EXPECT_EQ(write(ends[1], "x", 1), 1);
  thread.join();
  EXPECT_LT(fcntl(given, F_GETFD), 0);
  close(ends[0]);
  close(ends[1]);
}

TEST_F(Host, ShowsNoDescriptorToADomainsPoll) {
  const domain one = make();
  int ends[2];
  ASSERT_EQ(pipe(ends), 0);
  const int given = *one.share(ends[1]);
  auto* polled = new (one.allocate<pollfd>(3)) pollfd[3];
  for (const long number : {SYS_poll, SYS_ppoll}) {
    polled[0] = {ends[1], POLLOUT, 0}, polled[1] = {given, POLLOUT, 0},
    polled[2] = {-1, POLLOUT, 1};
    EXPECT_EQ(call_from(one, number, polled, 3, 0, 0, 0), 2);
    EXPECT_EQ(std::tuple(polled[0].fd, polled[0].revents, polled[1].revents, polled[2].revents),
              std::tuple(ends[1], POLLNVAL, POLLOUT, 0));
  }
  auto* sets = one.allocate<fd_set>(2);
  for (const long number : {SYS_select, SYS_pselect6}) {
    sets[0] = {};
    FD_SET(given, sets);
    sets[1] = sets[0];
    EXPECT_EQ(call_from(one, number, given + 1, sets, sets + 1, 0, 0, 0), 1);
    EXPECT_TRUE(!FD_ISSET(given, sets) && FD_ISSET(given, sets + 1));
    FD_SET(ends[1], sets + 1);
    EXPECT_EQ(call_from(one, number, FD_SETSIZE, 0, sets + 1, 0, 0, 0), -EBADF);
  }
  EXPECT_EQ(call_from(one, SYS_close, given), 0);
  EXPECT_LT(fcntl(given, F_GETFD), 0) << "a poll still holds it";
  close(ends[0]);
  close(ends[1]);
}

TEST_F(Host, JumpsOutOfAFilterOrAHandler) {
  static sigjmp_buf back;
  static int round;
  static int jump;
  const auto child = [] {
    signal(SIGALRM, [](int) { siglongjmp(back, 1); });
    // More rounds than there are keys, and more jumps than the monitor's stack has room for.
    for (round = 0; round < 13; ++round) {
      domain one = make();
      one.filter(SYS_getppid, [](auto& call) { return call.proceed(); }).value();
      one.filter(SYS_getppid, [](auto&) -> long { siglongjmp(back, 1); }).value();
      for (jump = 0; jump < 20; ++jump) {
        if (sigsetjmp(back, 1) == 0) return call_from(one, SYS_getppid), 1;
      }
      if (sigsetjmp(back, 1) == 0) {
        one.filter(SYS_getuid, [](auto&) -> long { return ualarm(1000, 0); }).value();
        return one.call([] { system_call(SYS_getuid), system_call(SYS_pause); }) ? 2 : 3;
      }
      if (one.call([] { return 7; }).value_or(0) != 7) return 4;
    }
    return 0;
  };
  EXPECT_EQ(in_child(child), 0);
}

}  // namespace
