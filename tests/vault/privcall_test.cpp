// SPDX-License-Identifier: MIT
// Privcalls, and the runtime and the translation behind them. Ring2.* needs the guest.
#include <gmock/gmock.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/rseq.h>
#include <sys/syscall.h>
#include <x86intrin.h>

#include <array>
#include <atomic>
#include <cfenv>
#include <csignal>
#include <fstream>
#include <privbox.hpp>
#include <thread>

#include "subject.h"
#include "support.hpp"
#include "typed.hpp"
#include "workloads.hpp"

PRIVBOX_VAULT_IMPORT(subject);

// The way in that reads no variable.
extern "C" privbox_vault_outcome privbox_vault_far_call(uint64_t number, const uint64_t* words);

namespace {

using privbox::vault::Error;
using testing::HasSubstr;

template <class Body>
int error_of(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.code();
  }
  return 0;
}

struct Pipe {
  Pipe() { EXPECT_EQ(pipe(ends.data()), 0); }
  ~Pipe() {
    for (const int end : ends) close(end);
  }
  std::array<int, 2> ends{};
};

// A writable page, then a read-only one, then an inaccessible one.
constexpr std::size_t kPage = 4096;

char* three_pages() {
  static char* const pages = [] {
    auto* start =
        static_cast<char*>(mmap(nullptr, 3 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start, kPage, PROT_READ | PROT_WRITE);
    mprotect(start + kPage, kPage, PROT_READ);
    return start;
  }();
  return pages;
}

long before_creation;

TEST(Privcall, NeedsAVault) { EXPECT_EQ(before_creation, -ENXIO); }

TEST(Privcall, ThereIsOneVault) {
  EXPECT_EQ(error_of([] { privbox::vault::create(subject); }), EEXIST);
  EXPECT_EQ(privbox_vault_create(&subject, 2), -EINVAL);
  EXPECT_EQ(privbox_vault_create(nullptr, 0), -EINVAL);
}

TEST(Privcall, RunsAtItsLevel) { EXPECT_EQ(privcall(LEVEL), expected_level()); }

TEST(Privcall, PassesIntegers) {
  EXPECT_EQ(privcall(WEIGH, 1, 2, 3, 4, 5, 6), 654321);
  EXPECT_EQ(privcall(NARROW, 0x1234ff, 0x7700000005), 4);
}

TEST(Privcall, RefusesOtherNumbers) {
  for (const long number : {long{HOLE}, long{PRIVCALL_LIMIT}, 1L << 32, -1L}) {
    EXPECT_EQ(privcall(number), -ENOSYS) << number;
  }
  EXPECT_THAT(privbox_vault_error(), HasSubstr("has no privcall"));
  EXPECT_EQ(error_of(never_bound), ENOSYS);
  EXPECT_TRUE(last_number());
}

TEST(Privcall, ChecksPointers) {
  char* pages = three_pages();
  ASSERT_EQ(privcall(REVERSE, "drawer", pages, 6), 0);
  EXPECT_STREQ(pages, "reward");
  EXPECT_EQ(privcall(REVERSE, nullptr, pages, 1), -EFAULT);
  EXPECT_EQ(privcall(REVERSE, pages + 2 * kPage - 3, pages, 6), -EFAULT);
  EXPECT_EQ(privcall(REVERSE, pages, pages + kPage - 3, 6), -EFAULT);
  EXPECT_EQ(privcall(REVERSE, -kPage, pages, 6), -EFAULT);
}

TEST(Privcall, TakesNoAddressOfItsOwnForRing3s) {
  in_child([] {
    const long inside = privcall(KEEP, 42);
    EXPECT_EQ(privcall(REVERSE, inside, three_pages(), 8), -EFAULT);
    EXPECT_EQ(privcall(REVERSE, three_pages(), inside, 8), -EFAULT);
    EXPECT_EQ(privcall(RECALL), 42);
  });
}

constexpr uint64_t kAlignmentCheck = 1 << 18;

[[gnu::noinline]] bool swap_alignment_check(bool on) {
  const uint64_t flags = __readeflags();
  __writeeflags(on ? flags | kAlignmentCheck : flags & ~kAlignmentCheck);
  return (flags & kAlignmentCheck) != 0;
}

TEST(Privcall, WorksWithTheAlignmentCheckOn) {
  std::jthread([] {
    alignas(64) const std::array<uint64_t, 6> words{6, 3};
    for (const uint64_t number : std::array<uint64_t, 3>{DIVIDE, DIVIDE, PRIVCALL_LIMIT}) {
      swap_alignment_check(true);
      const privbox_vault_outcome outcome = privbox_vault_call(number, words.data());
      EXPECT_TRUE(swap_alignment_check(false));
      EXPECT_EQ(outcome.value, number == DIVIDE ? 2 : 0);
    }
  }).join();
}

// A thread without a room faults at the gate, on any kernel. A real CPU checks the pointer first.
TEST(Privcall, ReachesTheGateThroughAnAlignedPointer) {
  in_child([] {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int /*signal*/, siginfo_t* info, void* context) {
      swap_alignment_check(false);
      const auto pointer = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_R11];
      _exit(info->si_code == SI_KERNEL && pointer % 8 == 0 ? 0 : 1);
    };
    sigaction(SIGSEGV, &action, nullptr);
    sigaction(SIGBUS, &action, nullptr);
    std::jthread([] {
      const std::array<uint64_t, 6> words{};
      swap_alignment_check(true);
      privbox_vault_far_call(LEVEL, words.data());
      _exit(2);
    }).join();
  });
}

