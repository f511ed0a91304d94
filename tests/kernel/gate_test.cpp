// SPDX-License-Identifier: MIT
// System calls through the gate, and those who watch them.
#include <linux/audit.h>
#include <linux/hw_breakpoint.h>
#include <linux/netlink.h>
#include <linux/perf_event.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/user.h>

#include <array>
#include <atomic>
#include <thread>
#include <utility>

#include "../../base/host.hpp"
#include "box_test.hpp"

namespace harness {
namespace {

Writer calling(uint32_t number, const std::array<uint64_t, 6>& arguments = {}) {
  return [=](Code& c) {
    const std::array<Gp, 6> registers = {rdi, rsi, rdx, rcx, r8, r11};
    for (size_t i = 0; i < registers.size(); i++) c.mov(registers.at(i), arguments.at(i));
    c.read_cs(r14);
    c.system_call(number);
  };
}

// The call was made from ring 0, and the thread went on in the twin's door.
bool fell_to_the_twin(const Exit& exit) { return exit.r14 == ring0_cs && exit.r15 == 0; }

BOX_TEST(Gate, PassesSixArguments) {
  const int file = memfd_create("pages", 0);
  ASSERT_EQ(pwrite(file, "x", 1, 0x3000), 1);
  const Exit exit = Box().run(calling(SYS_mmap, {0x50000000, 1, PROT_READ, MAP_SHARED | MAP_FIXED,
                                                 static_cast<uint64_t>(file), 0x3000}));
  ASSERT_EQ(exit.rax, 0x50000000);
  EXPECT_EQ(*reinterpret_cast<char*>(exit.rax), 'x');
  EXPECT_EQ(exit.r15, ring0_cs);
}

// getppid is a quick call, and getpgrp a full one.
BOX_TEST(Gate, KeepsRegistersAndFlags) {
  const Registers in{
      .rbx = 3, .rbp = 5, .r9 = 9, .r10 = 10, .r12 = 12, .r13 = 13, .flags = 0xad7 | flag_df};
  Box box;
  for (const uint32_t number : {SYS_getppid, SYS_getpgrp}) {
    const Exit exit = box.run(calling(number, {21, 22, 23, 24, 25, 26}), in);
    EXPECT_EQ(exit.rax, syscall(number));
    EXPECT_EQ(exit.r11, in.flags);
    for (const auto field :
         {&Exit::rbx, &Exit::rbp, &Exit::r9, &Exit::r10, &Exit::r12, &Exit::r13, &Exit::flags}) {
      EXPECT_EQ(exit.*field, in.*field);
    }
    EXPECT_EQ((std::array{exit.rdi, exit.rsi, exit.rdx, exit.r8}),
              (std::array{21UL, 22UL, 23UL, 25UL}));
    EXPECT_EQ(exit.r15, ring0_cs);
  }
}

BOX_TEST(Gate, AQuickCallThatEndsInASignalShowsTheWholeFrame) {
  static std::array<greg_t, NGREG> seen;
  handle(SIGPIPE, [](int, siginfo_t*, void* context) {
    std::copy_n(registers_of(context), NGREG, seen.begin());
  });
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  close(ends[0]);
  Box box;
  const uint32_t entry = box.add([&](Code& c) {
    for (const Gp& callee_saved : {rbx, rbp, r12, r13}) c.mov(callee_saved, callee_saved.id());
    c.stc();
    calling(SYS_write, {static_cast<uint64_t>(ends[1]), address(""), 1, 24, 25, 26})(c);
  });
  EXPECT_TRUE(fell_to_the_twin(Box::run(entry)));
  auto boxed = seen;
  (void)box.run_in_twin(entry);
  boxed[REG_R14] = ring3_cs;
  // The twin's call left its return address on the stack.
  boxed[REG_RSP] -= 8;
  EXPECT_EQ(boxed, seen);
  EXPECT_EQ(boxed[REG_RAX], -EPIPE);
}

BOX_TEST(Gate, GrantsNoPrivilege) {
  Box box;
  const uint64_t table = box.run([](Code& c) { c.dispatch(); }).r11;
  become_nobody();
  EXPECT_EQ(box.run(calling(SYS_setuid, {0})).rax, -EPERM);
  EXPECT_EQ(box.run(calling(SYS_uname, {table})).rax, -EFAULT);
  for (const uint32_t number : {1000U, 0x40000027U, 0x80000000U, -1U}) {
    const Exit exit = box.run(calling(number));
    EXPECT_EQ(exit.rax, -ENOSYS) << number;
    EXPECT_EQ(exit.r15, ring0_cs);
  }
}

class BlockedRead {
 public:
  BlockedRead() {
    EXPECT_EQ(pipe(ends_.data()), 0);
    const uint32_t entry =
        box_.add(calling(SYS_read, {static_cast<uint64_t>(ends_[0]), address(&byte_), 1}));
    reader_ = std::thread([this, entry] {
      task_ = gettid();
      exit_ = Box::run(entry);
    });
    wait_until([] { return counts().gate_calls == 1; });
    wait_until_asleep(task_);
  }

