// SPDX-License-Identifier: MIT
// Running in a box: invoke, branches, preemption and counters.
#include <cpuid.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>

#include <array>
#include <atomic>
#include <barrier>
#include <cstring>
#include <thread>

#include "box_test.hpp"

namespace harness {
namespace {

TEST(Guest, HasItsDefencesOn) {
  const std::string cpu = read_file("/proc/cpuinfo");
  const std::string parameters = read_file("/proc/cmdline");
  const auto has = [](const std::string& text, const char* word) {
    return text.find(word) != std::string::npos;
  };
  std::array<unsigned, 4> leaf{};
  __get_cpuid_count(7, 0, &leaf[0], &leaf[1], &leaf[2], &leaf[3]);
  EXPECT_EQ(has(cpu, " smep"), (leaf[1] >> 7 & 1) != 0);
  EXPECT_EQ(has(cpu, " smap"), (leaf[1] >> 20 & 1) != 0);
  EXPECT_EQ(has(cpu, " pti"), has(parameters, "pti=on"));
  if (has(parameters, "no5lvl")) {
    EXPECT_FALSE(has(cpu, " la57"));
  }
  EXPECT_FALSE(has(parameters, "nokaslr"));
  EXPECT_TRUE(has(read_file("/proc/kallsyms"), " kaslr_get_random_long"));
}

BOX_TEST(Invoke, RunsInRing0WithTheCallersRegisters) {
  Box box;
  const Registers in{.rdx = 2,
                     .rbx = 3,
                     .rbp = 5,
                     .r8 = 8,
                     .r9 = 9,
                     .r10 = 10,
                     .r12 = 12,
                     .r13 = 13,
                     .r14 = 14,
                     .flags = 0x202 | 0x8c1 | flag_df};
  const Exit exit = box.run(nothing, in);
  const Exit twin = box.run_in_twin(PRIVBOX_CODE, in);
  EXPECT_EQ(exit.r15, ring0_cs);
  EXPECT_EQ(twin.r15, ring3_cs);
  for (const auto field : {&Exit::rdx, &Exit::rbx, &Exit::rbp, &Exit::r8, &Exit::r9, &Exit::r10,
                           &Exit::r12, &Exit::r13, &Exit::r14, &Exit::flags}) {
    EXPECT_EQ(exit.*field, in.*field);
  }
  EXPECT_EQ(exit.rax, 0);
  EXPECT_EQ(exit.rsp, twin.rsp);
}

BOX_TEST(Invoke, NeedsAnEntryAndSafeRegisters) {
  Box box;
  uint32_t function = 0;
  const uint32_t entry = box.add([&](Code& c) {
    const asmjit::Label label = c.newLabel();
    c.call(label);
    c.landing(label);
    function = c.here() - 8;
  });
  for (const uint64_t offset :
       std::initializer_list<uint64_t>{0, PRIVBOX_GATE, PRIVBOX_LEAVE, entry + 1, entry + 4,
                                       function, box.end(), entry + (1UL << 32), -1UL}) {
    EXPECT_EQ(Box::run(offset).error, -EINVAL) << offset;
  }
  EXPECT_EQ(Box::run(entry, {.r9 = 1UL << 63}).error, -EINVAL);
  EXPECT_EQ(Box::run(entry, {.r10 = -8UL}).error, -EINVAL);
  EXPECT_EQ(Box::run(entry, {.r9 = (1UL << 63) - 1}).r15, ring0_cs);
}

BOX_TEST(Invoke, StaysInTheTwinWithFlagsThatRing0WouldMisread) {
  static int steps;
  handle(SIGTRAP, [](int, siginfo_t*, void*) { steps++; });
  Box box;
  const uint32_t entry = box.add(nothing);
  for (const uint64_t flag : {flag_ac, flag_nt, flag_tf}) {
    const Exit exit = Box::run(entry, {.flags = 0x202 | flag});
    EXPECT_EQ(exit.r15, ring3_cs) << flag;
  }
  EXPECT_GT(steps, 0);
  EXPECT_EQ(Box::run(entry).r15, ring0_cs);
}

BOX_TEST(Invoke, HonoursABanOnRdtsc) {
  Box box;
  const auto child = [](bool from_the_gate) {
    Box own;
    if (!from_the_gate) prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    own.run([](Code& c) {
      c.slot(PRIVBOX_EMPTY_SLOT, c.here() + 20);
      c.mov(edi, PR_SET_TSC);
      c.mov(esi, PR_TSC_SIGSEGV);
      c.system_call(SYS_prctl);
      c.entry();
      c.rdtsc();
    });
  };
  EXPECT_EQ(box.run([](Code& c) { c.rdtsc(); }).r15, ring0_cs);
  EXPECT_EQ(WTERMSIG(in_child([&] { child(false); })), SIGSEGV);
  EXPECT_EQ(WTERMSIG(in_child([&] { child(true); })), SIGSEGV);
}

BOX_TEST(Branch, DispatchFollowsTheTableAcrossImages) {
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    c.mov(r11, r8);
    c.dispatch();
  });
  const auto target = [&](int value, bool reset) {
    box.add([&](Code& c) {
      if (reset) c.reset_slots();
      c.slot(value, c.entry());
      c.mov(ebx, value);
    });
  };
  target(5, false);
  target(0xffff, false);
  EXPECT_EQ(Box::run(entry, {.r8 = 5}).rbx, 5);
  EXPECT_EQ(Box::run(entry, {.r8 = -1UL}).rbx, 0xffff);
  EXPECT_EQ(Box::run(entry, {.r8 = 5}).r15, ring0_cs);
  EXPECT_EQ(Box::run(entry, {.r8 = 6}).r15, 0);
  target(6, true);
  EXPECT_EQ(Box::run(entry, {.r8 = 5}).r15, 0);
  EXPECT_EQ(Box::run(entry, {.r8 = 6}).rbx, 6);
}