TEST(Privcall, HasItsOwnRoundingMode) {
  std::fesetround(FE_DOWNWARD);
  EXPECT_EQ(privcall(DIVIDE, 5, 3), 2);
  EXPECT_EQ(std::fegetround(), FE_DOWNWARD);
  EXPECT_EQ(_MM_GET_ROUNDING_MODE(), _MM_ROUND_DOWN);
  std::fesetround(FE_TONEAREST);
}

TEST(Typed, PassesValues) {
  Record record{};
  record.pairs[1].second = 3;
  record.whole = 4;
  EXPECT_EQ(add_up(record), 7);
  EXPECT_EQ(negate(EFAULT), -EFAULT);
  EXPECT_EQ(choose(1.5F, -2.25, true), 1.5);
  EXPECT_EQ(choose(1.5F, -2.25, false), -2.25);
  const Pair pair = swap_pair({-1, 1L << 40});
  EXPECT_EQ(pair.first, 1L << 40);
  EXPECT_EQ(pair.second, -1);
}

TEST(Typed, CopiesSpans) {
  EXPECT_EQ(sum({}), 0);
  for (const int size : {1, 64, 65, 100000}) EXPECT_EQ(sum(std::vector<int>(size, -3)), -3 * size);
  std::string text = "abcdef";
  fill_first_half(text, '*');
  EXPECT_EQ(text, "***def");
}

TEST(Typed, RefusesBadSpans) {
  const auto* numbers = reinterpret_cast<const int*>(three_pages());
  EXPECT_EQ(error_of([&] { sum({numbers, kPage}); }), EFAULT);
  EXPECT_EQ(error_of([&] { sum({numbers, 1UL << 62}); }), ENOMEM);
  EXPECT_EQ(error_of([&] { sum({numbers, 1UL << 30}); }), ENOMEM);
  EXPECT_EQ(error_of([&] { fill_first_half({three_pages() + kPage, 8}, 'x'); }), EFAULT);
}

TEST(Typed, KeepsAnExceptionInside) {
  EXPECT_EQ(error_of(throw_secret), ECANCELED);
  EXPECT_EQ(negate(1), -1);
}

TEST(Translation, ComputesWhatNativeCodeDoes) {
  for (unsigned index = 0; index < workloads().size(); ++index) {
    std::string text(1000, '\0');
    text.resize(run_workload(index, text));
    EXPECT_EQ(text, workloads()[index].run()) << workloads()[index].name;
  }
}

TEST(Runtime, RunsConstructorsOnce) { EXPECT_EQ(privcall(RECALL), SUBJECT_FIRST_VALUE); }

TEST(Runtime, HasAHeapOfTheSizeAskedFor) {
  for (int round = 0; round < 3; ++round) EXPECT_EQ(privcall(ALLOCATE, SUBJECT_HEAP_MIB << 19), 0);
  EXPECT_EQ(privcall(ALLOCATE, SUBJECT_HEAP_MIB << 20), -ENOMEM);
}