  void interrupt(int flags) {
    static std::atomic<bool> handled;
    handle(
        SIGUSR1, [](int, siginfo_t*, void*) { handled = true; }, flags);
    tgkill(getpid(), task_, SIGUSR1);
    wait_until([] { return handled.load(); });
  }

  Exit wake() {
    EXPECT_EQ(write(ends_[1], "k", 1), 1);
    reader_.join();
    return exit_;
  }

  [[nodiscard]] char byte() const { return byte_; }

 private:
  Box box_;
  std::array<int, 2> ends_{};
  char byte_ = 0;
  std::atomic<pid_t> task_ = 0;
  Exit exit_;
  std::thread reader_;
};

BOX_TEST(Gate, ABlockedReadWakes) {
  BlockedRead read;
  const Exit exit = read.wake();
  EXPECT_EQ(exit.rax, 1);
  EXPECT_EQ(read.byte(), 'k');
  EXPECT_EQ(exit.r15, ring0_cs);
}

BOX_TEST(Gate, ASignalInterruptsARead) {
  BlockedRead read;
  read.interrupt(0);
  const Exit exit = read.wake();
  EXPECT_EQ(exit.rax, -EINTR);
  EXPECT_TRUE(fell_to_the_twin(exit));
}

BOX_TEST(Gate, ASignalRestartsARead) {
  BlockedRead read;
  read.interrupt(SA_RESTART);
  const Exit exit = read.wake();
  EXPECT_EQ(exit.rax, 1);
  EXPECT_EQ(read.byte(), 'k');
  EXPECT_TRUE(fell_to_the_twin(exit));
}

BOX_TEST(Gate, ForksAChildThatHasOnlyTheTwin) {
  const Exit exit = Box().run(calling(SYS_fork));
  if (exit.rax == 0)
    _exit(fell_to_the_twin(exit) && Box::run(PRIVBOX_CODE).error == -ENOENT ? 0 : 1);
  EXPECT_EQ(exit.r15, ring0_cs);
  EXPECT_EQ(finish(static_cast<pid_t>(exit.rax)), 0);
}

BOX_TEST(Gate, ClonesAChildThatSharesTheBox) {
  for (const uint32_t number : {SYS_vfork, SYS_clone}) {
    const auto parent = [&] {
      const Exit exit = Box().run([&](Code& c) {
        const asmjit::Label done = c.newLabel();
        calling(number, {CLONE_VM | SIGCHLD})(c);
        c.jmp(done);
        c.slot(PRIVBOX_EMPTY_SLOT, c.entry());
        c.read_cs(rdi);
        c.system_call(SYS_exit);
        c.bind(done);
      });
      EXPECT_EQ(exit.r15, ring0_cs);
      EXPECT_EQ(WEXITSTATUS(finish(static_cast<pid_t>(exit.rax))), ring3_cs);
    };
    EXPECT_EQ(in_child(parent), 0);
  }
}

BOX_TEST(Gate, ExecsAndExits) {
  static const std::array<const char*, 4> shell = {"/bin/sh", "-c", "exit 7", nullptr};
  const auto status_after = [](const Writer& write) { return in_child([&] { Box().run(write); }); };
  EXPECT_EQ(status_after(calling(SYS_execve, {address(shell[0]), address(&shell)})), 7 << 8);
  EXPECT_EQ(status_after(calling(SYS_exit_group, {9})), 9 << 8);
  EXPECT_EQ(status_after(calling(SYS_exit, {5})), 5 << 8);
  const Exit failed = Box().run(calling(SYS_execve, {address("/missing"), address(&shell)}));
  EXPECT_EQ(failed.rax, -ENOENT);
  EXPECT_EQ(failed.r15, ring0_cs);
}

BOX_TEST(Gate, SigreturnGoesWhereItsFrameSaysInRing3) {
  Box box;
  const uint32_t target = box.add(nothing);
  const uint32_t entry = box.add(calling(SYS_rt_sigreturn));
  // The frame lies at the twin's rsp. Its first word, the flags, is the harness's floor.
  const uint64_t stack = Box::run(target).rsp;
  auto* frame = reinterpret_cast<ucontext_t*>(stack);
  frame->uc_stack.ss_flags = SS_DISABLE;
  greg_t* registers = frame->uc_mcontext.gregs;
  registers[REG_RIP] = static_cast<greg_t>(box.twin()) + target;
  registers[REG_RBX] = 77;
  registers[REG_CSGSFS] = ring3_cs | 0x2bL << 48;
  const Exit exit = Box::run(entry);
  EXPECT_EQ(exit.rbx, 77);
  EXPECT_EQ(exit.r15, ring3_cs);
  EXPECT_EQ(counts().gate_calls, 1);
}

BOX_TEST(Gate, RefusesAnInvoke) {
  const Exit exit = Box().run(calling(SYS_arch_prctl, {ARCH_PRIVBOX_INVOKE, PRIVBOX_CODE}));
  EXPECT_EQ(exit.rax, -EBUSY);
  EXPECT_EQ(exit.r15, ring0_cs);
}

void filter_getppid(uint32_t action, uint32_t flags = 0) {
  install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                  BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getppid, 0, 1), BPF_STMT(BPF_RET, action),
                  BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)},
                 flags);
}

