// SPDX-License-Identifier: MIT
// Signals in a box: the same signal, siginfo and context as natively, and back in afterwards.
#include <execinfo.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "support.hpp"

extern "C" [[noreturn]] void __longjmp_chk(sigjmp_buf target, int value) noexcept;

namespace {

// Installs a handler for the life of the object.
class Handling {
 public:
  using Handler = std::function<void(siginfo_t&, greg_t*)>;

  Handling(int signal, Handler handler, int flags = 0) : signal_(signal) {
    handler_ = std::move(handler);
    struct sigaction action {};
    action.sa_sigaction = [](int, siginfo_t* info, void* frame) {
      handler_(*info, static_cast<ucontext_t*>(frame)->uc_mcontext.gregs);
    };
    action.sa_flags = SA_SIGINFO | flags;
    sigaction(signal, &action, &previous_);
  }
  Handling(const Handling&) = delete;
  ~Handling() { sigaction(signal_, &previous_, nullptr); }

 private:
  static inline Handler handler_;
  int signal_;
  struct sigaction previous_ {};
};

class Ticking {
 public:
  explicit Ticking(long microseconds) { set(microseconds); }
  Ticking(const Ticking&) = delete;
  ~Ticking() { set(0); }

 private:
  static void set(long microseconds) {
    const itimerval timer{{0, microseconds}, {0, microseconds}};
    setitimer(ITIMER_REAL, &timer, nullptr);
  }
};

struct Crash {
  const char* name;
  int signal;
  void (*cause)();
};

template <unsigned long kAddress>
void load() {
  asm volatile("mov $7, %%r9; mov $8, %%r10; mov $9, %%r11; mov (%0), %%r10; xor %%eax, %%eax"
               :
               : "a"(kAddress)
               : "r9", "r10", "r11");
}

long mapped_word;

const std::array<Crash, 11> kCrashes{{
    {"null", SIGSEGV, load<0>},
    {"kernel", SIGSEGV, load<0xffffffff81000000>},
    {"top", SIGSEGV, load<0xfffffffffffffff0>},
    {"noncanonical", SIGSEGV, load<0x4000000000000000>},
    {"tagged", SIGSEGV,
     [] {
       asm volatile("bts $63, %%rax; mov (%%rax), %%rax; xor %%eax, %%eax" ::"a"(&mapped_word));
     }},
    {"read_only", SIGSEGV, [] { *const_cast<volatile char*>(hidden("constant")) = 0; }},
    {"privileged", SIGSEGV, [] { asm volatile("hlt"); }},
    {"call_data", SIGSEGV, [] { reinterpret_cast<void (*)()>(hidden(&mapped_word))(); }},
    {"divide", SIGFPE,
     [] {
       asm volatile("xor %%ecx, %%ecx; div %%ecx" ::: "rax", "rcx", "rdx");
     }},
    {"ud2", SIGILL, [] { __builtin_trap(); }},
    {"int3", SIGTRAP, [] { asm volatile("int3"); }},
}};

class Crashes : public testing::TestWithParam<Crash> {};

TEST_P(Crashes, KillWithTheNativeSignal) {
  const Crash crash = GetParam();
  EXPECT_EQ(crash.signal, killer_of(status_of([&] {
              const rlimit no_core{};
              setrlimit(RLIMIT_CORE, &no_core);
              privbox::invoke(crash.cause);
              return 0;
            })));
}

TEST_P(Crashes, ShowTheNativeSiginfoAndPc) {
  const Crash crash = GetParam();
  static sigjmp_buf escape;
  std::vector<std::array<long, 3>> seen;
  const Handling handling(crash.signal, [&](siginfo_t& info, greg_t* regs) {
    seen.push_back({info.si_code, reinterpret_cast<long>(info.si_addr), regs[REG_RIP]});
    siglongjmp(escape, 1);
  });
  if (sigsetjmp(escape, 1) == 0) hidden(crash.cause)();
  if (sigsetjmp(escape, 1) == 0) privbox::invoke(crash.cause);
  EXPECT_TRUE(is_native());
  ASSERT_EQ(seen.size(), 2U);
  EXPECT_EQ(seen[1], seen[0]);
}

INSTANTIATE_TEST_SUITE_P(Signals, Crashes, testing::ValuesIn(kCrashes),
                         [](const auto& test) { return test.param.name; });

TEST(Signals, AHandlerSeesAndEditsTheNativeRegisters) {
  for (void (*crash)() : {load<0>, load<0xffffffff81000000>}) {
    std::array<greg_t, 3> seen{};
    const Handling handling(SIGSEGV, [&](siginfo_t&, greg_t* regs) {
      seen = {regs[REG_R9], regs[REG_R10], regs[REG_R11]};
      regs[REG_RAX] = reinterpret_cast<greg_t>(&mapped_word);
    });
    EXPECT_TRUE(privbox::invoke([&] {
      crash();
      return is_boxed();
    }));
    EXPECT_EQ(seen, (std::array<greg_t, 3>{7, 8, 9}));
  }
}

TEST(Signals, AHandlerSkipsATrap) {
  const Handling handling(SIGILL, [](siginfo_t&, greg_t* regs) { regs[REG_RIP] += 2; });
  EXPECT_TRUE(privbox::invoke([] {
    asm volatile("ud2" ::: "memory");
    return is_boxed();
  }));
}

TEST(Signals, AHandlerMapsThePageAndTheAccessRunsAgain) {
  void* page = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const Handling handling(SIGSEGV, [&](siginfo_t& info, greg_t*) {
    mprotect(info.si_addr, 4096, PROT_READ | PROT_WRITE);
  });
  EXPECT_TRUE(privbox::invoke([&] {
    *static_cast<volatile int*>(page) = 5;
    return is_boxed();
  }));
  EXPECT_EQ(*static_cast<int*>(page), 5);
}

TEST(Signals, AHandlerRunsNativelyOnTheProgramsStackAndCanBox) {
  std::array<void*, 32> frames{};
  backtrace(frames.data(), 1);
  bool native = false;
  bool nested = false;
  long below = 0;
  const Handling handling(SIGUSR1, [&](siginfo_t&, greg_t* regs) {
    native = is_native();
    below = regs[REG_RSP] - reinterpret_cast<long>(__builtin_frame_address(0));
    nested = privbox::invoke([] { return is_boxed(); });
    backtrace(frames.data(), frames.size());
  });
  EXPECT_TRUE(privbox::invoke([] { return raise(SIGUSR1) == 0 && is_boxed(); }));
  EXPECT_TRUE(native);
  EXPECT_TRUE(nested);
  EXPECT_GT(below, 128);
  EXPECT_LT(below, 32768);
  EXPECT_EQ(std::ranges::count(frames, __builtin_return_address(0)), 1);
}

TEST(Signals, AJumpFromAHandlerIntoTheBoxIsBoxed) {
  static sigjmp_buf escape;
  const Handling handling(SIGSEGV, [](siginfo_t&, greg_t*) { siglongjmp(escape, 1); });
  EXPECT_TRUE(privbox::invoke([] {
    if (sigsetjmp(escape, 1) == 0) load<0>();
    return is_boxed();
  }));
  EXPECT_TRUE(is_native());
}

[[gnu::noinline]] long overflow(long n) {  // NOLINT(misc-no-recursion)
  std::array<volatile char, 500> room;
  room[0] = 1;
  return n < 0 ? 0 : hidden(overflow(n + 1)) + room[0];
}

TEST(Signals, AStackOverflowIsHandledOnTheAlternateStack) {
  static sigjmp_buf escape;
  std::vector<char> room(1 << 17);
  bool on_it = false;
  const Handling handling(
      SIGSEGV,
      [&](siginfo_t&, greg_t*) {
        const auto* frame = static_cast<char*>(__builtin_frame_address(0));
        on_it = frame > room.data() && frame < room.data() + room.size();
        siglongjmp(escape, 1);
      },
      SA_ONSTACK);
  std::thread([&] {
    const stack_t alternate{room.data(), 0, room.size()};
    sigaltstack(&alternate, nullptr);
    if (sigsetjmp(escape, 1) == 0) privbox::boxed<overflow>(0);
  }).join();
  EXPECT_TRUE(on_it);
}

long read_through_signals(int flags) {
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  int ticks = 0;
  const Handling handling(
      SIGALRM,
      [&](siginfo_t&, greg_t*) {
        if (++ticks == 20 && (flags & SA_RESTART) != 0) {
          EXPECT_EQ(write(ends[1], "x", 1), 1);
        }
      },
      flags);
  const Ticking ticking(5000);
  return privbox::invoke([&] {
    char byte = 0;
    const long result = read(ends[0], &byte, 1) < 0 ? -errno : byte;
    return is_boxed() ? result : 0;
  });
}

TEST(Signals, InterruptOrRestartASystemCall) {
  EXPECT_EQ(read_through_signals(0), -EINTR);
  EXPECT_EQ(read_through_signals(SA_RESTART), 'x');
}

TEST(Signals, ASpinningThreadGoesBackToItsRing) {
  std::atomic<int> ticks = 0;
  const Handling handling(SIGALRM, [&](siginfo_t&, greg_t*) { ++ticks; });
  const Ticking ticking(5000);
  EXPECT_TRUE(privbox::invoke([&] {
    for (const int start = ticks; ticks < start + 5;) asm volatile("pause");
    return is_boxed();
  }));
}

[[gnu::noinline]] unsigned long stir(unsigned long value) { return hidden(value) * 31 + 7; }

unsigned long churn(unsigned long value) {
  for (int round = 0; round < 50; ++round) {
    value = hidden(&stir)(value) + (getppid() > 0 ? 1 : 0);
    if (round % 10 == 0) asm volatile("pushfq; popfq" ::: "memory");
    if (round % 25 == 0) privbox::outside([&] { value = stir(value); });
  }
  return value;
}

TEST(Signals, AStormChangesNoResult) {
  std::atomic<int> ticks = 0;
  const Handling handling(SIGALRM, [&](siginfo_t&, greg_t*) { ++ticks; });
  const Ticking ticking(wants_ring_0() ? 2000 : 50);
  for (unsigned long seed = 0; ticks < (wants_ring_0() ? 1000 : 20000); ++seed) {
    ASSERT_EQ(privbox::invoke([&] { return churn(seed) + (privbox::inside() ? 0 : 1); }),
              churn(seed));
  }
}

TEST(Signals, AStormDuringSideExitsKeepsTheRegistersThatASystemCallDestroys) {
  std::atomic<int> ticks = 0;
  const Handling handling(SIGALRM, [&](siginfo_t&, greg_t*) { ++ticks; });
  const Ticking ticking(wants_ring_0() ? 5000 : 100);
  EXPECT_TRUE(privbox::invoke([&] {
    long kept = 5;
    while (ticks < 200 && kept == 5) asm volatile("pushfq; popfq" : "+c"(kept) : : "memory");
    return kept == 5;
  }));
}

// No handler runs, so the kernel restarts the call in the twin.
TEST(Signals, ASystemCallThatWasStoppedAndContinuedReturnsToTheBox) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  char byte = 0;
  const pid_t child = fork();
  if (child == 0) {
    _exit(privbox::invoke([&] {
      while (read(ends[1], &byte, 1) == 1 && byte != 0 && is_boxed()) {
        if (write(ends[1], &byte, 1) != 1) break;
      }
      return byte == 0 && is_boxed() ? 0 : 1;
    }));
  }
  close(ends[1]);
  int status = 0;
  for (int round = 0; round < 3; ++round) {
    ASSERT_EQ(send(ends[0], "x", 1, MSG_NOSIGNAL), 1);
    ASSERT_EQ(read(ends[0], &byte, 1), 1);
    usleep(50'000);
    kill(child, SIGSTOP);
    waitpid(child, &status, WUNTRACED);
    kill(child, SIGCONT);
  }
  send(ends[0], "", 1, MSG_NOSIGNAL);
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

// The kernel would take a boxed thread to be off that stack, and put the next frame over this one.
TEST(Signals, AHandlerOnTheAlternateStackIsNotBoxedUntilItJumpsBack) {
  static sigjmp_buf escape;
  // Above the boxed frames, so that the fortified longjmp asks the kernel which stack it is on.
  std::array<char, 1 << 17> room;
  stack_t alternate{room.data(), 0, room.size()};
  ASSERT_EQ(sigaltstack(&alternate, nullptr), 0);
  bool native = false;
  const Handling handling(
      SIGUSR1,
      [&](siginfo_t&, greg_t*) {
        native = privbox::invoke([] { return is_native(); });
        __longjmp_chk(escape, 1);
      },
      SA_ONSTACK);
  EXPECT_TRUE(privbox::invoke([] {
    if (sigsetjmp(escape, 1) == 0) raise(SIGUSR1);
    return is_boxed();
  }));
  EXPECT_TRUE(native);
  alternate.ss_flags = SS_DISABLE;
  sigaltstack(&alternate, nullptr);
}

void raise_together() {
  sigset_t both;
  sigemptyset(&both);
  for (const int signal : {SIGUSR1, SIGUSR2}) sigaddset(&both, signal);
  pthread_sigmask(SIG_BLOCK, &both, nullptr);
  for (const int signal : {SIGUSR1, SIGUSR2}) raise(signal);
  pthread_sigmask(SIG_UNBLOCK, &both, nullptr);
}

TEST(Signals, TwoAtOnceBothRunOnTheProgramsStack) {
  static sigjmp_buf escape;
  static std::vector<long> depths;
  static char* top;
  static bool jump;
  top = static_cast<char*>(__builtin_frame_address(0));
  for (const int number : {SIGUSR1, SIGUSR2}) {
    signal(number, [](int) {
      depths.push_back(top - static_cast<char*>(__builtin_frame_address(0)));
      if (jump) siglongjmp(escape, 1);
    });
  }
  for (const bool jumping : {false, true}) {
    jump = jumping;
    EXPECT_TRUE(privbox::invoke([] {
      if (sigsetjmp(escape, 1) == 0) raise_together();
      return is_boxed();
    }));
  }
  for (const int number : {SIGUSR1, SIGUSR2}) signal(number, SIG_DFL);
  ASSERT_EQ(depths.size(), 3U);
  for (const long depth : depths) EXPECT_TRUE(depth > 0 && depth < 65536) << depth;
}

// Queues `count` of each real-time signal up to `last`, and unblocks them all at once in a box.
int pile_up(int last, int count) {
  static std::atomic<int> handled;
  static std::atomic<bool> deferred;
  struct sigaction action {};
  action.sa_flags = SA_NODEFER;
  action.sa_handler = [](int signal) {
    sigset_t now;
    sigprocmask(SIG_BLOCK, nullptr, &now);
    if (sigismember(&now, signal) != 0) deferred = true;
    ++handled;
  };
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, nullptr);
  for (int signal = SIGRTMIN; signal <= last; ++signal) {
    sigaction(signal, &action, nullptr);
    for (int sent = 0; sent < count; ++sent) sigqueue(getpid(), signal, {});
  }
  const bool boxed = privbox::invoke([&] {
    sigprocmask(SIG_UNBLOCK, &all, nullptr);
    return is_boxed();
  });
  sigaction(last, nullptr, &action);
  const bool all_handled = handled == count * (last + 1 - SIGRTMIN);
  return boxed && all_handled && !deferred && (action.sa_flags & SA_NODEFER) != 0 ? 0 : 1;
}

TEST(Signals, ManyThatAreNotDeferredPileUpOnTheProgramsStack) {
  EXPECT_EQ(0, status_of([] { return pile_up(SIGRTMIN, 300); }));
  EXPECT_EQ(0, status_of([] { return pile_up(SIGRTMAX, 10); }));
}

// As `privbox run` boxes a thread.
TEST(Signals, AThreadThatEnteredWithNoScopeIsBoxedAfterAJumpFromAHandler) {
  static sigjmp_buf escape;
  const Handling handling(SIGUSR1, [](siginfo_t&, greg_t*) { siglongjmp(escape, 1); });
  EXPECT_EQ(0, status_of([] {
              privbox::jit::enter_box();
              if (sigsetjmp(escape, 1) == 0) raise(SIGUSR1);
              return is_boxed() ? 0 : 1;
            }));
}

TEST(Signals, AHandlerRunsWithTheAlignmentCheckThatItInterrupted) {
  static constexpr unsigned long kAlignmentCheck = 0x40000;
  static volatile unsigned long handlers_flags;
  EXPECT_EQ(0, status_of([] {
              signal(SIGTRAP, [](int) {
                unsigned long flags = 0;
                asm volatile("sub $128, %%rsp; pushfq; pop %0; add $128, %%rsp" : "=r"(flags));
                handlers_flags = flags;
              });
              const auto is_kept = [] {
                handlers_flags = 0;
                asm volatile(R"(
                  sub $128, %%rsp
                  pushfq; orl %0, (%%rsp); popfq
                  int3
                  pushfq; xorl %0, (%%rsp); popfq
                  add $128, %%rsp)" ::"i"(kAlignmentCheck)
                             : "memory", "cc");
                return (handlers_flags & kAlignmentCheck) != 0;
              };
              return is_kept() && privbox::invoke([&] { return is_kept() && is_boxed(); }) ? 0 : 1;
            }));
}

