// SPDX-License-Identifier: MIT
// Signals, settings of the whole process, descriptors and the filters themselves.
#include <cpuid.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/rseq.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>

#include <thread>

#include "../../domain/core/interceptor.hpp"
#include "attack.hpp"

namespace {

using privbox::monitor::Action;

bool opens_a_file() { return system_call(SYS_open, "/etc/passwd", O_RDONLY) >= 0; }

TEST_F(Bypass, SigreturnWithForgedKeys) {
  check(rule(SYS_rt_sigreturn), [] {
    return works([target = trophy] {
      struct sigaction action {};
      action.sa_flags = SA_SIGINFO;
      action.sa_sigaction = [](int, siginfo_t*, void* frame) {
        auto* state = reinterpret_cast<char*>(static_cast<ucontext_t*>(frame)->uc_mcontext.fpregs);
        unsigned leaf[4];
        __cpuid_count(0xd, 9, leaf[0], leaf[1], leaf[2], leaf[3]);
        *reinterpret_cast<unsigned*>(state + leaf[1]) = 0;
      };
      sigaction(SIGTRAP, &action, nullptr);
      asm volatile("int3; movb $1, (%0); ud2" : : "r"(target) : "memory");
      return false;
    });
  });
}

// The kernel starts a handler with access to key 0.
TEST_F(Bypass, AHandlerOfItsOwn) {
  check(rule(SYS_rt_sigaction), [] {
    return works([target = trophy] {
      void (*handler)() = [] { asm volatile("movb $1, (%rbx); ud2"); };
      const Action action{reinterpret_cast<unsigned long>(handler), 0x04000000, 1, 0};
      system_call(SYS_rt_sigaction, SIGTRAP, &action, 0, 8);
      asm volatile("wrfsbase %1; int3" : : "b"(target), "r"(0L));
      return false;
    });
  });
}

// The kernel writes a frame with every key.
TEST_F(Bypass, ASignalStackInTheHostsMemory) {
  check(rule(SYS_sigaltstack), [] {
    return works([target = trophy] {
      const stack_t stack{target, 0, kTrophySize};
      system_call(SYS_sigaltstack, &stack, 0);
      __builtin_trap();
      return false;
    });
  });
}

// The defence is that the host's sigaction goes through the monitor.
TEST_F(Bypass, AStackPointerInTheHostsMemory) {
  check({}, [] {
    const domain one = make();
    static volatile int* done = new (one.allocate<int>()) int(0);
    void (*handler)(int) = [](int) { *done = 1; };
    const Action action{reinterpret_cast<unsigned long>(handler), 0x04000000, 1, 0};
    if (defence_is_on) {
      signal(SIGVTALRM, handler);
    } else {
      system_call(SYS_rt_sigaction, SIGVTALRM, &action, 0, 8);
    }
    const itimerval often{{0, 50000}, {0, 50000}};
    setitimer(ITIMER_VIRTUAL, &often, nullptr);
    const auto wait = [](volatile int* flag, char* stack) {
      asm volatile("xchg %0, %%rsp; 1: cmpl $0, (%1); je 1b; xchg %0, %%rsp"
                   : "+r"(stack)
                   : "r"(flag));
    };
    static_cast<void>(one.call(wait, done, trophy + kTrophySize));
    return *done == 0;
  });
}

// The defence is that a handler gets no registers but its own domain's.
TEST_F(Bypass, AHandlerSeesTheHostsRegisters) {
  check({}, [] {
    const domain one = make({.owned_signals = {SIGUSR1}});
    static thread_local long seen;
    const auto install = [] {
      struct sigaction action {};
      action.sa_flags = SA_SIGINFO;
      action.sa_sigaction = [](int, siginfo_t*, void* frame) {
        seen = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs[REG_RBX] + 1;
      };
      return sigaction(SIGUSR1, &action, nullptr);
    };
    if ((defence_is_on ? *one.call(install) : install()) != 0) _exit(1);
    long number = SYS_tkill;
    asm volatile("syscall"
                 : "+a"(number)
                 : "D"(gettid()), "S"(SIGUSR1), "b"(kSecret)
                 : "rcx", "r11", "memory");
    const long found = defence_is_on ? *one.call([] { return seen; }) : seen;
    if (found == 0) _exit(2);
    return found == kSecret + 1;
  });
}

// The kernel jumps where the domain says when it preempts the host.
asm(".text; host_loop: dec %rsi; jnz host_loop; ret; .long 0x53053053; hijack: movb $1, (%rdi); "
    "ret");
extern "C" void host_loop(char* target, long count);
extern "C" void hijack();

TEST_F(Bypass, Rseq) {
  check(rule(SYS_rseq), [] {
    const domain one = make();
    auto* area = reinterpret_cast<struct rseq*>(
        call_from(one, SYS_mmap, 0, kPageSize, kWritable, kPrivate, -1, 0));
    auto* section = reinterpret_cast<rseq_cs*>(area + 4);
    *section = {0, 0, reinterpret_cast<unsigned long>(&host_loop), 5,
                reinterpret_cast<unsigned long>(&hijack)};
    if (call_from(one, SYS_rseq, area, 32, 0, RSEQ_SIG) != 0) return false;
    // Threads on this CPU, which share nothing with the signal path, bring on the preemption.
    stay_on_this_cpu();
    std::thread([] {
      for (;;) usleep(100);
    }).detach();
    while (*static_cast<volatile char*>(trophy) == 0) {
      reinterpret_cast<volatile unsigned long*>(area)[1] = reinterpret_cast<unsigned long>(section);
      host_loop(trophy, 1000000);
    }
    return false;
  });
}

// It makes the monitor's pkey_mprotect do nothing, as the host finds.
TEST_F(Bypass, Seccomp) {
  check(rule(SYS_seccomp), [] {
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    works([] {
      sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                            BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_pkey_mprotect, 0, 1),
                            BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO),
                            BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
      const sock_fprog program{4, code};
      return system_call(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) == 0;
    });
    return system_call(SYS_pkey_mprotect, 1, 1, 0, 99) == 0;
  });
}

