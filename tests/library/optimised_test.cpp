// SPDX-License-Identifier: MIT
// Hot code is inlined and laid out by what it has done so far. Here it then does something else.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <csignal>
#include <stdexcept>

#include "support.hpp"

extern "C" {
long load(const long* from);
long load_plus_one(const long* from);
long skip_next_if(long condition);
long call_skip_next_if(long condition);
long count_to_5000();
extern const char rare_functions[];
}

asm(R"(
.text
load:
  push %rbx
  mov (%rdi), %rax
  pop %rbx
  ret
load_plus_one:
  call load
  inc %rax
  ret
skip_next_if:
  add %rdi, (%rsp)
  ret
call_skip_next_if:
  xor %eax, %eax
  call skip_next_if
  inc %eax
  ret
count_to_5000:
  xor %eax, %eax
  .rept 5000
  inc %rax
  .endr
  ret
.p2align 3
rare_functions:
  .rept 256
  lea 1(%rdi), %rax
  ret
  .p2align 3
  .endr
)");

namespace {

// Code that is not optimised leaves the box at least once in so many calls.
constexpr int kCalls = 60000;

template <class Body>
[[nodiscard]] bool becomes_optimised(Body body) {
  const auto batch = [&] {
    for (int call = 0; call < kCalls; ++call) body();
  };
  for (int batches = 0; batches < 2000; ++batches) {
    if (side_exits_of([&] { privbox::invoke(batch); }) == 0) return true;
  }
  return false;
}

// Each in a child, since every round of optimising takes longer to come than the one before.
template <class Body>
void in_child(Body body) {
  EXPECT_EQ(0, status_of([&] { return body(), testing::Test::HasFailure(); }));
}

[[gnu::noinline]] long twice(long value) { return hidden(2 * value); }
[[gnu::noinline]] long thrice(long value) { return hidden(3 * value); }
[[gnu::noinline]] long apply(long (*function)(long), long value) {
  return hidden(hidden(function)(value));
}

TEST(Optimised, AnIndirectCallCanGoElsewhere) {
  in_child([] {
    ASSERT_TRUE(becomes_optimised([] { apply(twice, 1); }));
    EXPECT_EQ(privbox::invoke([] { return apply(twice, 5) + apply(thrice, 100); }), 310);
  });
}

[[gnu::noinline]] long choose(int which, long value) {
  switch (hidden(which)) {
    case 0: return hidden(value + 1);
    case 1: return hidden(value * 7);
    case 2: return hidden(value - 9);
    case 3: return hidden(value << 4);
    case 4: return hidden(-value);
    case 5: throw std::range_error("five");
    default: return 0;
  }
}
[[gnu::noinline]] long choose_deeper(int which) { return hidden(choose(which, 10) + 1000); }

TEST(Optimised, AnInlinedSwitchCanTakeAColdCaseOrThrow) {
  in_child([] {
    ASSERT_TRUE(becomes_optimised([] { choose_deeper(1); }));
    privbox::invoke([] {
      for (int which = 0; const long expected : {1011, 1070, 1001, 1160, 990}) {
        EXPECT_EQ(choose_deeper(which++), expected);
      }
      EXPECT_THROW(choose_deeper(5), std::range_error);
      EXPECT_TRUE(is_boxed());
    });
  });
}

TEST(Optimised, AnInlinedFunctionCanChangeItsReturnAddress) {
  in_child([] {
    ASSERT_TRUE(becomes_optimised([] { call_skip_next_if(0); }));
    EXPECT_EQ(privbox::invoke(hidden(&call_skip_next_if), 0), 1);
    EXPECT_EQ(privbox::invoke(hidden(&call_skip_next_if), 2), 0);
  });
}

const long kValue = 42;
greg_t fault_pc = 0;
greg_t fault_caller = 0;

[[gnu::noinline]] long load_deeper(const long* from) { return hidden(load(from) + 1); }

TEST(Optimised, AFaultInAnInlinedFunctionShowsItsFrame) {
  in_child([] {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t*, void* frame) {
      greg_t* registers = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs;
      fault_pc = registers[REG_RIP];
      fault_caller = reinterpret_cast<const greg_t*>(registers[REG_RSP])[1];
      registers[REG_RDI] = reinterpret_cast<greg_t>(&kValue);
    };
    sigaction(SIGSEGV, &action, nullptr);
    load_deeper(nullptr);
    const std::pair native(std::exchange(fault_pc, 0), std::exchange(fault_caller, 0));
    ASSERT_TRUE(becomes_optimised([] { load_deeper(&kValue); }));
    EXPECT_EQ(privbox::invoke(hidden(&load_deeper), nullptr), kValue + 1);
    EXPECT_EQ(std::pair(fault_pc, fault_caller), native);
  });
}