TEST(Signals, TheRegistersOfAvx512SurviveACallAndAHandler) {
  if (!__builtin_cpu_supports("avx512f")) GTEST_SKIP() << "this CPU has no AVX-512";
  static volatile bool handled;
  const Handling handling(SIGUSR1, [](siginfo_t&, greg_t*) {
    asm volatile("vzeroall; vpxord %zmm31, %zmm31, %zmm31; kxorw %k7, %k7, %k7");
    handled = true;
  });
  std::array<uint16_t, 65> given{};
  std::iota(given.begin(), given.end(), 1);
  decltype(given) kept{};
  const long thread = gettid();
  EXPECT_TRUE(privbox::invoke([&] {
    long number = SYS_tkill;
    asm volatile(R"(
        vmovdqu64 (%%rbx), %%zmm1; vmovdqu64 64(%%rbx), %%zmm31; kmovw 128(%%rbx), %%k7
        syscall
        vmovdqu64 %%zmm1, (%%rdx); vmovdqu64 %%zmm31, 64(%%rdx); kmovw %%k7, 128(%%rdx))"
                 : "+a"(number)
                 : "D"(thread), "S"(SIGUSR1), "b"(given.data()), "d"(kept.data())
                 : "rcx", "r11", "xmm1", "memory");
    return is_boxed();
  }));
  EXPECT_TRUE(handled);
  EXPECT_EQ(kept, given);
}