TEST(Runtime, ThreadsShareLocksAndNotVariables) {
  constexpr int kThreads = 6;
  constexpr int kRounds = 200;
  const long before = privcall(COUNT, 0);
  std::atomic<int> attached = 0;
  std::vector<std::jthread> threads(kThreads);
  for (auto& thread : threads) {
    thread = std::jthread([&] {
      EXPECT_EQ(privcall(COUNT_IN_THREAD), SUBJECT_FIRST_VALUE);
      for (++attached; attached < kThreads;) std::this_thread::yield();
      EXPECT_GT(privcall(COUNT, kRounds), 0);
      EXPECT_EQ(privcall(COUNT_IN_THREAD), SUBJECT_FIRST_VALUE + 1);
    });
  }
  threads.clear();
  EXPECT_EQ(privcall(COUNT, 0), before + kThreads * kRounds);
}

void expect_new_variables() {
  EXPECT_EQ(privcall(COUNT_IN_THREAD), SUBJECT_FIRST_VALUE);
  for (const int round : {0, 1}) {
    EXPECT_EQ(privcall(KEEP_BY_KEY), round);
    EXPECT_EQ(grow_in_thread(), 101U * (round + 1));
  }
}

// Together they need far more than the heap, also if only malloc's caches were lost.
TEST(Runtime, ANewThreadHasNewVariablesAndFreesTheOld) {
  in_child([] {
    for (int round = 0; round < 80 && !HasFailure(); ++round)
      std::jthread(expect_new_variables).join();
  });
}

TEST(Runtime, AForkKeepsOnlyItsOwnThreadsVariables) {
  const long counted = privcall(COUNT_IN_THREAD);
  std::jthread([] {
    expect_new_variables();
    in_child([] {
      std::jthread(expect_new_variables).join();
      EXPECT_EQ(privcall(COUNT_IN_THREAD), SUBJECT_FIRST_VALUE + 1);
    });
  }).join();
  EXPECT_EQ(privcall(PRIVCALL_LIMIT), -ENOSYS);
  EXPECT_EQ(privcall(COUNT_IN_THREAD), counted + 1);
}

TEST(Runtime, ATimedWaitLastsUntilItsDeadline) {
  EXPECT_TRUE(waits_until_its_deadline(false));
  EXPECT_TRUE(waits_until_its_deadline(true));
}

TEST(Runtime, AForkedChildHasItsOwnCopy) {
  const long parent = privcall(PROCESS);
  std::atomic<bool> done = false;
  const std::jthread busy([&] {
    while (!done) privcall(COUNT, 20);
  });
  for (int round = 0; round < 5; ++round) {
    in_child([&] {
      EXPECT_EQ(privcall(RECALL), SUBJECT_FIRST_VALUE);
      EXPECT_GT(privcall(COUNT, 1), 0);
      EXPECT_NE(privcall(PROCESS), parent);
      privcall(KEEP, 1);
    });
  }
  done = true;
  EXPECT_EQ(privcall(RECALL), SUBJECT_FIRST_VALUE);
}

TEST(Runtime, ReadsAndCannotWrite) {
  const Pipe channel;
  ASSERT_EQ(write(channel.ends[1], "q", 1), 1);
  EXPECT_EQ(privcall(READ_BYTE, channel.ends[0], -1), 'q');
  EXPECT_EQ(privcall(READ_BYTE, -1, -1), -EBADF);
  EXPECT_EQ(privcall(TRY_TO_LEAK, channel.ends[1]), -ENOSYS);
  const int file = memfd_create("letters", 0);
  ASSERT_EQ(write(file, "abc", 3), 3);
  EXPECT_EQ(privcall(READ_BYTE, file, 1), 'b');
  close(file);
}

TEST(Runtime, HasRandomnessAndAClock) {
  const long first = privcall(RANDOM);
  EXPECT_GT(first, 0);
  EXPECT_NE(privcall(RANDOM), first);
  const long before = time(nullptr);
  const long inside = privcall(SECONDS);
  EXPECT_GE(inside, before);
  EXPECT_LE(inside, time(nullptr) + 1);
}

TEST(Ring2, AFaultWipesTheVaultAndIsReported) {
  for (int kind = 0; kind < FAULT_KINDS; ++kind) {
    SCOPED_TRACE(kind);
    in_child([&] {
      EXPECT_EQ(privcall(FAULT, kind), -ENOTRECOVERABLE);
      EXPECT_THAT(privbox_vault_error(), HasSubstr("the vault subject was wiped after "));
      EXPECT_EQ(privcall(RECALL), -ENOTRECOVERABLE);
      std::jthread([] { EXPECT_EQ(error_of([] { negate(1); }), ENOTRECOVERABLE); }).join();
    });
  }
  EXPECT_EQ(privcall(RECALL), SUBJECT_FIRST_VALUE);
}

