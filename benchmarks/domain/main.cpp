// SPDX-License-Identifier: MIT
// usage: bench-domain none|seccomp|ptrace|domain ROUNDS PRIVBOX
// Times one way to filter system calls, in a process of its own, and prints CPU time in ns as JSON.
// Each figure is the best of ROUNDS batches: a disturbance only ever adds time.
#include <fcntl.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <privbox/domain.hpp>
#include <span>
#include <string_view>
#include <vector>

namespace {

using privbox::domain;

constexpr int kBatch = 500;
int rounds = 1;
clockid_t tracer = 0;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "bench-domain: %s\n", what);
  std::exit(1);
}

double read_clock(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec * 1000000000 + now.tv_nsec);
}

// Of this process, the children that it has waited for, and its tracer.
double cpu_time() {
  rusage children{};
  getrusage(RUSAGE_CHILDREN, &children);
  timeval sum{};
  timeradd(&children.ru_utime, &children.ru_stime, &sum);
  return read_clock(CLOCK_PROCESS_CPUTIME_ID) + (tracer != 0 ? read_clock(tracer) : 0) +
         1e3 * static_cast<double>(sum.tv_sec * 1000000 + sum.tv_usec);
}

template <class Work>
double time_once(Work work) {
  const double start = cpu_time();
  work();
  return cpu_time() - start;
}

template <class Work>
double best(Work work) {
  double least = time_once(work);
  for (int round = 0; round < rounds; ++round) least = std::min(least, time_once(work));
  return least;
}

void print(const char* name, double nanoseconds) {
  std::printf("\"%s\": %.1f, ", name, nanoseconds);
}

// `run(count)` repeats something. The difference of two batches leaves out the way in and out.
template <class Run>
void report(const char* name, Run run) {
  print(name, (best([&] { run(2 * kBatch); }) - best([&] { run(kBatch); })) / kBatch);
}

// The filters below want getuid, and not getppid.
[[gnu::noinline]] void call(long number, int count) {
  for (; count != 0; --count) {
    long result = number;
    asm volatile("syscall" : "+a"(result) : : "rcx", "r11", "memory");
  }
}

void raise_signals(int count) {
  const pid_t self = getpid();
  const pid_t thread = gettid();
  signal(SIGUSR1, [](int) {});
  for (; count != 0; --count) tgkill(self, thread, SIGUSR1);
}

void report_calls() {
  report("unwanted", [](int count) { call(SYS_getppid, count); });
  report("wanted", [](int count) { call(SYS_getuid, count); });
  report("signal", raise_signals);
}

// It looks at an argument of the wanted call, so the kernel cannot cache that answer.
void install_seccomp() {
  sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                        BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_getuid, 0, 1),
                        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args)),
                        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  const sock_fprog program{std::size(code), code};
  require(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
              prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0,
          "no seccomp");
}

// Returns in a child that is traced.
void trace() {
  clock_getcpuclockid(getpid(), &tracer);
  const pid_t child = fork();
  if (child == 0) return require(ptrace(PTRACE_TRACEME) == 0 && raise(SIGSTOP) == 0, "no ptrace");
  int status = 0;
  while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    user_regs_struct registers{};
    ptrace(PTRACE_GETREGS, child, 0, &registers);
    ptrace(PTRACE_SYSCALL, child, 0, WSTOPSIG(status) == SIGUSR1 ? SIGUSR1 : 0);
  }
  _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
}

double time_to_run(std::vector<const char*> words) {
  words.push_back(nullptr);
  return best([&] {
    pid_t child = 0;
    int status = 1;
    posix_spawn(&child, words[0], nullptr, nullptr, const_cast<char**>(words.data()), environ);
    require(waitpid(child, &status, 0) == child && status == 0, "a program failed");
  });
}

// Of glibc's and the loader's code, which is nearly all that /bin/true has.
double time_to_scan(const domain& one) {
  struct Totals {
    const domain& one;
    double nanoseconds;
  } totals{one, 0};
  const auto visit = [](dl_phdr_info* object, size_t, void* data) {
    const std::string_view name = object->dlpi_name;
    if (!name.ends_with("/libc.so.6") && !name.ends_with("/ld-linux-x86-64.so.2")) return 0;
    auto& sum = *static_cast<Totals*>(data);
    const int file = *sum.one.share(open(object->dlpi_name, O_RDONLY));
    const auto map = [file](Elf64_Phdr segment) {
      void* code = mmap(nullptr, segment.p_filesz, PROT_READ | PROT_EXEC, MAP_PRIVATE, file,
                        static_cast<off_t>(segment.p_offset));
      return munmap(code, segment.p_filesz) == 0;
    };
    for (const Elf64_Phdr& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
      sum.nanoseconds += best([&] { require(*sum.one.call(map, segment), "cannot map code"); });
    }
    return 0;
  };
  dl_iterate_phdr(visit, &totals);
  return totals.nanoseconds;
}

void report_domain(const char* privbox) {
  const double first = time_once([] {
    const auto made = domain::create();
    if (made) return;
    std::fprintf(stderr, "%s\n", made.error().what());
    std::exit(made.error().cause == domain::Cause::unsupported ? 77 : 1);
  });
  print("first_domain", first);
  print("next_domain", best([] { domain::create().value(); }));
  domain one = *domain::create({.owned_signals = {SIGUSR1}});
  report("switch", [&](int count) {
    for (; count != 0; --count) one.call([] {}).value();
  });
  report("unwanted", [&](int count) { one.call(call, long{SYS_getppid}, count).value(); });
  // The base rules answer this one themselves.
  report("base_rule", [&](int count) { one.call(call, long{SYS_brk}, count).value(); });
  one.filter(SYS_getuid, [](domain::SystemCall& wanted) { return wanted.proceed(); }).value();
  report("wanted", [&](int count) { one.call(call, long{SYS_getuid}, count).value(); });
  report("signal", [&](int count) { one.call(raise_signals, count).value(); });
  print("scan", time_to_scan(one));
  print("confined_start", time_to_run({privbox, "confine", "--", "/bin/true"}));
  print("confined_exec", time_to_run({privbox, "confine", "--", "/usr/bin/env", "/bin/true"}) -
                             time_to_run({privbox, "confine", "--", "/usr/bin/env", "-0", "-i"}));
}

}  // namespace

int main(int count, char** words) {
  require(count == 4, "usage: bench-domain none|seccomp|ptrace|domain ROUNDS PRIVBOX");
  const std::string_view side = words[1];
  rounds = std::atoi(words[2]);
  if (side == "seccomp") install_seccomp();
  if (side == "ptrace") trace();
  std::printf("{");
  if (side == "domain") {
    report_domain(words[3]);
  } else {
    report_calls();
  }
  if (side == "none") {
    print("free_start", time_to_run({"/bin/true"}));
    report("thousand_nops", [](int times) {
      for (; times != 0; --times) asm volatile(".rept 998; nop; .endr");
    });
  }
  std::printf("\"rounds\": %d}\n", rounds);
}
