// SPDX-License-Identifier: MIT
// A boxed thread is an ordinary thread to the kernel.
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <fstream>
#include <thread>

#include "../../kernel/abi/privbox.h"
#include "support.hpp"

bool boxed_in_another_file() {
  return privbox::invoke([] { return is_boxed(); });
}

namespace {

void use_one_cpu() {
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
}

TEST(Scheduling, ASpinningBoxIsPreemptedAndCanBeKilled) {
  const int status = status_of([] {
    use_one_cpu();
    std::atomic<bool> spinning = false;
    // This thread can only run, and kill, if the other is preempted.
    const std::thread killer([&] {
      while (!spinning) sched_yield();
      kill(getpid(), SIGKILL);
    });
    privbox::invoke([&] {
      while (is_boxed()) spinning = true;
    });
    _exit(1);
    return 1;
  });
  EXPECT_EQ(killer_of(status), SIGKILL);
}

// Holds a value in every vector register while `turn` passes back and forth without a system call.
bool keeps_vectors(std::atomic<int>& turn, int side) {
  std::array<unsigned char, 16UL * 32> before{};
  std::array<unsigned char, 16UL * 32> after{};
  for (std::size_t at = 0; at < before.size(); ++at) before[at] = at * 7 + side * 101UL;
  asm volatile(R"(
    .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    vmovdqu 32*\n(%0), %%ymm\n
    .endr
1:  mov (%2), %%eax
    cmp $8, %%eax
    jae 2f
    and $1, %%eax
    cmp %3, %%eax
    jne 1b
    lock incl (%2)
    jmp 1b
2:  .irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    vmovdqu %%ymm\n, 32*\n(%1)
    .endr
    vzeroupper)"
               :
               : "r"(before.data()), "r"(after.data()), "r"(&turn), "r"(side)
               : "rax", "memory", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7",
                 "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
  return is_boxed() && before == after;
}

TEST(Scheduling, VectorRegistersSurviveContextSwitches) {
  EXPECT_EQ(0, status_of([] {
              use_one_cpu();
              std::atomic<int> turn = 0;
              bool other = false;
              std::thread thread([&] { other = privbox::boxed<keeps_vectors>(turn, 1); });
              const bool own = privbox::boxed<keeps_vectors>(turn, 0);
              thread.join();
              return own && other ? 0 : 1;
            }));
}

TEST(SystemCalls, ABlockingReadWakes) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const std::jthread writer([&] {
    usleep(50'000);
    EXPECT_EQ(write(ends[1], "x", 1), 1);
  });
  char byte = 0;
  EXPECT_TRUE(privbox::invoke([&] { return read(ends[0], &byte, 1) == 1 && is_boxed(); }));
  EXPECT_EQ(byte, 'x');
}

TEST(SystemCalls, EpermStaysEperm) {
  const int status = status_of([] {
    if (getuid() == 0 && setuid(65534) != 0) return 0;
    return privbox::invoke([] { return setuid(0) == -1 && is_boxed() ? errno : 0; });
  });
  EXPECT_EQ(WEXITSTATUS(status), EPERM);
}

int filter_getppid(unsigned action) {
  std::array<sock_filter, 4> code{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
                                   BPF_STMT(BPF_RET | BPF_K, action),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{code.size(), code.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) return 0;
  return privbox::invoke([] { return is_boxed() && syscall(SYS_getppid) == -1 ? errno : 0; });
}

TEST(SystemCalls, ASeccompFilterApplies) {
  EXPECT_EQ(WEXITSTATUS(status_of([] { return filter_getppid(SECCOMP_RET_ERRNO | EXDEV); })),
            EXDEV);
  EXPECT_EQ(killer_of(status_of([] { return filter_getppid(SECCOMP_RET_KILL_PROCESS); })), SIGSYS);
}

TEST(SystemCalls, TakeSixArgumentsAndTheBoxTakesPageFaults) {
  const int file = memfd_create("six", 0);
  ASSERT_EQ(pwrite(file, "mapped", 7, 4096), 7);
  EXPECT_TRUE(privbox::invoke([&] {
    const auto* text = static_cast<char*>(mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE, file, 4096));
    return std::string_view(text) == "mapped" && is_boxed();
  }));
  close(file);
}

TEST(SystemCalls, TheVdsoTellsTheTimeInside) {
  using Clock = std::chrono::steady_clock;
  const auto now = [] { return privbox::invoke([] { return Clock::now(); }); };
  now();
  const Clock::time_point before = Clock::now();
  Clock::time_point boxed;
  EXPECT_EQ(side_exits_of([&] { boxed = now(); }), 0U);
  EXPECT_LE(before, boxed);
  EXPECT_LE(boxed, Clock::now());
}

TEST(Processes, BothSidesOfAForkStayBoxedAndTheChildCountsFromZero) {
  privbox::invoke([] {
    for (int call = 0; call < 100; ++call) getppid();
    const int status =
        status_of([] { return is_boxed() && privbox::stats().gate_calls < 50 ? 7 : 1; });
    EXPECT_EQ(WEXITSTATUS(status), 7);
    EXPECT_TRUE(is_boxed());
  });
}

TEST(Processes, AForkWhileAnotherThreadUsesTheRuntime) {
  std::atomic<bool> done = false;
  const std::jthread busy([&] {
    privbox::invoke([&] {
      while (!done) asm volatile("pushfq; popfq" ::: "memory");
    });
  });
  for (int round = 0; round < 8; ++round) {
    EXPECT_EQ(0, status_of([] { return privbox::invoke([] { return is_boxed() ? 0 : 1; }); }));
  }
  done = true;
}

// Of the kernel's memory that holds the code of boxes, among other things.
long vmalloc_bytes() {
  std::ifstream figures("/proc/meminfo");
  for (std::string name; figures >> name && name != "VmallocUsed:";) continue;
  long kib = 0;
  figures >> kib;
  return kib << 10;
}

// The kernel's count of the code in this process's box.
long code_bytes_in_ring_0() {
  privbox_counts counts{};
  syscall(SYS_arch_prctl, ARCH_PRIVBOX_COUNTS, &counts);
  return static_cast<long>(counts.code_bytes);
}

TEST(Processes, AChildSharesItsParentsCodeInRing0) {
  if (!wants_ring_0()) GTEST_SKIP() << "only mode kernel has code in ring 0";
  static bool (*volatile const through_a_slot)() = [] { return is_boxed(); };
  const auto work = [] { return privbox::invoke([] { return through_a_slot(); }); };
  ASSERT_TRUE(work());
  const long code = code_bytes_in_ring_0();
  const auto shares = [&](const auto& then) {
    const long before = vmalloc_bytes();
    return status_of([&] {
      if (!work() || code_bytes_in_ring_0() < code) return 1;
      // It has a table of its own, and the little that it has translated.
      const long own = PRIVBOX_PRIVATE + 2 * (code_bytes_in_ring_0() - code);
      if (vmalloc_bytes() - before > own + code / 2) return 2;
      return side_exits_of(work) > 1 ? 3 : then();
    });
  };
  EXPECT_EQ(shares([&] { return shares([] { return 0; }) == 0 ? 0 : 4; }), 0);
}

TEST(Processes, VforkSpawnAndExec) {
  privbox::invoke([] {
    int status = 0;
    pid_t child = vfork();  // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (child == 0) _exit(3);
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), 3);

    const std::array<const char*, 4> arguments{"sh", "-c", "exit 4", nullptr};
    char* const* argv = const_cast<char* const*>(arguments.data());
    ASSERT_EQ(posix_spawn(&child, "/bin/sh", nullptr, nullptr, argv, environ), 0);
    waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), 4);

    EXPECT_EQ(WEXITSTATUS(status_of([&] { return execv("/bin/sh", argv); })), 4);
    EXPECT_TRUE(is_boxed());
  });
}

TEST(Processes, AThreadMadeInTheBoxStartsNatively) {
  bool native = false;
  EXPECT_TRUE(privbox::invoke([&] {
    std::thread([&] { native = is_native(); }).join();
    return is_boxed();
  }));
  EXPECT_TRUE(native);
}

}  // namespace
