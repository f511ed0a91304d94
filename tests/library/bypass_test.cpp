// SPDX-License-Identifier: MIT
// Handlers, mappings and objects change by every way that there is to ask, in a box and outside it.
#include <asm/prctl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>
#include <vector>

#include "support.hpp"

extern "C" {
int on_own_page();
int trap_and_go_on();
void return_from_signal();
long instruction_call(long number, long a, long b, long c, long d, long e);
}

asm(R"(
.section own_page_text, "ax", @progbits
.p2align 12
on_own_page:
  mov $1, %eax
  ret
.p2align 12

.text
trap_and_go_on:
  ud2
  ret
return_from_signal:
  mov $15, %eax
  syscall
instruction_call:
  mov %rdi, %rax
  mov %rsi, %rdi
  mov %rdx, %rsi
  mov %rcx, %rdx
  mov %r8, %r10
  mov %r9, %r8
  xor %r9d, %r9d
  syscall
  ret
)");

namespace {

template <class T>
long word(T* pointer) {
  return reinterpret_cast<long>(pointer);
}

template <class Function>
Function* in_glibc(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libc.so.6", RTLD_NOW), name));
}

enum class By { symbol, handle, syscall_function, instruction };
enum class From { box, other_thread };

struct Way {
  const char* name;
  By by;
  From from;

  long call(const char* function, long number, long a, long b, long c, long d = 0,
            long e = 0) const {
    using Any = long(long, long, long, long, long, long);
    switch (by) {
      case By::symbol:
        return reinterpret_cast<Any*>(dlsym(RTLD_DEFAULT, function))(a, b, c, d, e, 0);
      case By::handle: return in_glibc<Any>(function)(a, b, c, d, e, 0);
      case By::syscall_function: return syscall(number, a, b, c, d, e, 0);
      default: return instruction_call(number, a, b, c, d, e);
    }
  }

