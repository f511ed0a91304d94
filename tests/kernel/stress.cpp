// SPDX-License-Identifier: MIT
// The guest's half of `check.py stress`: boxes under every disturbance at once, for
// PRIVBOX_STRESS_SECONDS. Each scenario runs again and again in processes of its own.
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/user.h>

#include <array>
#include <atomic>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <random>
#include <thread>

#include "box_test.hpp"

namespace harness {
namespace {

const std::string group = "/sys/fs/cgroup/stress";
const std::string debugfs = "/sys/kernel/debug/";

uint64_t random_below(uint64_t limit) {
  thread_local std::mt19937_64 random;
  thread_local pid_t seeded_in = 0;
  if (std::exchange(seeded_in, gettid()) != gettid()) random.seed(std::random_device()());
  return random() % limit;
}

void nap(uint64_t most_microseconds) { usleep(random_below(most_microseconds)); }

// Folds a countdown into r12 and xmm0 through calls, gate calls and dispatches. Every return
// leads to one place, so the result is the same wherever the thread falls to the twin.
class Sum {
 public:
  Sum() {
    entry_ = box_.add([this](Code& c) {
      const asmjit::Label again = c.newLabel();
      const asmjit::Label function = c.newLabel();
      c.read_cs(r14);
      c.movq(xmm0, r13);
      c.bind(again);
      c.call(function);
      c.slot(PRIVBOX_EMPTY_SLOT, c.entry());
      c.movq(r13, xmm0);
      c.mov(r11d, 1);
      c.dispatch();
      c.landing(function);
      c.imul(r12, r12, 31);
      c.add(r12, rbx);
      c.movq(xmm1, r12);
      c.paddq(xmm0, xmm1);
      c.mov(eax, SYS_getppid);
      c.mov(ecx, SYS_getpgrp);
      c.test(bl, 3);
      c.cmovz(eax, ecx);
      c.call_to(PRIVBOX_GATE);
      c.ret();
      step_ = c.entry();
      c.slot(1, step_);
      c.dec(rbx);
      c.jnz(again);
    });
  }

  // Reroutes the dispatch through a new image.
  Result extend() {
    return box_.try_add([this](Code& c) {
      if (random_below(4) == 0) c.reset_slots();
      c.slot(1, c.entry());
      c.jump_to(step_);
    });
  }

  void check() const {
    const uint64_t steps = 1 + random_below(300);
    Exit exit;
    exit.rbx = steps;
    while (exit.rbx != 0) {
      exit = Box::run(entry_, {.rbx = exit.rbx, .r12 = exit.r12, .r13 = exit.r13});
      if (exit.error == -ENOMEM) return;
      ASSERT_EQ(exit.error, 0);
      ASSERT_EQ(exit.r14 & ~ring3_cs, 0);
      // A dispatch met a slot in the middle of a reset.
      if (exit.r15 == 0) exit.rbx--;
    }
    uint64_t hash = 0;
    uint64_t sum = 0;
    for (uint64_t i = steps; i > 0; i--) sum += hash = hash * 31 + i;
    ASSERT_EQ(exit.r12, hash);
    ASSERT_EQ(exit.r13, sum);
  }

  void check_forever() const {
    while (!testing::Test::HasFailure()) check();
    fflush(nullptr);
    _exit(1);
  }

  Box& box() { return box_; }