TEST(Optimised, APointerWithItsTopBitSetFaultsAndKeepsIt) {
  in_child([] {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t*, void* frame) {
      greg_t& pointer = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs[REG_RDI];
      fault_caller = std::exchange(pointer, reinterpret_cast<greg_t>(&kValue));
    };
    sigaction(SIGSEGV, &action, nullptr);
    ASSERT_TRUE(becomes_optimised([] { load_deeper(&kValue); }));
    const greg_t wild = reinterpret_cast<greg_t>(&kValue) | INT64_MIN;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    EXPECT_EQ(privbox::invoke(hidden(&load_deeper), reinterpret_cast<long*>(wild)), kValue + 1);
    EXPECT_EQ(fault_caller, wild);
  });
}

TEST(Optimised, AHandlerCanChangeAnInlinedFunctionsReturnAddress) {
  in_child([] {
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int, siginfo_t* info, void* frame) {
      constexpr int kIncLength = 3;
      const greg_t stack = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs[REG_RSP];
      reinterpret_cast<greg_t*>(stack)[1] += kIncLength;
      mprotect(info->si_addr, 1, PROT_READ);
    };
    sigaction(SIGSEGV, &action, nullptr);
    auto* zero = static_cast<long*>(mmap(nullptr, 8, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    ASSERT_TRUE(becomes_optimised([] { hidden (&load_plus_one)(&kValue); }));
    EXPECT_EQ(privbox::invoke(hidden(&load_plus_one), zero), 0);
  });
}

// It takes several steps to optimise, and each of these comes between two of them at some time.
TEST(Optimised, NewCodeAnUnloadOrAForkCanComeBetweenTheSteps) {
  static const auto work = [] {
    for (int call = 0; call < 20000; ++call) apply(twice, 1);
    for (int call = 0; call < 50; ++call) ASSERT_EQ(count_to_5000(), 5000);
  };
  void (*const disturbances[])(long) = {
      [](long turn) {
        const void* rare = rare_functions + 8 * turn;
        EXPECT_EQ(apply(reinterpret_cast<long (*)(long)>(const_cast<void*>(rare)), 4), 5);
      },
      [](long /*turn*/) {
        void* library = dlopen(PLUGIN_1, RTLD_NOW);
        int ring = 0;
        EXPECT_EQ(reinterpret_cast<int (*)(int*)>(dlsym(library, "answer"))(&ring), 1);
        dlclose(library);
      },
      [](long /*turn*/) { in_child([] { EXPECT_TRUE(count_to_5000() == 5000 && is_boxed()); }); },
  };
  for (const auto disturb : disturbances) {
    in_child([disturb] {
      privbox::invoke([disturb] {
        for (long turn = 0; turn < 40; ++turn) {
          work();
          if (turn % 3 == 0) disturb(turn);
        }
        EXPECT_TRUE(is_boxed());
      });
    });
  }
}

[[gnu::noinline]] int ask(int (*answer)(int*)) {
  int ring = 0;
  return hidden(hidden(answer)(&ring));
}

TEST(Optimised, AnotherLibraryCanTakeAHotOnesPlace) {
  in_child([] {
    for (const auto& [path, first_answer] : {std::pair(PLUGIN_1, 1), std::pair(PLUGIN_2, 2)}) {
      void* library = dlopen(path, RTLD_NOW);
      auto* answer = reinterpret_cast<int (*)(int*)>(dlsym(library, "answer"));
      EXPECT_EQ(privbox::invoke(ask, answer), first_answer);
      ASSERT_TRUE(becomes_optimised([=] { ask(answer); }));
      dlclose(library);
    }
  });
}

}  // namespace
