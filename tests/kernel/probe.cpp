// SPDX-License-Identifier: MIT
// The guest's half of test_cost.py and of check.py's machine check.
//   kernel_probe trace   makes marked calls while the host logs every instruction
//   kernel_probe count   prints the instructions of each kind of call, under tools/vm --icount
//   kernel_probe spin    waits in ring 0 for SIGBUS, says where that found it, and
//                        in which ring it goes on after the handler
#include <asm/prctl.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <x86intrin.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <iostream>

#include "harness.hpp"

namespace {

using namespace asmjit::x86;  // register names
using harness::Box;
using harness::Code;

constexpr int rounds = 20;

void tell_the_host(const char* word) {
  std::string answer;
  std::cout << word << std::endl;
  std::getline(std::cin, answer);
}

int trace() {
  Box box;
  const uint32_t entry = box.add([](Code& c) {
    c.mov(ebx, 0x5eed0001);
    c.system_call(SYS_getppid);
    c.mov(ebx, 0x5eed0000);
  });
  tell_the_host("ready");
  for (int i = 0; i < rounds; i++) {
    if (Box::run(entry).r15 != harness::ring0_cs) return 1;
    asm volatile("mov $0x5eed0002, %%ebx; mov %0, %%eax; syscall; mov $0x5eed0000, %%ebx"
                 :
                 : "i"(SYS_getppid)
                 : "rax", "rbx", "rcx", "r11");
  }
  tell_the_host("done");
  return 0;
}

// The least is the round that no interrupt met.
template <typename Work>
uint64_t instructions_of(Work work) {
  const auto least = [](auto measured) {
    uint64_t best = UINT64_MAX;
    for (int i = 0; i < rounds; i++) {
      const uint64_t before = __rdtsc();
      measured();
      best = std::min<uint64_t>(best, __rdtsc() - before);
    }
    return best;
  };
  return least(work) - least([] {});
}

template <int number = SYS_getppid>
uint64_t plain_call() {
  return instructions_of([] {
    asm volatile("mov %0, %%eax; syscall" : : "i"(number) : "rax", "rcx", "r11");
  });
}

void count_boxed() {
  Box box;
  const uint32_t empty = box.add([](Code&) {});
  const uint32_t call = box.add([](Code& c) { c.system_call(SYS_getppid); });
  const uint32_t full = box.add([](Code& c) { c.system_call(SYS_getuid); });
  const uint64_t round_trip = instructions_of([&] { (void)Box::run(empty); });
  const uint64_t in_twin = instructions_of([&] { (void)box.run_in_twin(empty); });
  std::cout << "gate " << instructions_of([&] { (void)Box::run(call); }) - round_trip << '\n';
  std::cout << "getuid_gate " << instructions_of([&] { (void)Box::run(full); }) - round_trip
            << "\ngetuid_plain " << plain_call<SYS_getuid>() << '\n';
  std::cout << "invoke_and_leave " << round_trip - in_twin << '\n';
}

// Reading an argument keeps a filter out of seccomp's cache.
void allow_all_after_reading(uint32_t offset) {
  std::array<sock_filter, 2> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) _exit(1);
}

template <typename Work>
void in_child(Work work) {
  std::cout.flush();
  if (fork() == 0) {
    work();
    std::cout.flush();
    _exit(0);
  }
  wait(nullptr);
}

void count_watched(const char* watcher) {
  Box box;
  const uint32_t empty = box.add([](Code&) {});
  const uint32_t call = box.add([](Code& c) { c.system_call(SYS_getppid); });
  const uint64_t round_trip = instructions_of([&] { (void)Box::run(empty); });
  std::cout << watcher << "_gate " << instructions_of([&] { (void)Box::run(call); }) - round_trip
            << '\n'
            << watcher << "_plain " << plain_call() << '\n';
}

void count_under_filter(const char* watcher, uint32_t offset) {
  in_child([&] {
    allow_all_after_reading(offset);
    count_watched(watcher);
  });
}

int count() {
  std::cout << "thousand_nops " << instructions_of([] { asm volatile(".rept 1000; nop; .endr"); })
            << "\nplain " << plain_call() << '\n';
  uint64_t base = 0;
  std::cout << "arch_prctl "
            << instructions_of([&] { syscall(SYS_arch_prctl, ARCH_GET_FS, &base); }) << '\n';
  // The handler's sigreturn goes back by IRET, where the patch has a hook.
  signal(SIGUSR1, [](int) {});
  const pid_t self = getpid();
  std::cout << "signal " << instructions_of([&] { kill(self, SIGUSR1); }) << '\n';
  in_child([] {
    allow_all_after_reading(offsetof(seccomp_data, args));
    std::cout << "filtered " << plain_call() << '\n';
  });
  if (harness::control(ARCH_PRIVBOX_VERSION, 0) <= 0) return 0;
  in_child(count_boxed);
  count_under_filter("allowed", offsetof(seccomp_data, nr));
  count_under_filter("inspected", offsetof(seccomp_data, args));
  // Last, since each new task is audited from now on.
  harness::set_audit(socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT), true, 0);
  in_child([] { count_watched("audited"); });
  count_under_filter("allowed_and_audited", offsetof(seccomp_data, nr));
  return 0;
}

int spin() {
  static volatile uint32_t handled = 0;
  static uint64_t twin = 0;
  Box box;
  twin = box.twin();
  struct sigaction action {};
  action.sa_flags = SA_SIGINFO;
  action.sa_sigaction = [](int, siginfo_t*, void* context) {
    const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
    std::cout << "SIGBUS " << (registers[REG_RIP] - twin < PRIVBOX_SIZE ? "in" : "outside")
              << " the twin, cs " << registers[REG_R15] << std::flush;
    handled = 1;
  };
  sigaction(SIGBUS, &action, nullptr);
  const uint32_t entry = box.add([](Code& c) {
    c.read_cs(r15);
    c.spin_until(&handled);
  });
  std::cout << "ready" << std::endl;
  const uint64_t cs = Box::run(entry).r15;
  std::cout << ", then cs " << cs << std::endl;
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view mode = argc == 2 ? argv[1] : "";
  if (mode == "trace") return trace();
  if (mode == "count") return count();
  if (mode == "spin") return spin();
  std::cerr << "usage: kernel_probe trace|count|spin\n";
  return 2;
}