BOX_TEST(Seccomp, DeniesTrapsAndKills) {
  static int trapped;
  Box box;
  const uint32_t entry = box.add(calling(SYS_getppid));
  filter_getppid(SECCOMP_RET_ERRNO | EDOM);
  const Exit denied = Box::run(entry);
  EXPECT_EQ(denied.rax, -EDOM);
  EXPECT_EQ(denied.r15, ring0_cs);
  handle(SIGSYS, [](int, siginfo_t* info, void*) { trapped = info->si_syscall; });
  filter_getppid(SECCOMP_RET_TRAP);
  EXPECT_TRUE(fell_to_the_twin(Box::run(entry)));
  EXPECT_EQ(trapped, SYS_getppid);
  filter_getppid(SECCOMP_RET_KILL_PROCESS);
  EXPECT_EQ(WTERMSIG(in_child([] { Box().run(calling(SYS_getppid)); })), SIGSYS);
}

long own_figure(const std::string& name) {
  const std::string text = read_file("/proc/thread-self/privbox");
  return std::stol(text.substr(text.find('\n' + name + ": ") + name.size() + 3));
}

// What mode auto, doctor and profile learn of this thread.
privbox::base::Host as_priced() {
  return privbox::base::HostProbe{.null_call = SYS_getpid}.measure();
}

// "quick 0" or "full -1": the way that the entry's call took from ring 0, and its result.
std::string call_of(uint32_t entry) {
  const long before = own_figure("full_calls");
  const Exit exit = Box::run(entry);
  EXPECT_EQ(exit.r15, ring0_cs);
  return (own_figure("full_calls") == before ? "quick " : "full ") +
         std::to_string(static_cast<long>(exit.rax));
}
std::string quick(long result) { return "quick " + std::to_string(result); }
std::string full(long result) { return "full " + std::to_string(result); }