// Calls r8 deep with a gate call at each level, and returns as often. r12 counts the true
// returns and r13 those that met the floor.
void recurse(Code& c) {
  const asmjit::Label function = c.newLabel();
  const asmjit::Label unwind = c.newLabel();
  const asmjit::Label done = c.newLabel();
  c.landing(function);
  c.system_call(SYS_getppid);
  c.inc(rbx);
  c.cmp(rbx, r8);
  c.ja(unwind);
  c.call(function);
  c.inc(r12);
  c.bind(unwind);
  c.dec(rbx);
  c.jz(done);
  c.ret();
  c.slot(PRIVBOX_EMPTY_SLOT, c.entry());
  c.inc(r13);
  c.jmp(unwind);
  c.bind(done);
}

BOX_TEST(Branch, ReturnStackHolds255CallsAndSurvivesMore) {
  Box box;
  const uint32_t entry = box.add(recurse);
  EXPECT_EQ(Box::run(entry, {.r8 = 255}).r12, 255);
  const Exit deep = Box::run(entry, {.r8 = 100'003});
  EXPECT_EQ(deep.r12, 100'003 % 256);
  EXPECT_EQ(deep.r12 + deep.r13, 100'003);
  EXPECT_EQ(deep.r15, ring0_cs);
}

BOX_TEST(Branch, EachInvokeStartsWithAnEmptyStack) {
  Box box;
  const Exit first = box.run([](Code& c) {
    const asmjit::Label function = c.newLabel();
    c.call(function);
    c.ud2();
    c.landing(function);
  });
  EXPECT_EQ(first.r15, ring0_cs);
  const Exit second = box.run([](Code& c) {
    c.ret();
    c.slot(PRIVBOX_EMPTY_SLOT, c.entry());
  });
  EXPECT_EQ(second.r15, ring0_cs);
}

BOX_TEST(Scheduling, ASpinningBoxIsPreemptedAndKilled) {
  pin_to_cpu(0);
  auto* ring = shared<std::atomic<int>>();
  const pid_t child = spawn([&] {
    Box().run([&](Code& c) {
      const asmjit::Label again = c.newLabel();
      c.bind(again);
      c.read_cs(rbx);
      c.constant(rax, address(ring));
      c.mov(ptr(rax), ebx);
      c.jmp(again);
    });
  });
  for (int turn = 0; turn < 20; turn++) {
    wait_until([&] { return *ring != 0; });
    EXPECT_EQ(ring->exchange(0), ring0_cs);
  }
  kill(child, SIGKILL);
  EXPECT_EQ(finish(child), SIGKILL);
}

BOX_TEST(Scheduling, TimeInABoxIsUserTime) {
  static volatile int stop;
  handle(SIGVTALRM, [](int, siginfo_t*, void*) { stop = 1; });
  Box box;
  const uint32_t entry = box.add([](Code& c) { c.spin_until(&stop); });
  const itimerval after_user_time{{}, {0, 200'000}};
  setitimer(ITIMER_VIRTUAL, &after_user_time, nullptr);
  EXPECT_EQ(Box::run(entry).r15, ring0_cs);
}

BOX_TEST(Scheduling, VectorStateSurvivesContextSwitches) {
  using Vectors = std::array<uint8_t, 16 * 32 + 8>;
  pin_to_cpu(0);
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    const asmjit::Label again = c.newLabel();
    c.mask(rax, r12);
    for (int i = 0; i < 16; i++) c.vmovdqu(ymm(i), ptr(rax, 32 * i));
    c.fild(qword_ptr(rax, 512));
    c.mov(ebx, 50);
    c.bind(again);
    c.system_call(SYS_sched_yield);
    const asmjit::Label spin = c.newLabel();
    c.mov(ecx, 300'000);
    c.bind(spin);
    c.dec(ecx);
    c.jnz(spin);
    c.dec(ebx);
    c.jnz(again);
    c.mask(rax, r13);
    for (int i = 0; i < 16; i++) c.vmovdqu(ptr(rax, 32 * i), ymm(i));
    c.fistp(qword_ptr(rax, 512));
  });
  const auto work = [&](uint8_t seed) {
    Vectors in;
    Vectors out{};
    for (uint8_t& byte : in) byte = seed += 7;
    EXPECT_EQ(Box::run(entry, {.r12 = address(&in), .r13 = address(&out)}).r15, ring0_cs);
    EXPECT_EQ(in, out);
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    EXPECT_GT(usage.ru_nivcsw, 5);
  };
  const std::jthread first(work, 1);
  const std::jthread second(work, 2);
}

BOX_TEST(Scheduling, ProcessesSeeOnlyTheirOwnCode) {
  pin_to_cpu(0);
  const auto work = [](int value) {
    Box box;
    const uint32_t entry = box.add([&](Code& c) {
      c.system_call(SYS_sched_yield);
      c.mov(ebx, value);
    });
    for (int i = 0; i < 2000; i++) ASSERT_EQ(Box::run(entry).rbx, value);
  };
  const pid_t other = spawn([&] { work(1); });
  work(2);
  EXPECT_EQ(finish(other), 0);
}

// Up to the line that depends on the CPU.
std::string counts_in(const std::string& path) {
  const std::string text = read_file(path);
  return text.substr(0, text.find("predictors_apart: "));
}

BOX_TEST(Counters, SumLiveAndDeadThreads) {
  constexpr int thread_count = 256;
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    for (int i = 0; i < 3; i++) c.system_call(SYS_getppid);
  });
  const auto text = [](int runs) {
    return "gate_calls: " + std::to_string(3 * runs) + "\ninvokes: " + std::to_string(runs) +
           "\nside_exits: " + std::to_string(runs) + "\ncode_bytes: 4096\n";
  };
  std::barrier all(thread_count + 1);
  std::vector<std::jthread> threads(thread_count);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      EXPECT_EQ(Box::run(entry).r15, ring0_cs);
      EXPECT_EQ(counts_in("/proc/thread-self/privbox"), text(1));
      all.arrive_and_wait();
      all.arrive_and_wait();
    });
  }
  all.arrive_and_wait();
  EXPECT_EQ(counts_in("/proc/self/privbox"), text(thread_count));
  all.arrive_and_wait();
  threads.clear();
  EXPECT_EQ(counts_in("/proc/self/privbox"), text(thread_count));
  EXPECT_EQ(counts_in("/proc/thread-self/privbox"), text(0));
  EXPECT_EQ(counts().gate_calls, 3 * thread_count);
  EXPECT_EQ(control(ARCH_PRIVBOX_COUNTS, 8), -EFAULT);
}

BOX_TEST(Counters, AreHiddenFromOtherUsers) {
  const std::string path = "/proc/" + std::to_string(getpid()) + "/privbox";
  EXPECT_EQ(counts_in(path), "gate_calls: 0\ninvokes: 0\nside_exits: 0\ncode_bytes: 0\n");
  const auto stranger = [&] {
    become_nobody();
    EXPECT_EQ(read_file(path), "");
  };
  EXPECT_EQ(in_child(stranger), 0);
}

}  // namespace
}  // namespace harness