TEST(Signals, ABoxCanBeEnteredUnderTheAlignmentCheck) {
  EXPECT_EQ(0, status_of([] {
              constexpr unsigned long kAlignmentCheck = 0x40000;
              __builtin_ia32_writeeflags_u64(__builtin_ia32_readeflags_u64() | kAlignmentCheck);
              const bool inside = privbox::invoke([] { return privbox::inside(); });
              const unsigned long flags = __builtin_ia32_readeflags_u64();
              __builtin_ia32_writeeflags_u64(flags & ~kAlignmentCheck);
              return inside && (flags & kAlignmentCheck) != 0 ? 0 : 1;
            }));
}

// Inlined, since no function can return that was called before the shadow stack began.
[[gnu::always_inline]] inline bool enable_shadow_stack() {
  long result = SYS_arch_prctl;
  asm volatile("syscall" : "+a"(result) : "D"(0x5001), "S"(1) : "rcx", "r11", "memory");
  return result == 0;
}

TEST(ShadowStack, OneThatIsTurnedOnLaterEndsBoxing) {
  constexpr int kUnsupported = 77;
  const int status = status_of([] {
    if (!enable_shadow_stack()) return kUnsupported;
    _exit(privbox::invoke([] { return is_native() ? 0 : 1; }));
  });
  if (WEXITSTATUS(status) == kUnsupported) GTEST_SKIP() << "this CPU or kernel has no shadow stack";
  EXPECT_EQ(status, 0);
}