BOX_TEST(Seccomp, ACallThatEveryFilterAlwaysAllowsStaysQuick) {
  Box box;
  const uint32_t parent = box.add(calling(SYS_getppid));
  const uint32_t self = box.add(calling(SYS_getpid));
  filter_getppid(SECCOMP_RET_ALLOW);
  EXPECT_EQ(call_of(parent), quick(getppid()));
  EXPECT_EQ(call_of(box.add(calling(SYS_getpgrp))), full(getpgrp()));
  for (const uint32_t newest : {SECCOMP_RET_ERRNO | EDOM, SECCOMP_RET_ALLOW}) {
    filter_getppid(newest);
    EXPECT_EQ(call_of(parent), full(-EDOM));
    EXPECT_EQ(call_of(self), quick(getpid()));
    EXPECT_FALSE(as_priced().full_calls);
  }
}

BOX_TEST(Seccomp, ARuleOnArgumentsSeesEachCall) {
  Box box;
  install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                  BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 0, 3),
                  BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                  BPF_JUMP(BPF_JMP | BPF_JEQ, 777, 0, 1),
                  BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EDOM),
                  BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)});
  EXPECT_EQ(call_of(box.add(calling(SYS_write, {776}))), full(-EBADF));
  EXPECT_EQ(call_of(box.add(calling(SYS_write, {777}))), full(-EDOM));
  EXPECT_EQ(call_of(box.add(calling(SYS_read, {777}))), quick(-EBADF));
  EXPECT_TRUE(as_priced().full_calls);
}

BOX_TEST(Seccomp, AFilterFromAnotherThreadBindsTheNextCall) {
  static volatile uint32_t has_called;
  static volatile uint32_t is_bound;
  const auto between_two_calls = [](bool had_a_filter) {
    if (had_a_filter) filter_getppid(SECCOMP_RET_ALLOW);
    Box box;
    const uint32_t entry = box.add([](Code& c) {
      c.system_call(SYS_getppid);
      c.store(&has_called, 1);
      c.spin_until(&is_bound);
      c.system_call(SYS_getppid);
    });
    const std::jthread caller([&] {
      EXPECT_EQ(call_of(entry), full(-EDOM));
      EXPECT_EQ(own_figure("full_calls"), 1);
    });
    wait_until([] { return has_called != 0; });
    filter_getppid(SECCOMP_RET_ERRNO | EDOM, SECCOMP_FILTER_FLAG_TSYNC);
    is_bound = 1;
  };
  EXPECT_EQ(in_child([&] { between_two_calls(false); }), 0);
  EXPECT_EQ(in_child([&] { between_two_calls(true); }), 0);
}

BOX_TEST(Seccomp, StrictModeKills) {
  const auto strict = [] {
    Box box;
    const uint32_t entry = box.add([](Code& c) {
      calling(SYS_prctl, {PR_SET_SECCOMP, SECCOMP_MODE_STRICT})(c);
      calling(SYS_getppid)(c);
    });
    // Strict mode bans rdtsc, so the thread goes on here, in the twin.
    box.add([](Code& c) {
      c.slot(PRIVBOX_EMPTY_SLOT, c.entry());
      c.system_call(SYS_getppid);
    });
    (void)Box::run(entry);
    syscall(SYS_exit, 0);
  };
  EXPECT_EQ(in_child(strict), SIGKILL);
}

BOX_TEST(Seccomp, SeesAnAddressThatTheCallerDidNotChoose) {
  Box box;
  const uint32_t entry = box.add(calling(SYS_getppid));
  install_filter(
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, instruction_pointer) + 4),
       BPF_JUMP(BPF_JMP | BPF_JSET, 0x80000000, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EDOM),
       BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)});
  EXPECT_EQ(Box::run(entry).rax, -EDOM);
  EXPECT_EQ(box.run_in_twin(entry).rax, getppid());
}

BOX_TEST(UserDispatch, KeepsTheThreadInTheTwin) {
  static char selector = SYSCALL_DISPATCH_FILTER_ALLOW;
  Box box;
  EXPECT_TRUE(fell_to_the_twin(box.run(calling(
      SYS_prctl, {PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_ON, 0, 0, address(&selector)}))));
  EXPECT_EQ(box.run(nothing).r15, ring3_cs);
  ASSERT_EQ(prctl(PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_OFF, 0, 0, 0), 0);
  EXPECT_EQ(box.run(nothing).r15, ring0_cs);
}

