// SPDX-License-Identifier: MIT
// Memory, calls, nesting and keys.
#include <xmmintrin.h>

#include <atomic>
#include <thread>
#include <vector>

#include "support.hpp"

namespace {

using Domains = DomainTest;
using domain_result = domain::Result<int>;

int read_at(const volatile int* address) { return *address; }
void write_at(volatile int* address) { *address = 7; }

int host_variable = 1;

// It is older than the monitor, whose keys it must come to have.
class OldThread {
 public:
  std::string finish() {
    go_ = true;
    thread_.join();
    return text_;
  }
  ~OldThread() {
    if (thread_.joinable()) finish();
  }

 private:
  std::atomic<bool> go_ = false;
  std::string text_;
  std::thread thread_{[this] {
    while (!go_) usleep(20000);
    text_ = access("/", F_OK) == 0 ? "constants are readable" : "EFAULT";
  }};
} old_thread;

TEST_F(Domains, AThreadOlderThanTheMonitorGoesOn) {
  EXPECT_EQ(old_thread.finish(), "constants are readable");
}

TEST_F(Domains, UseTheInterceptionThatWasAskedFor) {
  const char* asked = std::getenv("PRIVBOX_INTERCEPT");
  ASSERT_NE(domain::interception(), domain::Interception::none);
  if (asked == nullptr) return;
  EXPECT_EQ(domain::interception() == domain::Interception::dispatch,
            std::string(asked) == "dispatch");
}

TEST_F(Domains, CallsAreTyped) {
  struct Pair {
    double half;
    long twice;
  };
  const domain one = make();
  const Pair pair = *one.call([](int a, double b) { return Pair{b / 2, a * 2L}; }, 21, 5.0);
  EXPECT_EQ(pair.half, 2.5);
  EXPECT_EQ(pair.twice, 42);
  EXPECT_TRUE(*one.call(&domain::inside));
  EXPECT_FALSE(domain::inside());
}

TEST_F(Domains, CannotReachTheHost) {
  const domain one = make();
  int on_stack = 1;
  static thread_local int per_thread = 1;
  std::vector<int> on_heap{1};
  for (int* address : {&on_stack, &per_thread, on_heap.data(), &host_variable}) {
    const domain_result read = one.call(read_at, address);
    ASSERT_EQ(signal_of(read), SIGSEGV);
    EXPECT_EQ(read.error().address, address);
    EXPECT_EQ(signal_of(one.call(write_at, address)), SIGSEGV);
    EXPECT_EQ(*address, 1);
  }
}

TEST_F(Domains, CannotReachASibling) {
  const domain one = make();
  const domain two = make();
  int* number = one.allocate<int>();
  EXPECT_TRUE(one.call(write_at, number));
  EXPECT_EQ(*number, 7);
  EXPECT_EQ(signal_of(two.call(read_at, number)), SIGSEGV);
  int* stack = *one.call([] { return static_cast<int*>(__builtin_frame_address(0)); });
  EXPECT_EQ(signal_of(two.call(read_at, stack)), SIGSEGV);
}

TEST_F(Domains, ShareMemoryOnPurpose) {
  const domain writer = make();
  const domain reader = make();
  const domain::Shared memory = *domain::Shared::create(100);
  auto* number = static_cast<int*>(memory.data());
  EXPECT_EQ(signal_of(reader.call(read_at, number)), SIGSEGV);
  writer.share(memory, domain::Access::write).value();
  reader.share(memory, domain::Access::read).value();
  EXPECT_TRUE(writer.call(write_at, number));
  EXPECT_EQ(*reader.call(read_at, number), 7);
  EXPECT_EQ(signal_of(reader.call(write_at, number)), SIGSEGV);
  writer.share(memory, domain::Access::none).value();
  EXPECT_EQ(signal_of(writer.call(read_at, number)), SIGSEGV);
}

TEST_F(Domains, LoseSharedMemoryAtOnce) {
  const domain one = make();
  const domain::Shared memory = *domain::Shared::create(8);
  auto* count = static_cast<volatile int*>(memory.data());
  one.share(memory, domain::Access::write).value();
  const auto write_on = [count] {
    for (;;) *count = *count | 1;
  };
  const std::jthread writer([&] { EXPECT_EQ(signal_of(one.call(write_on)), SIGSEGV); });
  while (*count == 0) usleep(100);
  one.share(memory, domain::Access::none).value();
  *count = 0;
  usleep(10000);
  EXPECT_EQ(*count, 0);
}

TEST_F(Domains, PointersFromThemAreFollowedWithTheirRights) {
  const domain one = make();
  int own = 5;
  int* theirs = one.allocate<int>();
  EXPECT_TRUE(one.write(theirs, &own, sizeof own));
  EXPECT_TRUE(one.read(&own, theirs, sizeof own));
  EXPECT_FALSE(one.write(&host_variable, &own, sizeof own));
  EXPECT_FALSE(one.read(&own, &host_variable, sizeof own));
  EXPECT_EQ(own + *theirs + host_variable, 11);
}

int recurse(int depth) {
  volatile char frame[512];
  frame[0] = static_cast<char>(depth);
  return depth < 0 ? 0 : recurse(depth + 1) + frame[0];
}

TEST_F(Domains, EveryKindOfFaultIsAnError) {
  const domain one = make({.stack_size = 1 << 16});
  EXPECT_EQ(signal_of(one.call([] { __builtin_trap(); })), SIGILL);
  EXPECT_EQ(signal_of(one.call([] { asm volatile("int3"); })), SIGTRAP);
  EXPECT_EQ(signal_of(one.call([](int zero) { return 10 / zero; }, 0)), SIGFPE);
  EXPECT_EQ(signal_of(one.call(recurse, 0)), SIGSEGV);
  EXPECT_EQ(signal_of(one.call([] { asm volatile("xor %esp, %esp; push %rax"); })), SIGSEGV);
  const auto exited = one.call([] { system_call(SYS_exit_group, 3); });
  ASSERT_FALSE(exited);
  EXPECT_EQ(exited.error().cause, domain::Cause::exited);
  EXPECT_EQ(exited.error().code, 3);
  EXPECT_EQ(*one.call([] { return 1; }), 1);
}

TEST_F(Domains, GetNoRegistersAndSpoilNone) {
  const domain one = make();
  asm volatile("movq %0, %%xmm13" : : "r"(42L) : "xmm13");
  const auto spoil = [] {
    long seen = 0;
    asm volatile("movq %%xmm13, %0" : "=r"(seen));
    _mm_setcsr(0x7f80);
    asm volatile("wrgsbase %0; std" : : "r"(1L));
    return seen;
  };
  const unsigned control = _mm_getcsr();
  EXPECT_EQ(*one.call(spoil), 0);
  long base = 1;
  asm volatile("rdgsbase %0" : "=r"(base));
  EXPECT_EQ(base, 0);
  EXPECT_EQ(_mm_getcsr(), control);
  EXPECT_EQ(__builtin_ia32_readeflags_u64() & 0x400, 0U);
}

TEST_F(Domains, RunTheHostsGlibcWithAnErrnoOfTheirOwn) {
  const domain one = make();
  const char* text = text_in(one, std::string(5000, 'x'));
  errno = 0;
  const auto work = [text] { return close(0) < 0 ? std::strlen(text) + errno : 0; };
  EXPECT_EQ(*one.call(work), 5000U + EBADF);
  EXPECT_EQ(errno, 0);
}

TEST_F(Domains, GiveANewThreadNewVariables) {
  static thread_local int initialised = 40;
  static thread_local int zeroed;
  const domain one = make();
  const auto count = [] { return ++initialised + ++zeroed; };
  for (int round = 0; round < 3; ++round) {
    std::thread([&] {
      EXPECT_EQ(*one.call(count), 42);
      EXPECT_EQ(*one.call(count), 44);
    }).join();
  }
}

// Unlike the default version, this one refuses a null buffer.
extern "C" char* old_realpath(const char*, char*);
asm(".symver old_realpath, realpath@GLIBC_2.2.5");

TEST_F(Domains, BindALazyImportInItsVersionAndLeaveTheHostsAlone) {
  EXPECT_EQ(*make().call([] { return old_realpath("/", nullptr) == nullptr ? errno : 0; }), EINVAL);
  EXPECT_EQ(old_realpath("/", nullptr), nullptr);
}

TEST_F(Domains, HaveAHeap) {
  const domain one = make({.heap_size = 1 << 20});
  EXPECT_EQ(one.allocate(2 << 20), nullptr);
  EXPECT_EQ(one.allocate<long>(~0UL / 4), nullptr);
  for (int round = 0; round < 20; ++round) {
    void* block = one.allocate(300000);
    ASSERT_NE(block, nullptr);
    one.release(block);
  }
  EXPECT_NE(*one.call([] { return domain::allocate_here<int>(); }), nullptr);
}

TEST_F(Domains, Nest) {
  const domain parent = make();
  const auto nest = [] {
    const domain child = make();
    int own = 1;
    int* theirs = child.allocate<int>();
    if (!child.call(write_at, theirs) || *theirs != 7) return 1;
    if (signal_of(child.call(read_at, &own)) != SIGSEGV) return 2;
    return domain::create({.network = true}) ? 3 : 0;
  };
  EXPECT_EQ(*parent.call(nest), 0);
}

TEST_F(Domains, RunOutOfKeysClearlyAndGetThemBack) {
  for (int round = 0; round < 2; ++round) {
    std::vector<domain> all;
    all.reserve(12);
    for (int count = 0; count < 11; ++count) all.push_back(make());
    // A child that its parent forgets goes with the parent.
    EXPECT_TRUE(all[0].call([] { new (domain::allocate_here<domain>()) domain(make()); }));
    const auto extra = domain::create();
    ASSERT_FALSE(extra);
    EXPECT_EQ(extra.error().cause, domain::Cause::out_of_keys);
    EXPECT_NE(std::strstr(extra.error().what(), "no protection key is left"), nullptr);
  }
}

TEST_F(Domains, LeaveNothingToTheNextHolderOfTheKey) {
  int* old = nullptr;
  {
    const domain one = make();
    old = reinterpret_cast<int*>(
        call_from(one, SYS_mmap, 0x10000000, 4096, 3, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    EXPECT_TRUE(one.call(write_at, old));
  }
  EXPECT_EQ(signal_of(make().call(read_at, old)), SIGSEGV);
}

TEST_F(Domains, TakeCallsFromManyThreads) {
  const domain one = make();
  auto* total = new (one.allocate<std::atomic<long>>()) std::atomic<long>(0);
  for (int round = 0; round < 2; ++round) {
    std::vector<std::jthread> threads(16);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        for (int count = 0; count < 100; ++count) {
          EXPECT_EQ(*one.call([total] { return ++*total, system_call(SYS_gettid); }), gettid());
        }
        EXPECT_EQ(signal_of(one.call(read_at, &host_variable)), SIGSEGV);
        pthread_sigmask(SIG_BLOCK, nullptr, &all);
        EXPECT_TRUE(sigismember(&all, SIGSEGV));
      });
    }
  }
  EXPECT_EQ(*total, 3200);
}

TEST_F(Domains, StayConfinedAfterTheHostForks) {
  const domain one = make();
  const auto child = [&] {
    return call_from(one, SYS_open, "/etc/passwd", O_RDONLY) == -EACCES &&
           signal_of(one.call(read_at, &host_variable)) == SIGSEGV;
  };
  EXPECT_EQ(in_child(child), 1);
  EXPECT_EQ(WEXITSTATUS(std::system("exit 7")), 7);
}

TEST_F(Domains, RefuseBadOptions) {
  EXPECT_EQ(domain::create({.stack_size = 1}).error().cause, domain::Cause::invalid);
  EXPECT_EQ(domain::create({.folder = "/", .parent_files = true}).error().cause,
            domain::Cause::invalid);
  const auto missing = domain::create({.folder = "/no/such/folder"});
  EXPECT_EQ(missing.error().cause, domain::Cause::not_found);
  EXPECT_NE(std::strstr(missing.error().what(), "/no/such/folder"), nullptr);
}

}  // namespace
