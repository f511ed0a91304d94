// SPDX-License-Identifier: MIT
// Ways to a thread's registers. Each shows a secret that ring 3 holds, and not one in a privcall.
#include <elf.h>
#include <linux/hw_breakpoint.h>
#include <linux/perf_event.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/user.h>

#include <thread>

#include "support.hpp"

namespace vault_test {
namespace {

using Holder = void (*)(Flags*);

void ordinary_holder(Flags* flags) { hold_in_ring3(flags, secret_complement); }
void vault_holder(Flags* flags) { EXPECT_EQ(ask(Call::hold, address(flags)), 1); }

// A child with the secret in its registers.
struct Subject {
  explicit Subject(Holder hold) : flags(shared<Flags>()), pid(spawn([&] { hold(flags); })) {
    wait_until([&] { return flags->inside != 0; });
  }
  void release() const {
    flags->release = 1;
    EXPECT_EQ(finish(pid), 0);
  }
  void interrupt() const {
    EXPECT_EQ(ptrace(PTRACE_SEIZE, pid, 0, 0), 0);
    EXPECT_EQ(ptrace(PTRACE_INTERRUPT, pid, 0, 0), 0);
    EXPECT_EQ(waitpid(pid, nullptr, 0), pid);
  }
  [[nodiscard]] user_regs_struct registers() const {
    user_regs_struct all{};
    EXPECT_EQ(ptrace(PTRACE_GETREGS, pid, 0, &all), 0);
    return all;
  }
  [[nodiscard]] std::string register_set(int type) const {
    std::string bytes(16384, 0);
    iovec into{bytes.data(), bytes.size()};
    EXPECT_EQ(ptrace(PTRACE_GETREGSET, pid, type, &into), 0);
    bytes.resize(into.iov_len);
    return bytes;
  }
  void detach_and_release() const {
    EXPECT_EQ(ptrace(PTRACE_DETACH, pid, 0, 0), 0);
    release();
  }