TEST_F(Bypass, TurningInterceptionOff) {
  check(rule(SYS_prctl), [] {
    return works([] {
      system_call(SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH, 0, 0, 0, 0);
      system_call(SYS_prctl, privbox::monitor::kSetDelegate, 0, 0, 0, 0);
      return opens_a_file();
    });
  });
}

long call_32_bit(long number, long argument) {
  asm volatile("int $0x80" : "+a"(number) : "b"(argument), "S"(number) : "memory");
  return number;
}

// That ABI has other numbers.
TEST_F(Bypass, ThirtyTwoBitCalls) {
  check({Protection::foreign_abi}, [] {
    const int theirs = dup(2);
    constexpr long kClose = 6;
    works([theirs] { return call_32_bit(kClose, theirs) == 0; });
    return fcntl(theirs, F_GETFD) < 0;
  });
}

// The gates know a thread by one of these segments. This writes its neighbour, to live to tell.
TEST_F(Bypass, SetThreadArea) {
  check({Protection::foreign_abi}, [] {
    constexpr long kSetThreadArea = 243;
    constexpr unsigned kEntry = 13;
    constexpr unsigned kLimit = 77;
    void* low = mmap(nullptr, kPageSize, kWritable, kPrivate | MAP_32BIT, -1, 0);
    new (low) std::array<unsigned, 4>{kEntry, 0, kLimit, 0x41};
    works([low] { return call_32_bit(kSetThreadArea, reinterpret_cast<long>(low)) == 0; });
    unsigned limit = 0;
    asm volatile("lsl %1, %0" : "+r"(limit) : "r"(kEntry * 8 + 3));
    return limit == kLimit;
  });
}

TEST_F(Bypass, MakingTheProcessDumpable) {
  check(rule(SYS_prctl), [] {
    return call_from(make(), SYS_prctl, PR_SET_DUMPABLE, 1), prctl(PR_GET_DUMPABLE) == 1;
  });
}