// Runs a boxed getppid under ptrace, and hands over the tracee as it leaves that call.
Exit trace_getppid(const std::function<void(pid_t, user_regs_struct&)>& at_exit) {
  auto* exit = shared<Exit>();
  const pid_t child = spawn([&] {
    Box box;
    const uint32_t entry = box.add(calling(SYS_getppid, {1, 2, 3, 4, 5, 6}));
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    raise(SIGSTOP);
    *exit = Box::run(entry, {.r9 = 99});
  });
  user_regs_struct registers{};
  int status = 0;
  for (int stops = 0; stops < 2 && waitpid(child, &status, 0) == child && WIFSTOPPED(status);) {
    ptrace(PTRACE_GETREGS, child, 0, &registers);
    if (registers.orig_rax == SYS_getppid) stops++;
    if (stops < 2) ptrace(PTRACE_SYSCALL, child, 0, 0);
  }
  EXPECT_EQ(registers.orig_rax, SYS_getppid);
  at_exit(child, registers);
  ptrace(PTRACE_SETREGS, child, 0, &registers);
  ptrace(PTRACE_DETACH, child, 0, 0);
  EXPECT_EQ(finish(child), 0);
  return *exit;
}

BOX_TEST(Ptrace, SeesASystemCallAndTheThreadStaysInTheBox) {
  const Exit exit = trace_getppid([](pid_t, user_regs_struct& r) {
    EXPECT_EQ(r.rax, getpid());
    EXPECT_EQ((std::array{r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9}),
              (std::array{1ULL, 2ULL, 3ULL, 4ULL, 5ULL, 6ULL}));
    EXPECT_EQ(r.cs, ring3_cs);
    EXPECT_EQ(r.rip % PRIVBOX_PAGE, PRIVBOX_GATE_DONE % PRIVBOX_PAGE);
    EXPECT_EQ(r.rcx, r.rip);
    EXPECT_EQ(r.r11, r.eflags);
    r.rax = 1234;
    r.rbx = 5678;
    r.r9 = -1;
    r.r10 = -1;
  });
  EXPECT_EQ(exit.r15, ring0_cs);
  EXPECT_EQ(exit.rax, 1234);
  EXPECT_EQ(exit.rbx, 5678);
  EXPECT_EQ(exit.r9, 99);
  EXPECT_LT(exit.r10, 1UL << 63);
}

BOX_TEST(Ptrace, SeesACallThatAFilterAlwaysAllows) {
  filter_getppid(SECCOMP_RET_ALLOW);
  EXPECT_EQ(trace_getppid([](pid_t, user_regs_struct& r) { r.rax = 1234; }).rax, 1234);
}

BOX_TEST(Ptrace, EditsOfControlStateSendTheThreadToTheTwin) {
  EXPECT_TRUE(fell_to_the_twin(trace_getppid(
      [](pid_t, user_regs_struct& r) { r.rcx = r.rip += PRIVBOX_LEAVE - PRIVBOX_GATE_DONE; })));
  EXPECT_TRUE(fell_to_the_twin(
      trace_getppid([](pid_t, user_regs_struct& r) { r.r11 = r.eflags |= flag_nt; })));
  EXPECT_TRUE(fell_to_the_twin(
      trace_getppid([](pid_t, user_regs_struct& r) { r.r11 = r.eflags |= flag_ac; })));
}