  template <class Body>
  void run(Body body) const {
    from == From::box ? body() : std::thread(body).join();
  }
};

class Ways : public testing::TestWithParam<Way> {};

INSTANTIATE_TEST_SUITE_P(
    Bypass, Ways,
    testing::Values(Way{"symbol", By::symbol, From::box}, Way{"handle", By::handle, From::box},
                    Way{"syscall", By::syscall_function, From::box},
                    Way{"instruction", By::instruction, From::box},
                    Way{"native_symbol", By::symbol, From::other_thread},
                    Way{"native_handle", By::handle, From::other_thread},
                    Way{"native_syscall", By::syscall_function, From::other_thread}),
    [](const auto& test) { return test.param.name; });

template <class Body>
void in_boxed_child(Body body) {
  EXPECT_EQ(0, status_of([&] {
              privbox::invoke([&] {
                body();
                EXPECT_TRUE(is_boxed());
              });
              return testing::Test::HasFailure();
            }));
}

constexpr long kPage = 4096;
constexpr std::array<unsigned char, 6> kReturnTwo{0xb8, 2, 0, 0, 0, 0xc3};

template <class Replace>
void expect_new_code(const Way& way, Replace replace) {
  in_boxed_child([&] {
    const int file = memfd_create("code", 0);
    ASSERT_EQ(write(file, kReturnTwo.data(), kReturnTwo.size()), 6);
    EXPECT_EQ(on_own_page(), 1);
    way.run([&] { replace(word(&on_own_page), file); });
    EXPECT_EQ(on_own_page(), 2);
  });
}

TEST_P(Ways, CodeThatIsMappedOverIsTheNewCode) {
  expect_new_code(GetParam(), [](long page, int file) {
    GetParam().call("mmap", SYS_mmap, page, kPage, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED,
                    file);
  });
}

TEST_P(Ways, CodeThatIsUnmappedIsGone) {
  expect_new_code(GetParam(), [](long page, int file) {
    GetParam().call("munmap", SYS_munmap, page, kPage, 0);
    instruction_call(SYS_mmap, page, kPage, PROT_READ | PROT_EXEC,
                     MAP_PRIVATE | MAP_FIXED_NOREPLACE, file);
  });
}

TEST_P(Ways, CodeThatIsMovedOverIsTheNewCode) {
  expect_new_code(GetParam(), [](long page, int file) {
    const long from = word(mmap(nullptr, kPage, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0));
    GetParam().call("mremap", SYS_mremap, from, kPage, kPage, MREMAP_MAYMOVE | MREMAP_FIXED, page);
  });
}

TEST_P(Ways, CodeThatIsPatchedIsTheNewCode) {
  constexpr long kAll = PROT_READ | PROT_WRITE | PROT_EXEC;
  for (const bool with_key : {false, true}) {
    expect_new_code(GetParam(), [with_key](long page, int) {
      GetParam().call(with_key ? "pkey_mprotect" : "mprotect",
                      with_key ? SYS_pkey_mprotect : SYS_mprotect, page, kPage, kAll, -1);
      std::memcpy(hidden(reinterpret_cast<char*>(&on_own_page)), kReturnTwo.data(), 6);
    });
  }
}

// As programs that patch running code make the other threads see it.
TEST(Bypass, ASignalShowsAThreadTheCodeThatAnotherHasReplaced) {
  static std::atomic<long> turns;
  static std::atomic<bool> signalled;
  in_boxed_child([] {
    signal(SIGUSR1, [](int) { signalled = true; });
    int last = 0;
    std::thread spinner([&] {
      privbox::invoke([&] {
        for (bool told = false; !told; ++turns) {
          told = signalled;
          last = on_own_page();
        }
      });
    });
    while (turns < 3000000) sched_yield();
    const int file = memfd_create("code", 0);
    EXPECT_EQ(write(file, kReturnTwo.data(), kReturnTwo.size()), 6);
    instruction_call(SYS_mmap, word(&on_own_page), kPage, PROT_READ | PROT_EXEC,
                     MAP_PRIVATE | MAP_FIXED, file);
    pthread_kill(spinner.native_handle(), SIGUSR1);
    spinner.join();
    EXPECT_EQ(last, 2);
  });
}

template <class Open>
void expect_new_code_through(Open open_memory) {
  EXPECT_EQ(2, WEXITSTATUS(status_of([&] {
              return privbox::invoke([&] {
                if (on_own_page() != 1 || !is_boxed()) return 0;
                return pwrite(open_memory(), kReturnTwo.data(), 6, word(&on_own_page)) == 6
                           ? on_own_page()
                           : 0;
              });
            })));
}

TEST(Bypass, CodeThatIsWrittenThroughProcIsTheNewCode) {
  static constexpr const char* kPath = "/proc/self/mem";
  expect_new_code_through([] { return open(kPath, O_RDWR); });
  expect_new_code_through([] { return openat(open("/proc/self", O_PATH), "mem", O_WRONLY); });
  expect_new_code_through([] { return fileno(fopen(kPath, "r+")); });
  expect_new_code_through([] { return in_glibc<int(const char*, int)>("open")(kPath, O_RDWR); });
  expect_new_code_through([] { return static_cast<int>(syscall(SYS_open, kPath, O_RDWR)); });
  in_boxed_child([] { EXPECT_GE(open(kPath, O_RDONLY), 0); });
}

TEST(Bypass, AMappingThatReplacesNothingGoesThroughTheGate) {
  const auto map = privbox::boxed<instruction_call>;
  const auto map_page = [&] { map(SYS_mmap, 0, kPage, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1); };
  map_page();
  EXPECT_EQ(side_exits_of(map_page), 0U);
}

TEST(Bypass, TheLoaderTellsOfAnUnloading) {
  for (const From from : {From::box, From::other_thread}) {
    in_boxed_child([from] {
      std::vector<int> answers;
      for (const char* path : {PLUGIN_1, PLUGIN_2, PLUGIN_1}) {
        void* library = dlopen(path, RTLD_NOW);
        int own_ring = -1;
        answers.push_back(reinterpret_cast<int (*)(int*)>(dlsym(library, "answer"))(&own_ring));
        EXPECT_EQ(own_ring, ring());
        Way{"", By::handle, from}.run([&] { in_glibc<int(void*)>("dlclose")(library); });
      }
      EXPECT_EQ(answers, (std::vector{1, 2, 1}));
    });
  }
}

TEST(Bypass, AForkedChildForgetsWhatItUnloadsBeforeItBoxes) {
  const auto ask = [](void* library) {
    int own_ring = 0;
    return privbox::invoke(reinterpret_cast<int (*)(int*)>(dlsym(library, "answer")), &own_ring);
  };
  void* library = dlopen(PLUGIN_1, RTLD_NOW);
  ASSERT_EQ(ask(library), 1);
  EXPECT_EQ(2, WEXITSTATUS(status_of([&] {
              in_glibc<int(void*)>("dlclose")(library);
              return ask(dlopen(PLUGIN_2, RTLD_NOW));
            })));
  dlclose(library);
}

using Handler = void(int, siginfo_t*, void*);

struct RawAction {
  Handler* handler;
  long flags = SA_SIGINFO | 0x04000000;
  void (*restorer)() = return_from_signal;
  long mask = 0;
};

Handler* set_by_instruction(int signal, Handler* handler) {
  const RawAction action{handler};
  RawAction old{};
  EXPECT_EQ(instruction_call(SYS_rt_sigaction, signal, word(&action), word(&old), 8, 0), 0);
  return old.handler;
}

// Returns the old one.
Handler* set_handler(const Way& way, int signal, Handler* handler) {
  if (way.by == By::instruction || way.by == By::syscall_function) {
    const RawAction action{handler};
    RawAction old{};
    EXPECT_EQ(way.call("", SYS_rt_sigaction, signal, word(&action), word(&old), 8), 0);
    return old.handler;
  }
  struct sigaction action {};
  struct sigaction old {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO;
  way.call("sigaction", 0, signal, word(&action), word(&old));
  return old.sa_sigaction;
}

constexpr Way kPlainly{"", By::symbol, From::box};

void skip_trap(int /*signal*/, siginfo_t* /*info*/, void* frame) {
  greg_t* regs = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs;
  if (regs[REG_RIP] != word(&trap_and_go_on)) _exit(3);
  regs[REG_RIP] += 2;
  regs[REG_RAX] = 7;
}

TEST_P(Ways, AHandlerIsReadBackAndNoOtherShows) {
  in_boxed_child([] {
    GetParam().run([] {
      EXPECT_EQ(set_handler(GetParam(), SIGILL, skip_trap), nullptr);
      EXPECT_EQ(set_handler(kPlainly, SIGILL, skip_trap), &skip_trap);
      EXPECT_EQ(set_handler(GetParam(), SIGILL, nullptr), &skip_trap);
      EXPECT_EQ(set_handler(GetParam(), SIGILL, nullptr), nullptr);
    });
  });
}

TEST_P(Ways, AHandlerSeesTheNativeContext) {
  in_boxed_child([] {
    static long depth;
    GetParam().run([] {
      set_handler(GetParam(), SIGUSR1, [](int, siginfo_t*, void* frame) {
        depth = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs[REG_RSP];
      });
    });
    raise(SIGUSR1);
    depth = word(__builtin_frame_address(0)) - depth;
    EXPECT_TRUE(depth > 0 && depth < kPage) << depth;
  });
}

TEST(Bypass, ABoxedCallWithABadActionFails) {
  in_boxed_child([] {
    const RawAction action{skip_trap};
    EXPECT_EQ(instruction_call(SYS_rt_sigaction, SIGUSR1, 8, 0, 8, 0), -EFAULT);
    EXPECT_EQ(instruction_call(SYS_rt_sigaction, SIGUSR1, 0, 8, 8, 0), -EFAULT);
    EXPECT_EQ(instruction_call(SYS_rt_sigaction, SIGUSR1, word(&action), 0, 4, 0), -EINVAL);
    EXPECT_EQ(instruction_call(SYS_rt_sigaction, SIGKILL, word(&action), 0, 8, 0), -EINVAL);
  });
}

TEST(Bypass, ASeccompFilterCanTrapABoxedSigaction) {
  in_boxed_child([] {
    set_handler(kPlainly, SIGSYS, [](int, siginfo_t*, void* frame) {
      static_cast<ucontext_t*>(frame)->uc_mcontext.gregs[REG_RAX] = -EXDEV;
    });
    std::array<sock_filter, 4> code{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_rt_sigaction, 0, 1),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
                                     BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog program{code.size(), code.data()};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
    EXPECT_EQ(instruction_call(SYS_rt_sigaction, SIGUSR1, 0, 0, 8, 0), -EXDEV);
  });
}

Handler* old_handler;
volatile int after_chaining;

void chain(int signal, siginfo_t* info, void* frame) {
  old_handler(signal, info, frame);
  after_chaining = after_chaining + 1;
}

// Nothing sees this call, so what it finds is the runtime's.
void chain_unseen(int signal, Handler* handler) {
  privbox::outside([&] { old_handler = set_by_instruction(signal, handler); });
}

TEST(Bypass, AnUnseenHandlerCanChainToTheOldOne) {
  in_boxed_child([] {
    set_handler(kPlainly, SIGILL, skip_trap);
    chain_unseen(SIGILL, chain);
    EXPECT_EQ(trap_and_go_on(), 7);
    EXPECT_EQ(privbox::outside(trap_and_go_on), 7);
    EXPECT_EQ(after_chaining, 2);

    static volatile int got;
    signal(SIGUSR1, [](int number) { got = number; });
    chain_unseen(SIGUSR1, [](int number, siginfo_t*, void*) { old_handler(number, {}, {}); });
    raise(SIGUSR1);
    EXPECT_EQ(got, SIGUSR1);
  });
}

// As Go's runtime dies: it raises the signal, and passes it on to whatever handler it had found.
TEST(Bypass, ASignalThatIsPassedOnToTheDefaultActionKills) {
  EXPECT_EQ(SIGABRT, killer_of(status_of([] {
              const rlimit no_core{};
              setrlimit(RLIMIT_CORE, &no_core);
              chain_unseen(SIGABRT, [](int signal, siginfo_t* info, void* frame) {
                static int rounds;
                if (++rounds > 1) _exit(1);
                if (old_handler != nullptr) return chain(signal, info, frame);
                set_by_instruction(signal, nullptr);
                raise(signal);
              });
              return raise(SIGABRT);
            })));
}

TEST(Bypass, AVforkChildsHandlerIsNotItsParents) {
  in_boxed_child([] {
    static volatile int ran;
    signal(SIGUSR1, [](int) { ran = 1; });
    // NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
    if (vfork() == 0) signal(SIGUSR1, [](int) { ran = 2; }), _exit(0);
    // NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork)
    raise(SIGUSR1);
    EXPECT_EQ(ran, 1);
  });
}

TEST(Bypass, AChildThatSharesItsParentsTlsLeavesItsRegistersAlone) {
  static std::atomic<int> stage;
  static std::atomic<bool> child_was_boxed;
  for (const bool from_box : {true, false}) {
    in_boxed_child([from_box] {
      signal(SIGUSR1, [](int) {
        child_was_boxed = privbox::invoke([] { return privbox::inside(); });
        for (stage = 2; stage != 3;) sched_yield();
      });
      const auto signal_self = [](void*) {
        while (stage != 1) sched_yield();
        kill(static_cast<pid_t>(syscall(SYS_getpid)), SIGUSR1);
        stage = 4;
        return 0;
      };
      std::vector<char> stack(1 << 18);
      const auto start = [&] { return clone(signal_self, &stack.back() - 15, CLONE_VM, nullptr); };
      const int child = from_box ? start() : privbox::outside(start);
      long kept = 0;
      asm volatile(R"(
        mov $1, %%r10; movl $1, %1
     1: cmpl $2, %1; jne 1b
        mov $2, %%r10; movl $3, %1
     2: cmpl $4, %1; jne 2b
        mov %%r10, %0)"
                   : "=r"(kept), "+m"(stage)
                   :
                   : "r10", "cc");
      waitpid(child, nullptr, __WALL);
      EXPECT_EQ(kept, 2);
      EXPECT_FALSE(child_was_boxed);
    });
  }
}

__attribute__((no_stack_protector)) void signal_with_tls_at(long base) {
  long own = 0;
  instruction_call(SYS_arch_prctl, ARCH_GET_FS, word(&own), 0, 0, 0);
  const long pid = instruction_call(SYS_getpid, 0, 0, 0, 0, 0);
  instruction_call(SYS_arch_prctl, ARCH_SET_FS, base, 0, 0, 0);
  instruction_call(SYS_kill, pid, SIGUSR1, 0, 0, 0);
  instruction_call(SYS_arch_prctl, ARCH_SET_FS, hidden(own), 0, 0, 0);
}

TEST(Bypass, AThreadWithOtherTlsCanTakeASignal) {
  static volatile int handled;
  EXPECT_EQ(2, WEXITSTATUS(status_of([] {
              signal(SIGUSR1, [](int) { handled = handled + 1; });
              // Where glibc has its variables, below the base, nothing can be read.
              auto* pages = static_cast<char*>(
                  mmap(nullptr, 2 * kPage, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
              mprotect(pages + kPage, kPage, PROT_READ);
              privbox::invoke(signal_with_tls_at, word(pages + kPage));
              privbox::invoke(signal_with_tls_at, 0);
              return handled;
            })));
}

TEST(Bypass, MoreHandlersThanStubsEndBoxing) {
  EXPECT_EQ(0, status_of([] {
              return privbox::invoke([] {
                for (long address = kPage; address < 2 * kPage; ++address) {
                  signal(SIGUSR1, reinterpret_cast<sighandler_t>(address));
                }
                set_handler(kPlainly, SIGILL, skip_trap);
                return trap_and_go_on() == 7 && is_native() ? 0 : 1;
              });
            }));
}

}  // namespace