TEST(Signals, AJumpOffTheAlternateStackLeavesItFreeForTheNextSignal) {
  static sigjmp_buf escape;
  EXPECT_EQ(0, status_of([] {
              static std::array<char, 1 << 17> room;
              const stack_t alternate{room.data(), 0, room.size()};
              sigaltstack(&alternate, nullptr);
              struct sigaction action {};
              action.sa_flags = SA_ONSTACK;
              action.sa_handler = [](int) {
                std::array<volatile char, 2048> junk;
                for (volatile char& byte : junk) byte = 'A';
              };
              sigaction(SIGUSR2, &action, nullptr);
              sigaddset(&action.sa_mask, SIGUSR2);
              action.sa_handler = [](int) {
                raise(SIGUSR2);
                siglongjmp(escape, 1);
              };
              sigaction(SIGUSR1, &action, nullptr);
              return privbox::invoke([] {
                if (sigsetjmp(escape, 1) == 0) raise(SIGUSR1);
                return is_boxed() ? 0 : 1;
              });
            }));
}

TEST(Signals, AThreadCanBeCancelledInsideACatchBlock) {
  EXPECT_EQ(0, status_of([] {
              std::thread thread([] {
                try {
                  throw 1;
                } catch (int) {
                  pause();
                }
              });
              usleep(200'000);
              pthread_cancel(thread.native_handle());
              thread.join();
              return 0;
            }));
}

TEST(Signals, TheProgramReadsBackItsOwnHandler) {
  const auto handler = [](int) {};
  EXPECT_EQ(signal(SIGUSR2, +handler), SIG_DFL);
  struct sigaction installed {};
  sigaction(SIGUSR2, nullptr, &installed);
  EXPECT_EQ(installed.sa_handler, +handler);
  EXPECT_EQ(signal(SIGUSR2, SIG_DFL), +handler);
}

TEST(Signals, CancellationUnwindsABlockedBox) {
  static std::atomic<int> stage;
  struct Cleanup {
    ~Cleanup() { stage = 2; }
  };
  const auto wait_for_ever = [](void*) -> void* {
    const Cleanup cleanup;
    privbox::invoke([] {
      stage = is_boxed() ? 1 : -1;
      for (;;) pause();
    });
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, nullptr, wait_for_ever, nullptr), 0);
  while (stage == 0) usleep(1000);
  EXPECT_EQ(stage, 1);
  usleep(200'000);
  pthread_cancel(thread);
  void* result = nullptr;
  pthread_join(thread, &result);
  EXPECT_EQ(result, PTHREAD_CANCELED);
  EXPECT_EQ(stage, 2);
}

}  // namespace