  Flags* flags;
  pid_t pid;
};

// The vault comes first, while no process of the test has seen the secret.
void expect_closed(const std::function<bool(Holder)>& way) {
  EXPECT_FALSE(way(vault_holder));
  EXPECT_TRUE(way(ordinary_holder));
}

VAULT_TEST(WayIn, PtraceRegisters) {
  open_vault();
  for (const int type : {NT_PRSTATUS, NT_PRFPREG, NT_X86_XSTATE}) {
    expect_closed([&](Holder holder) {
      const Subject subject(holder);
      subject.interrupt();
      const bool shown = has_secret(subject.register_set(type));
      subject.detach_and_release();
      return shown;
    });
  }
}

VAULT_TEST(WayIn, PtraceAtExit) {
  open_vault();
  expect_closed([](Holder holder) {
    const Subject subject(holder);
    EXPECT_EQ(ptrace(PTRACE_SEIZE, subject.pid, 0, PTRACE_O_TRACEEXIT), 0);
    kill(subject.pid, SIGTERM);
    EXPECT_EQ(waitpid(subject.pid, nullptr, 0), subject.pid);
    ptrace(PTRACE_CONT, subject.pid, 0, SIGTERM);
    int stop = 0;
    waitpid(subject.pid, &stop, 0);
    EXPECT_EQ(stop >> 16, PTRACE_EVENT_EXIT);
    const bool shown =
        shows_secret(subject.registers()) || has_secret(subject.register_set(NT_X86_XSTATE));
    ptrace(PTRACE_DETACH, subject.pid, 0, 0);
    EXPECT_EQ(finish(subject.pid), SIGTERM);
    return shown;
  });
}

VAULT_TEST(WayIn, PtraceCannotSteerAPrivcall) {
  open_vault();
  const Subject subject(vault_holder);
  subject.interrupt();
  user_regs_struct forged = subject.registers();
  EXPECT_EQ(forged.cs, ring3_cs);
  EXPECT_EQ(forged.fs_base, pthread_self());
  EXPECT_LT(forged.rip - reinterpret_cast<uint64_t>(&privcall), 0x100);

  forged.rip = forged.rsp = forged.rbx = forged.r11 = 0x1234;
  forged.fs_base = forged.gs_base = 0x10000;
  forged.gs = 0x2b;
  user_fpregs_struct vectors{};
  EXPECT_EQ(ptrace(PTRACE_SETREGS, subject.pid, 0, &forged), 0);
  EXPECT_EQ(ptrace(PTRACE_SETFPREGS, subject.pid, 0, &vectors), 0);
  subject.detach_and_release();
}

VAULT_TEST(WayIn, PtraceSingleStep) {
  open_vault();
  const Subject subject(vault_holder);
  subject.interrupt();
  const uint64_t call_site = subject.registers().rip;
  subject.flags->release = 1;
  int stop = 0;
  EXPECT_EQ(ptrace(PTRACE_SINGLESTEP, subject.pid, 0, 0), 0);
  EXPECT_EQ(waitpid(subject.pid, &stop, 0), subject.pid);
  EXPECT_EQ(WSTOPSIG(stop), SIGTRAP);
  EXPECT_EQ(subject.registers().rip, call_site);
  EXPECT_EQ(subject.registers().rax, 1) << "the rest of the privcall is one step";
  EXPECT_FALSE(shows_secret(subject.registers()));
  EXPECT_FALSE(has_secret(subject.register_set(NT_X86_XSTATE)));
  subject.detach_and_release();
}

VAULT_TEST(WayIn, ProcSyscall) {
  open_vault();
  const Subject subject(vault_holder);
  subject.interrupt();
  std::ostringstream expected;
  expected << "-1 0x" << std::hex << subject.registers().rsp << " 0x" << subject.registers().rip;
  EXPECT_EQ(read_file("/proc/" + std::to_string(subject.pid) + "/syscall"), expected.str() + "\n");
  subject.detach_and_release();
}

std::atomic<int> frames;
std::atomic<bool> frame_had_secret;

void inspect_frame(int /*signal*/, siginfo_t* /*info*/, void* context) {
  const mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const size_t size = reinterpret_cast<const _fpx_sw_bytes*>(machine.fpregs + 1)[-1].xstate_size;
  if (shows_secret(machine.gregs) ||
      has_secret({reinterpret_cast<const char*>(machine.fpregs), size})) {
    frame_had_secret = true;
  }
  frames++;
}

VAULT_TEST(WayIn, SignalFrame) {
  open_vault();
  handle(SIGUSR1, inspect_frame);
  expect_closed([](Holder holder) {
    Flags flags{};
    frames = 0;
    std::thread sender([&, caller = pthread_self()] {
      wait_until([&] { return flags.inside != 0; });
      pthread_kill(caller, SIGUSR1);
      // Until the signal is handled, or held.
      wait_until([] {
        return frames != 0 || read_file("/proc/self/status").find("SigBlk:\t0000000000000000") ==
                                  std::string::npos;
      });
      flags.release = 1;
    });
    holder(&flags);
    sender.join();
    EXPECT_EQ(frames, 1);
    return frame_had_secret.load();
  });
}

VAULT_TEST(WayIn, TrapFlag) {
  open_vault();
  static std::atomic<int> steps_after_the_call;
  handle(SIGTRAP, [](int signal, siginfo_t* info, void* context) {
    inspect_frame(signal, info, context);
    const greg_t ip = registers_of(context)[REG_RIP];
    EXPECT_GT(ip, 0);
    if (ip == reinterpret_cast<greg_t>(privcall_returned)) steps_after_the_call++;
  });
  Registers registers{.rax = static_cast<uint64_t>(Call::litter), .flags = 0x202 | flag_tf};
  XsaveArea after;
  privcall_with(&registers, &after);
  EXPECT_EQ(registers.rdx, 0);
  EXPECT_EQ(registers.flags, 0x202 | flag_tf);
  EXPECT_EQ(steps_after_the_call, 1);
  EXPECT_FALSE(frame_had_secret);

  Flags flags{0, 1};
  __builtin_ia32_writeeflags_u64(0x202 | flag_tf);
  ordinary_holder(&flags);
  __builtin_ia32_writeeflags_u64(0x202);
  EXPECT_TRUE(frame_had_secret);
}

bool core_has_secret(Holder holder) {
  const Subject subject(holder);
  kill(subject.pid, SIGABRT);
  EXPECT_TRUE(WCOREDUMP(finish(subject.pid)));
  const std::string path = "/tmp/vault-core." + std::to_string(subject.pid);
  const std::string core = read_file(path);
  unlink(path.c_str());
  EXPECT_EQ(core.substr(1, 3), "ELF");
  return has_secret(core);
}

// The signal goes to the first thread, which dumps the second.
template <Holder holder>
void on_another_thread(Flags* flags) {
  std::thread([&] {
    attach();
    holder(flags);
  }).join();
}

VAULT_TEST(WayIn, CoreDump) {
  const Sysctl pattern("core_pattern", "/tmp/vault-core.%p");
  const rlimit unlimited{RLIM_INFINITY, RLIM_INFINITY};
  ASSERT_EQ(setrlimit(RLIMIT_CORE, &unlimited), 0);
  open_vault();
  EXPECT_FALSE(core_has_secret(on_another_thread<vault_holder>));
  expect_closed(core_has_secret);
  EXPECT_TRUE(core_has_secret(on_another_thread<ordinary_holder>));
}

// Samples every general register, the stack and the call chain.
class Sampler {
 public:
  Sampler(perf_event_attr attr, pid_t pid) {
    attr.size = sizeof attr;
    attr.sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER |
                       PERF_SAMPLE_STACK_USER | PERF_SAMPLE_REGS_INTR;
    attr.sample_regs_user = attr.sample_regs_intr = 0xff0fff;
    attr.sample_stack_user = 64;
    const int fd = static_cast<int>(syscall(SYS_perf_event_open, &attr, pid, -1, -1, 0));
    void* ring = mmap(nullptr, 17 * PRIVBOX_VAULT_PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (ring == MAP_FAILED) throw std::runtime_error("cannot open the perf event");
    ring_ = static_cast<perf_event_mmap_page*>(ring);
  }
  [[nodiscard]] std::string_view samples() const {
    return {reinterpret_cast<const char*>(ring_) + ring_->data_offset,
            static_cast<size_t>(__atomic_load_n(&ring_->data_head, __ATOMIC_ACQUIRE))};
  }

 private:
  perf_event_mmap_page* ring_;
};

VAULT_TEST(WayIn, PerfSamples) {
  open_vault();
  expect_closed([](Holder holder) {
    const Subject subject(holder);
    perf_event_attr attr{};
    attr.type = PERF_TYPE_SOFTWARE;
    attr.config = PERF_COUNT_SW_CPU_CLOCK;
    attr.sample_period = 1'000'000;
    const Sampler sampler(attr, subject.pid);
    wait_until([&] { return sampler.samples().size() > 30'000; });
    subject.release();
    const uint32_t window_top = status().window >> 32;
    EXPECT_EQ(sampler.samples().find({reinterpret_cast<const char*>(&window_top), 4}),
              std::string::npos);
    return has_secret(sampler.samples());
  });
}

// Attaching reschedules the thread's events, to stop those of the hardware.
VAULT_TEST(Perf, ATimerOutlivesTheAttach) {
  perf_event_attr attr{};
  attr.type = PERF_TYPE_SOFTWARE;
  attr.config = PERF_COUNT_SW_CPU_CLOCK;
  attr.sample_period = 1'000'000;
  attr.exclude_kernel = 1;
  ASSERT_EQ(create_vault(fixture_image()).error, 0);
  const Sampler sampler(attr, 0);
  ASSERT_EQ(attach(), 0);
  const size_t before = sampler.samples().size();
  for (int i = 0; i < 10'000 && sampler.samples().size() == before; i++) {
    ask(Call::raise_pair, 100'000);
  }
  EXPECT_GT(sampler.samples().size(), before);
}

perf_event_attr breakpoint(uint64_t at, uint32_t type) {
  perf_event_attr attr{};
  attr.type = PERF_TYPE_BREAKPOINT;
  attr.bp_type = type;
  attr.bp_addr = at;
  attr.bp_len = HW_BREAKPOINT_LEN_4;
  attr.sample_period = 1;
  return attr;
}

VAULT_TEST(WayIn, Breakpoints) {
  open_vault();
  Flags flags{0, 1};
  const uint64_t window = status().window;
  const Sampler on_secret(breakpoint(window + FIXTURE_SECRET, HW_BREAKPOINT_RW), 0);
  const Sampler on_argument(breakpoint(address(&flags.inside), HW_BREAKPOINT_W), 0);
  vault_holder(&flags);
  EXPECT_EQ(on_secret.samples().size(), 0);
  EXPECT_FALSE(has_secret(on_argument.samples()));
  ordinary_holder(&flags);
  EXPECT_TRUE(has_secret(on_argument.samples()));
}

}  // namespace
}  // namespace vault_test