// Its data, heap, GOT and thread variables: all that it can write but the stack.
TEST(Ring2, WorksWithAllOfRing3sMemoryInverted) {
  in_child([] {
    std::array<std::span<volatile uint64_t>, 256> writable;
    std::size_t count = 0;
    const long counted = privcall(COUNT_IN_THREAD);
    // The kernel reads this area at each preemption.
    char* restartable = static_cast<char*>(__builtin_thread_pointer()) + __rseq_offset;
    ASSERT_EQ(syscall(SYS_rseq, restartable, 32, RSEQ_FLAG_UNREGISTER, RSEQ_SIG), 0);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" rw-p ") == std::string::npos || line.ends_with("[stack]")) continue;
      const auto start = std::stoul(line, nullptr, 16);
      const auto end = std::stoul(line.substr(line.find('-') + 1), nullptr, 16);
      writable.at(count++) = {reinterpret_cast<uint64_t*>(start), (end - start) / 8};
    }
    const auto invert = [&] {
      for (const auto words : std::span(writable).first(count)) {
        for (volatile uint64_t& word : words) word = ~word;
      }
    };
    const std::array<uint64_t, 6> size{4096};
    invert();
    const std::array outcomes{privbox_vault_far_call(RECALL, size.data()),
                              privbox_vault_far_call(COUNT_IN_THREAD, size.data()),
                              privbox_vault_far_call(ALLOCATE, size.data())};
    invert();
    EXPECT_GT(count, 5U);
    EXPECT_EQ(outcomes[0].value, SUBJECT_FIRST_VALUE);
    EXPECT_EQ(outcomes[1].value, counted + 1);
    EXPECT_EQ(outcomes[2].value | outcomes[2].error, 0);
  });
}

TEST(Ring2, LeavesNothingInRegisters) {
  const std::array<uint64_t, 6> words{};
  std::array<long, 4> seen{-1, -1, -1, -1};
  privbox_vault_call(LEAVE_TRACES, words.data());
  asm volatile("movq %%xmm3, %0; movq %%xmm15, %1; mov %%r8, %2; mov %%r9, %3"
               : "=m"(seen[0]), "=m"(seen[1]), "=m"(seen[2]), "=m"(seen[3]));
  EXPECT_THAT(seen, testing::Each(0));
}

TEST(Ring2, AThreadsFirstPrivcallGoesBackToItsBox) {
  std::jthread([] {
    EXPECT_TRUE(privbox::invoke([] { return privcall(LEVEL) == 2 && privbox::inside(); }));
  }).join();
  EXPECT_EQ(privbox::mode(), privbox::Mode::kernel);
}

TEST(Ring2, ServesABoxedEventLoop) {
  constexpr int kRequests = 50;
  const Pipe channel;
  const int poller = epoll_create1(0);
  epoll_event event{.events = EPOLLIN, .data = {}};
  ASSERT_EQ(epoll_ctl(poller, EPOLL_CTL_ADD, channel.ends[0], &event), 0);
  ASSERT_EQ(write(channel.ends[1], std::string(kRequests, 2).data(), kRequests), kRequests);
  const auto gate_calls = privbox::stats().gate_calls;
  const long total = privbox::invoke([&] {
    long levels = 0;
    char request = 0;
    while (epoll_wait(poller, &event, 1, 0) == 1 && read(channel.ends[0], &request, 1) == 1) {
      if (privbox::inside() && negate(request) == -request) levels += privcall(LEVEL);
    }
    return levels;
  });
  close(poller);
  EXPECT_EQ(total, 2 * kRequests);
  EXPECT_EQ(privbox::mode(), privbox::Mode::kernel);
  EXPECT_GE(privbox::stats().gate_calls - gate_calls, 2U * kRequests);
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  before_creation = privcall(LEVEL);
  if (expected_level() == 2) {
    privbox::vault::create(subject);
  } else {
    privbox::vault::create_unprotected_for_development(subject);
  }
  return RUN_ALL_TESTS();
}