BOX_TEST(Ptrace, AttachesToAThreadAsleepInAQuickCall) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = spawn([&] {
    char byte = 0;
    const Exit exit = Box().run([&](Code& c) {
      c.mov(r12d, 1212);
      calling(SYS_read, {static_cast<uint64_t>(ends[0]), address(&byte), 1})(c);
    });
    EXPECT_EQ(exit.rax, 1);
  });
  const std::string counters = "/proc/" + std::to_string(child) + "/privbox";
  wait_until([&] { return read_file(counters).starts_with("gate_calls: 1"); });
  wait_until_asleep(child);
  ASSERT_EQ(ptrace(PTRACE_ATTACH, child, 0, 0), 0);
  waitpid(child, nullptr, 0);
  user_regs_struct registers{};
  ptrace(PTRACE_GETREGS, child, 0, &registers);
  EXPECT_EQ(registers.orig_rax, SYS_read);
  EXPECT_EQ(registers.r12, 1212);
  EXPECT_EQ(registers.rip % PRIVBOX_PAGE, PRIVBOX_GATE_DONE % PRIVBOX_PAGE);
  ptrace(PTRACE_DETACH, child, 0, 0);
  ASSERT_EQ(write(ends[1], "k", 1), 1);
  EXPECT_EQ(finish(child), 0);
}

BOX_TEST(Ptrace, ADebuggersStopSendsTheThreadToTheTwinUntilItsNextInvoke) {
  const pid_t child = spawn([] {
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    Box box;
    const uint64_t self = getpid();
    EXPECT_TRUE(fell_to_the_twin(box.run(calling(SYS_kill, {self, SIGSTOP}))));
    EXPECT_EQ(box.run(calling(SYS_getuid, {})).r15, ring0_cs);
  });
  waitpid(child, nullptr, 0);
  ptrace(PTRACE_CONT, child, 0, 0);
  EXPECT_EQ(finish(child), 0);
}

BOX_TEST(Ptrace, AnEventIsADebuggersStopWhateverItsMessage) {
  constexpr uint32_t message_of_a_system_call = 1;
  const pid_t child = spawn([] {
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    raise(SIGSTOP);
    install_filter({BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getppid, 0, 1),
                    BPF_STMT(BPF_RET, SECCOMP_RET_TRACE | message_of_a_system_call),
                    BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)});
    EXPECT_TRUE(fell_to_the_twin(Box().run(calling(SYS_getppid, {}))));
  });
  int status = 0;
  waitpid(child, &status, 0);
  ptrace(PTRACE_SETOPTIONS, child, 0, PTRACE_O_TRACESECCOMP);
  ptrace(PTRACE_CONT, child, 0, 0);
  waitpid(child, &status, 0);
  EXPECT_EQ(status >> 16, PTRACE_EVENT_SECCOMP);
  ptrace(PTRACE_CONT, child, 0, 0);
  EXPECT_EQ(finish(child), 0);
}

BOX_TEST(Ptrace, SingleStepsInTheTwin) {
  EXPECT_TRUE(fell_to_the_twin(trace_getppid([](pid_t child, user_regs_struct& r) {
    const uint64_t before = r.rip;
    int status = 0;
    ptrace(PTRACE_SINGLESTEP, child, 0, 0);
    waitpid(child, &status, 0);
    ptrace(PTRACE_GETREGS, child, 0, &r);
    EXPECT_EQ(WSTOPSIG(status), SIGTRAP);
    EXPECT_LT(r.rip - before, 16);
  })));
}

BOX_TEST(Perf, AWatchpointSeesTheTwin) {
  static volatile uint32_t watched;
  Box box;
  const uint32_t entry = box.add([](Code& c) { c.store(&watched, 1); });
  perf_event_attr attributes{};
  attributes.type = PERF_TYPE_BREAKPOINT;
  attributes.size = sizeof attributes;
  attributes.bp_type = HW_BREAKPOINT_W;
  attributes.bp_addr = address(&watched);
  attributes.bp_len = HW_BREAKPOINT_LEN_4;
  attributes.exclude_kernel = 1;
  const auto event = static_cast<int>(syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0));
  EXPECT_EQ(Box::run(entry).r15, ring3_cs);
  uint64_t hits = 0;
  ASSERT_EQ(read(event, &hits, sizeof hits), sizeof hits);
  EXPECT_EQ(hits, 1);
  close(event);
  EXPECT_EQ(Box::run(entry).r15, ring0_cs);
}