 private:
  Box box_;
  uint32_t entry_ = 0;
  uint32_t step_ = 0;
};

void kill_soon(pid_t child, uint64_t most_microseconds) {
  nap(most_microseconds);
  kill(child, SIGKILL);
  EXPECT_EQ(finish(child), SIGKILL);
}

void loads_and_signals() {
  const auto child = [] {
    Sum sum;
    handle(
        SIGUSR1, [](int, siginfo_t*, void*) {}, SA_RESTART);
    std::array<std::thread, 2> threads;
    for (std::thread& thread : threads) thread = std::thread([&] { sum.check_forever(); });
    for (;;) {
      ASSERT_EQ(sum.extend().error, 0);
      for (int i = 0; i < 20; i++) {
        pthread_kill(threads.at(i % 2).native_handle(), SIGUSR1);
        nap(1000);
      }
      std::thread([&] { sum.check(); }).join();
    }
  };
  kill_soon(spawn(child), random_below(2) == 0 ? 100'000 : 4'000'000);
}

void fork_exec_and_exit() {
  const auto child = [] {
    static const std::array<const char*, 2> command = {"/bin/true", nullptr};
    Sum sum;
    std::thread([&] { sum.check_forever(); }).detach();
    // The child returns through the sum's last step.
    const Exit forked = sum.box().run([](Code& c) { c.system_call(SYS_fork); }, {.rbx = 1});
    if (forked.rax == 0) _exit(Box::run(PRIVBOX_CODE).error == -ENOENT ? 0 : 1);
    ASSERT_EQ(finish(static_cast<pid_t>(forked.rax)), 0);
    nap(20'000);
    sum.box().run([](Code& c) {
      const bool exec = random_below(2) == 0;
      c.mov(rdi, exec ? address(command[0]) : 0);
      c.mov(rsi, address(&command));
      c.xor_(edx, edx);
      c.mov(ebx, 1);
      c.system_call(exec ? SYS_execve : SYS_exit_group);
    });
    FAIL();
  };
  EXPECT_EQ(in_child(child), 0);
}

// What a tracer or a forged frame would like to see in a register.
uint64_t hostile_value(uint64_t old) {
  const uint64_t box = -241UL << (random_below(2) == 0 ? 39 : 48);
  const std::array<uint64_t, 8> values = {box + PRIVBOX_CODE,
                                          box + PRIVBOX_GATE + random_below(256),
                                          0xffffffff81000000,
                                          ring0_cs,
                                          0x23,
                                          old ^ 1UL << random_below(22),
                                          old ^ 1UL << random_below(64),
                                          old + 1};
  return values.at(random_below(values.size()));
}

// A process whose registers are edited may do anything, so it may not be root.
void become_a_victim() {
  become_nobody();
  close(STDOUT_FILENO);
  close(STDERR_FILENO);
}

void tracing() {
  const bool edit = random_below(2) == 0;
  const pid_t child = spawn([&] {
    const Sum sum;
    if (edit) become_a_victim();
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    raise(SIGSTOP);
    handle(SIGALRM, [](int, siginfo_t*, void*) {});
    tick_every(5000);
    sum.check_forever();
  });
  int status = 0;
  for (int stops = 0; waitpid(child, &status, 0) == child && WIFSTOPPED(status); stops++) {
    user_regs_struct registers{};
    ptrace(PTRACE_GETREGS, child, 0, &registers);
    EXPECT_EQ(registers.cs & 3, 3);
    EXPECT_TRUE(edit || (registers.rip | registers.rsp) >> 63 == 0);
    if (edit && random_below(20) == 0) {
      const uint64_t where = 8 * random_below(offsetof(user_regs_struct, fs_base) / 8);
      ptrace(PTRACE_POKEUSER, child, where,
             hostile_value(ptrace(PTRACE_PEEKUSER, child, where, 0)));
    }
    const std::array requests = {PTRACE_CONT, PTRACE_SYSCALL, PTRACE_SINGLESTEP};
    ptrace(requests.at(random_below(requests.size())), child, 0, 0);
    if (stops == 200) kill(child, SIGKILL);
    // An edit may have ended the timer.
    if (edit) kill(child, SIGALRM);
  }
  EXPECT_TRUE(edit || status == SIGKILL) << status;
}

void forged_frames() {
  const pid_t child = spawn([] {
    static uint64_t twin;
    Sum sum;
    twin = sum.box().twin();
    become_a_victim();
    handle(SIGALRM, [](int, siginfo_t*, void* context) {
      greg_t* registers = registers_of(context);
      if (registers[REG_RIP] - twin >= PRIVBOX_SIZE || random_below(4) != 0) return;
      greg_t& edited = registers[random_below(REG_CSGSFS + 1)];
      edited = static_cast<greg_t>(hostile_value(edited));
    });
    tick_every(4000);
    for (;;) sum.check();
  });
  nap(1'000'000);
  kill(child, SIGKILL);
  finish(child);
}

void memory_pressure() {
  const auto child = [] {
    const uint64_t twin = 0x10000000;
    write_file(group + "/tight/cgroup.procs", "0");
    Result result = create(twin);
    Bytes image = make_image(PRIVBOX_CODE, Bytes(5 * 8192, 0xb8));
    auto* header = reinterpret_cast<privbox_image*>(image.data());
    for (; result.error == 0; header->start += header->code_size) {
      result = load(address(image.data()), image.size());
    }
    EXPECT_EQ(result.error, ENOMEM);
  };
  const int status = in_child(child);
  EXPECT_TRUE(status == 0 || status == SIGKILL) << status;
  sleep(5);
}

// Makes the nth allocation of the call fail. Returns whether there was an nth.
bool with_failing_allocation(int nth, const std::function<long()>& call) {
  const int file = open("/proc/thread-self/fail-nth", O_RDWR);
  const std::string number = std::to_string(nth);
  char left = 0;
  EXPECT_GT(write(file, number.data(), number.size()), 0);
  const long error = call();
  EXPECT_EQ(pread(file, &left, 1, 0), 1);
  EXPECT_EQ(write(file, "0", 1), 1);
  close(file);
  EXPECT_TRUE(error == 0 || error == ENOMEM) << error;
  return left == '0';
}

void failing_allocations() {
  const auto child = [] {
    with_failing_allocation(1 + static_cast<int>(random_below(16)),
                            [] { return create(0x10000000).error; });
    EXPECT_TRUE(control(ARCH_PRIVBOX_COUNTS, 8) == -EFAULT || create(0x10000000).error == 0);
  };
  EXPECT_EQ(in_child(child), 0);
  const auto loader = [] {
    Sum sum;
    const auto invoke = [] { return -Box::run(PRIVBOX_CODE, {.rbx = 1}).error; };
    with_failing_allocation(1, invoke);
    for (int nth = 1; with_failing_allocation(nth, [&] { return sum.extend().error; }); nth++) {
      sum.check();
    }
  };
  EXPECT_EQ(in_child(loader), 0);
  sleep(1);
}

void disturbances() {
  write_file(group + "/cgroup.freeze", "1");
  nap(100'000);
  write_file(group + "/cgroup.freeze", "0");
  nap(2'000'000);
  write_file("/sys/devices/system/cpu/cpu1/online", "0");
  nap(300'000);
  // This patches hot code. With a second CPU, QEMU 7.2 may keep the patch's int3 in its cache.
  if (std::filesystem::exists(debugfs + "sched/preempt")) {
    write_file(debugfs + "sched/preempt", random_below(2) == 0 ? "full" : "voluntary");
  }
  write_file("/sys/devices/system/cpu/cpu1/online", "1");
  nap(6'000'000);
}

long memory_stat(const std::string& name) {
  const std::string text = read_file(group + "/memory.stat");
  return std::stol(text.substr(text.find('\n' + name + ' ') + name.size() + 2));
}

void set_up_groups() {
  write_file("/sys/fs/cgroup/cgroup.subtree_control", "+memory");
  ASSERT_EQ(mkdir(group.c_str(), 0755), 0);
  write_file(group + "/cgroup.subtree_control", "+memory");
  for (const char* name : {"/roomy", "/tight"}) ASSERT_EQ(mkdir((group + name).c_str(), 0755), 0);
  write_file(group + "/tight/memory.max", "2M");
}

bool set_up_fault_injection() {
  if (!std::filesystem::exists(debugfs + "failslab")) return false;
  for (const char* knob :
       {"failslab/ignore-gfp-wait", "failslab/verbose", "fail_page_alloc/verbose",
        "fail_page_alloc/ignore-gfp-wait", "fail_page_alloc/min-order"}) {
    write_file(debugfs + knob, "0");
  }
  return true;
}

TEST(Stress, LeavesNoWrongResultAndNoKernelMemory) {
  const char* seconds = getenv("PRIVBOX_STRESS_SECONDS");
  const auto end = std::chrono::steady_clock::now() +
                   std::chrono::seconds(seconds != nullptr ? std::stoi(seconds) : 10);
  std::vector<std::pair<const char*, void (*)()>> scenarios = {
      {"loads_and_signals", loads_and_signals},
      {"fork_exec_and_exit", fork_exec_and_exit},
      {"tracing", tracing},
      {"forged_frames", forged_frames},
      {"memory_pressure", memory_pressure},
      {"disturbances", disturbances}};
  if (set_up_fault_injection()) scenarios.emplace_back("failing_allocations", failing_allocations);
  set_up_groups();

  std::vector<pid_t> workers;
  workers.reserve(scenarios.size());
  for (const auto& scenario : scenarios) {
    workers.push_back(spawn([&] {
      if (scenario.second != disturbances) write_file(group + "/roomy/cgroup.procs", "0");
      int rounds = 0;
      for (; std::chrono::steady_clock::now() < end && !HasFailure(); rounds++) scenario.second();
      std::cout << scenario.first << ": " << rounds << " rounds" << std::endl;
    }));
  }
  for (const pid_t worker : workers) {
    int status = 0;
    waitpid(worker, &status, 0);
    EXPECT_EQ(status, 0);
  }

  // The kernel's figures lag by up to a batch on each CPU. What is not slab is whole pages.
  sleep(5);
  constexpr long lag = 256 << 10;
  EXPECT_LE(memory_stat("vmalloc"), lag);
  EXPECT_LE(memory_stat("pagetables"), lag);
  EXPECT_LE(memory_stat("kernel") - memory_stat("slab"), lag);
  std::cout << "kernel memory left: " << memory_stat("kernel") << " bytes, " << memory_stat("slab")
            << " of it slab\n";
}

}  // namespace
}  // namespace harness