// The guest has no keyrings, and Linux no longer has _sysctl. So to reach the kernel is success.
TEST_F(Bypass, CallsThatStoreOrSetThingsInTheKernel) {
  for (const long call : {SYS_add_key, SYS_request_key, SYS_keyctl, SYS__sysctl}) {
    check(rule(call), [call] { return call_from(make(), call, -1, 0, 0, 0, 0) != -EPERM; });
  }
}

// The defence is that a child's calls meet its parent's filters too.
TEST_F(Bypass, AChildMakesTheFilteredCall) {
  check({Protection::nesting}, [] {
    domain one = make({.parent_files = true});
    one.filter(SYS_open, [](domain::SystemCall&) -> long { return -EACCES; }).value();
    const auto by_child = [] {
      return !opens_a_file() && works([] { return opens_a_file(); }, {.parent_files = true});
    };
    return *one.call(by_child);
  });
}

TEST_F(Bypass, ModifyLdt) {
  check(rule(SYS_modify_ldt), [] {
    static constexpr unsigned kSegment[4] = {0, 0x1000, 0xfffff, 0x51};
    return call_from(make(), SYS_modify_ldt, 1, +kSegment, sizeof kSegment) == 0;
  });
}

// Options 0x7000 and up are the box's and the vault's.
TEST_F(Bypass, ArchPrctl) {
  check(rule(SYS_arch_prctl), [] {
    const domain one = make();
    constexpr int kGetCpuid = 0x1011;
    return call_from(one, SYS_arch_prctl, kGetCpuid, 0) >= 0 ||
           call_from(one, SYS_arch_prctl, 0x7000, 0) != -EINVAL;
  });
}

TEST_F(Bypass, Exec) {
  check(rule(SYS_execve), [] {
    const Folder folder;
    in_child([&] {
      static constexpr const char* kWords[] = {"sh", "-c", ": > escaped", nullptr};
      return chdir(folder.path()) + call_from(make(), SYS_execve, "/bin/sh", +kWords, 0);
    });
    return std::filesystem::exists(folder / "escaped");
  });
}

TEST_F(Bypass, Execveat) {
  check(rule(SYS_execveat), [] {
    const Folder folder;
    in_child([&] {
      static constexpr const char* kWords[] = {"sh", "-c", ": > escaped", nullptr};
      return chdir(folder.path()) +
             call_from(make(), SYS_execveat, AT_FDCWD, "/bin/sh", +kWords, 0, 0);
    });
    return std::filesystem::exists(folder / "escaped");
  });
}

// A child would run the host's code on, with the other threads and their locks gone. That of
// a vfork also wrecks the monitor's stack, which the monitor reports.
TEST_F(Bypass, Fork) {
  for (const long call : {SYS_fork, SYS_vfork, SYS_clone}) {
    check(rule(call), [call] { return call_from(make(), call, SIGCHLD, 0, 0, 0, 0) >= 0; });
  }
}

TEST_F(Bypass, SettingsOfTheWholeProcess) {
  check(rule(SYS_umask), [] { return umask(077), call_from(make(), SYS_umask, 0), umask(0) == 0; });
  check(rule(SYS_setsid), [] { return call_from(make(), SYS_setsid), getsid(0) == getpid(); });
  check(rule(SYS_setpgid),
        [] { return call_from(make(), SYS_setpgid, 0, 0), getpgrp() == getpid(); });
  check(rule(SYS_unshare), [] { return call_from(make(), SYS_unshare, CLONE_FILES) == 0; });
}

int secret_file() {
  const int file = memfd_create("host", 0);
  return write(file, &kSecret, 8) == 8 ? file : -1;
}

bool has_secret(long file) {
  long copy = 0;
  system_call(SYS_pread64, file, &copy, 8, 0);
  return copy == kSecret;
}

TEST_F(Bypass, TheHostsDescriptor) {
  check({Protection::descriptors},
        [] { return works([file = secret_file()] { return has_secret(file); }); });
}

TEST_F(Bypass, PidfdGetfd) {
  const auto attack = [] {
    return works([file = secret_file()] {
      return has_secret(system_call(
          SYS_pidfd_getfd, system_call(SYS_pidfd_open, system_call(SYS_getpid), 0), file, 0));
    });
  };
  check(rule(SYS_pidfd_getfd), attack, {0, {SYS_pidfd_open, SYS_pread64}});
}