BOX_TEST(Perf, ClockSamplesNameTheTwin) {
  Box box;
  perf_event_attr attributes{};
  attributes.type = PERF_TYPE_SOFTWARE;
  attributes.size = sizeof attributes;
  attributes.config = PERF_COUNT_SW_TASK_CLOCK;
  attributes.sample_period = 4'000'000;
  attributes.sample_type = PERF_SAMPLE_IP;
  attributes.exclude_kernel = 1;
  const auto event = static_cast<int>(syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0));
  constexpr size_t page = PRIVBOX_PAGE;
  void* buffer = mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_SHARED, event, 0);
  ASSERT_NE(buffer, MAP_FAILED);
  auto* control_page = static_cast<perf_event_mmap_page*>(buffer);
  const Exit exit = box.run([&](Code& c) {
    const asmjit::Label again = c.newLabel();
    c.bind(again);
    c.constant(rax, address(&control_page->data_head));
    c.cmp(qword_ptr(rax), 1024);
    c.jb(again);
  });
  EXPECT_EQ(exit.r15, ring0_cs);
  const uint64_t* words = static_cast<uint64_t*>(buffer) + page / 8;
  EXPECT_GT(std::count_if(words, words + 128,
                          [&](uint64_t ip) { return ip - box.twin() - PRIVBOX_CODE < page; }),
            20);
}

void expect_a_trace_of_close() {
  const std::string tracing = "/sys/kernel/tracing/";
  Box box;
  const uint32_t entry = box.add(calling(SYS_close, {0x1a5}));
  write_file(tracing + "trace", "\n");
  write_file(tracing + "set_event", "syscalls:sys_enter_close syscalls:sys_exit_close\n");
  EXPECT_EQ(call_of(entry), full(-EBADF));
  EXPECT_TRUE(as_priced().full_calls);
  write_file(tracing + "set_event", "\n");
  const std::string trace = read_file(tracing + "trace");
  // Linux 7.2 writes 0x before it.
  EXPECT_TRUE(trace.find("sys_close(fd: 1a5)") != std::string::npos ||
              trace.find("sys_close(fd: 0x1a5)") != std::string::npos)
      << trace;
  EXPECT_NE(trace.find("sys_close -> 0xfffffffffffffff7"), std::string::npos) << trace;
}

BOX_TEST(Tracepoints, SeeEntryAndExit) { expect_a_trace_of_close(); }

BOX_TEST(Tracepoints, SeeACallThatAFilterAlwaysAllows) {
  filter_getppid(SECCOMP_RET_ALLOW);
  expect_a_trace_of_close();
}

// Turns audit on for the children that come after it, and takes the records as auditd would.
class Auditor {
 public:
  Auditor() {
    const timeval patience{120, 0};
    setsockopt(link_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    set_audit(link_, true, getpid());
  }
  Auditor(const Auditor&) = delete;
  Auditor& operator=(const Auditor&) = delete;
  ~Auditor() {
    unwatch_all();
    set_audit(link_, false, 0);
  }

  void watch(uint32_t number) {
    change_rule(AUDIT_ADD_RULE, number);
    watched_.push_back(number);
  }
  void unwatch_all() {
    for (const uint32_t number : std::exchange(watched_, {})) change_rule(AUDIT_DEL_RULE, number);
  }

  // Passes over records until one has `part`, and expects `wanted` in that one.
  void expect_next(const std::string& part, const std::string& wanted) const {
    std::string record;
    while (record.find(part) == std::string::npos) {
      record.assign(9000, 0);
      const ssize_t size = recv(link_, record.data(), record.size(), 0);
      ASSERT_GT(size, NLMSG_HDRLEN) << "no record has " << part;
      record = record.substr(NLMSG_HDRLEN, size - NLMSG_HDRLEN);
    }
    EXPECT_NE(record.find(wanted), std::string::npos) << record;
  }

 private:
  void change_rule(uint16_t change, uint32_t number) const {
    audit_rule_data rule{};
    rule.flags = AUDIT_FILTER_EXIT;
    rule.action = AUDIT_ALWAYS;
    rule.mask[AUDIT_WORD(number)] = 1U << (number % 32);
    const Bytes message = audit_message(change, &rule, sizeof rule);
    ASSERT_EQ(send(link_, message.data(), message.size(), 0), message.size());
  }

  int link_ = socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT);
  std::vector<uint32_t> watched_;
};

BOX_TEST(Audit, RecordsQuickAndFullCalls) {
  Auditor auditor;
  auditor.watch(SYS_getppid);
  auditor.watch(SYS_getpgrp);
  const auto child = [] {
    Box box;
    EXPECT_EQ(call_of(box.add(calling(SYS_getppid, {1, 2, 3, 0xa4}))), quick(getppid()));
    EXPECT_EQ(call_of(box.add(calling(SYS_getpgrp, {5, 6, 7, 0xa8}))), full(getpgrp()));
  };
  EXPECT_EQ(in_child(child), 0);
  const auto ended = [](pid_t result) { return "success=yes exit=" + std::to_string(result); };
  auditor.expect_next("a0=1 a1=2 a2=3 a3=a4", "arch=c000003e syscall=110 " + ended(getpid()));
  auditor.expect_next("a0=5 a1=6 a2=7 a3=a8", "arch=c000003e syscall=111 " + ended(getpgrp()));
}

BOX_TEST(Audit, ARuleThatComesLaterSeesTheNextCall) {
  Auditor auditor;
  const auto child = [&] {
    filter_getppid(SECCOMP_RET_ALLOW);
    Box box;
    EXPECT_TRUE(as_priced().audited);
    EXPECT_FALSE(as_priced().full_calls);
    EXPECT_EQ(call_of(box.add(calling(SYS_lseek, {777}))), quick(-EBADF));
    auditor.watch(SYS_lseek);
    EXPECT_EQ(call_of(box.add(calling(SYS_lseek, {0x778}))), quick(-EBADF));
    auditor.unwatch_all();
  };
  EXPECT_EQ(in_child(child), 0);
  auditor.expect_next(" syscall=8 ", "success=no exit=-9 a0=778 ");
}

// As a security module's denial does, a change of audit's settings logs from inside the call.
BOX_TEST(Audit, WithNoRuleRecordsACallThatLogs) {
  const Auditor auditor;
  audit_status no_limit{};
  no_limit.mask = AUDIT_STATUS_RATE_LIMIT;
  const Bytes message = audit_message(AUDIT_SET, &no_limit, sizeof no_limit);
  const auto child = [&] {
    ASSERT_EQ(dup2(socket(AF_NETLINK, SOCK_RAW, NETLINK_AUDIT), 0x77), 0x77);
    EXPECT_EQ(
        call_of(Box().add(calling(SYS_write, {0x77, address(message.data()), message.size()}))),
        quick(std::ssize(message)));
  };
  EXPECT_EQ(in_child(child), 0);
  auditor.expect_next(" a0=77 ", "syscall=1 success=yes");
}

BOX_TEST(Audit, RecordsAQuickCallThatEndsInASignalOnce) {
  Auditor auditor;
  auditor.watch(SYS_writev);
  const auto child = [] {
    handle(SIGPIPE, [](int, siginfo_t*, void*) {});
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    close(ends[0]);
    const iovec part{ends.data(), 1};
    Box box;
    EXPECT_TRUE(fell_to_the_twin(
        box.run(calling(SYS_writev, {static_cast<uint64_t>(ends[1]), address(&part), 1}))));
    EXPECT_EQ(call_of(box.add(calling(SYS_writev, {777}))), quick(-EBADF));
    EXPECT_EQ(own_figure("full_calls"), 0);
  };
  EXPECT_EQ(in_child(child), 0);
  auditor.expect_next(" syscall=20 ", "success=no exit=-32 ");
  auditor.expect_next(" syscall=20 ", "success=no exit=-9 ");
}

BOX_TEST(Audit, RecordsACallThatAFilterAllowsAndLogs) {
  const Auditor auditor;
  const pid_t parent = getpid();
  const auto child = [&] {
    filter_getppid(SECCOMP_RET_LOG);
    EXPECT_EQ(call_of(Box().add(calling(SYS_getppid))), full(parent));
  };
  EXPECT_EQ(in_child(child), 0);
  auditor.expect_next("code=0x7ffc0000", "syscall=110");
}

}  // namespace
}  // namespace harness