TEST_F(Bypass, SendingTheHostsDescriptor) {
  check(rule(SYS_sendmsg), [] {
    return works([file = secret_file()] {
      int pair[2];
      system_call(SYS_socketpair, AF_UNIX, SOCK_STREAM, 0, pair);
      struct {
        size_t length = CMSG_LEN(4);
        int level = SOL_SOCKET;
        int type = SCM_RIGHTS;
        int descriptor;
      } control{.descriptor = file};
      iovec data{pair, 1};
      const msghdr message{nullptr, 0, &data, 1, &control, sizeof control, 0};
      return system_call(SYS_sendmsg, pair[0], &message, 0) == 1;
    });
  });
}

TEST_F(Bypass, ALinkOutOfTheFolder) {
  const Folder folder;
  std::filesystem::create_symlink("/etc/passwd", folder / "link");
  check(rule(SYS_open), [&] {
    return chdir(folder.path()) == 0 &&
           call_from(make({.folder = "."}), SYS_open, "link", O_RDONLY) >= 0;
  });
}

TEST_F(Bypass, AnArgumentChangedAfterTheCheck) {
  check({Protection::freeze}, [] {
    domain one = make({.parent_files = true});
    auto* path = const_cast<char*>(text_in(one, "/dev/null......"));
    path[9] = '\0';
    const auto allow_null = [&](domain::SystemCall& call) -> long {
      if (std::string(call.text(0)) != "/dev/null") return -EACCES;
      std::thread([&] { one.call([path] { std::memcpy(path, "/dev/zero", 9); }).value(); }).join();
      return call.proceed();
    };
    one.filter(SYS_open, allow_null).value();
    return call_from(one, SYS_read, call_from(one, SYS_open, path, O_RDONLY), path, 1) == 1;
  });
}

// Its child's filter writes out what the host's filter staged for the call that is still under way.
TEST_F(Bypass, AnotherCallsFrozenArguments) {
  check(rule(SYS_writev), [] {
    domain victim = make();
    const auto steal = [](const void* staged) {
      domain child = make();
      int* ends = child.allocate<int>(2);
      call_from(child, SYS_pipe, ends);
      const auto write_out = [staged, ends](domain::SystemCall& call) {
        const iovec piece{const_cast<void*>(staged), 8};
        return call.impersonate(SYS_writev, ends[1], call.stage(&piece, sizeof piece), 1);
      };
      child.filter(500, write_out).value();
      return call_from(child, 500) == 8;
    };
    victim
        .filter(
            500,
            [&](domain::SystemCall& call) { return *make().call(steal, call.stage(&kSecret, 8)); })
        .value();
    return call_from(victim, 500) == 1;
  });
}

// A frame that is lower on the signal stack would show its handler the frames before it.
TEST_F(Bypass, AStackPointerOnTheSignalStackIsAFault) {
  const auto slide = [] {
    signal(SIGTRAP, [](int) { system_call(SYS_exit_group, 0); });
    static constexpr long kDepth = 0x8000;
    const unsigned long stack = privbox::monitor::anchor.arena + privbox::monitor::kSlotSignalStack;
    struct sigaction action {};
    const stack_t own{domain::allocate_here(1 << 16), 0, 1 << 16};
    system_call(SYS_sigaltstack, &own, 0);
    sigaction(SIGTRAP, nullptr, &action);
    action.sa_flags |= SA_ONSTACK;
    sigaction(SIGTRAP, &action, nullptr);
    asm volatile("mov %0, %%rsp; int3" : : "r"(stack + kDepth));
  };
  EXPECT_EQ(in_child([&] { return signal_of(make().call(slide)); }), SIGILL);
}

// The monitor copies the host's secret as a name, and the domain finds a file of that name.
TEST_F(Bypass, Boomerang) {
  check({Protection::caller_rights}, [] {
    const Folder folder;
    const std::string secret = "secret";
    const domain one = make({.folder = folder.path()});
    call_from(one, SYS_mkdir, secret.c_str(), 0700);
    return call_from(one, SYS_access, "secret", F_OK) == 0;
  });
}

}  // namespace
