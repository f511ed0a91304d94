// SPDX-License-Identifier: MIT
// A box goes on working beside domains.
#include "beside.hpp"

#include <dlfcn.h>

#include <atomic>
#include <csetjmp>
#include <thread>

namespace {

TEST_F(Beside, ABoxMakesADomainCallsItAndIsCalledBack) {
  in_own_process([ring_0 = reaches_ring_0()] {
    privbox::invoke([&] {
      domain one = make();
      EXPECT_TRUE(is_boxed(ring_0));
      const auto back = *one.callback<int()>(
          [&] { return !privbox::inside() && privbox::invoke(is_boxed, ring_0) ? 7 : 0; });
      EXPECT_EQ(*one.call([back] { return privbox::invoke(is_boxed, false) ? 0 : back(); }), 7);
      EXPECT_FALSE(domain::inside());
      EXPECT_TRUE(is_boxed(ring_0));
      static jmp_buf out;
      const auto jump = *one.callback<void()>([] { longjmp(out, 1); });
      if (setjmp(out) == 0) static_cast<void>(one.call(jump));
      EXPECT_TRUE(is_boxed(ring_0));
    });
  });
}

TEST_F(Beside, ABoxStaysOneThroughWhatTheMonitorHasPatched) {
  in_own_process([ring_0 = reaches_ring_0()] {
    const domain one = make();
    // glibc's write gets a stand-in for this.
    EXPECT_EQ(*one.call([] { return write(-1, "", 1); }), -1);
    privbox::invoke([&] {
      const auto work = [] { return write(-1, "", 1) + close(dup(0)); };
      for (int round = 0; round < 3; ++round) {
        const auto before = privbox::stats().side_exits;
        for (int count = 0; count < 100; ++count) ASSERT_EQ(work(), -1);
        if (round == 2) {
          EXPECT_LT(privbox::stats().side_exits - before, 20U);
        }
      }
      EXPECT_EQ(strverscmp("bound lazily 9", "bound lazily 10") < 0, is_boxed(ring_0));
      void* library = dlopen(PLUGIN, RTLD_LAZY);
      EXPECT_GT(reinterpret_cast<long (*)()>(dlsym(library, "seconds"))(), 0);
      EXPECT_TRUE(is_boxed(ring_0));
      EXPECT_EQ(in_child([&] { return one.call([] { return 3; }).value() + is_boxed(ring_0); }), 4);
      EXPECT_TRUE(is_boxed(ring_0));
    });
  });
}

TEST_F(Beside, ABoxThatClosesADescriptorTakesItFromTheDomain) {
  in_own_process([ring_0 = reaches_ring_0()] {
    const domain one = make();
    const int given = *one.share(open("/dev/null", O_WRONLY));
    privbox::invoke([&] {
      close(given);
      EXPECT_EQ(open("/dev/null", O_WRONLY), given);
      EXPECT_TRUE(is_boxed(ring_0));
    });
    EXPECT_EQ(call_from(one, SYS_write, given, "x", 1), -EBADF);
  });
}

std::atomic<int> spinning;
std::atomic<int> handled;

// Counts those that show the program's own address, and not the twin's.
void note_signal(int, siginfo_t*, void* frame) {
  Dl_info where;
  const auto ip = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs[REG_RIP];
  handled = dladdr(reinterpret_cast<void*>(ip), &where) != 0 ? 1 : -1;
}

TEST_F(Beside, AHandlerInterruptsABoxAsBefore) {
  in_own_process([ring_0 = reaches_ring_0()] {
    struct sigaction action {};
    action.sa_sigaction = note_signal;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGUSR1, &action, nullptr);
    const domain one = make();
    // As glibc sets its own, past the runtime's sigaction.
    reinterpret_cast<decltype(&sigaction)>(dlvsym(RTLD_NEXT, "__libc_sigaction", "GLIBC_PRIVATE"))(
        SIGUSR2, &action, nullptr);
    for (const int number : {SIGUSR1, SIGUSR2}) {
      for (const bool uses_domain : {false, true}) {
        spinning = handled = 0;
        std::thread thread([&] {
          if (uses_domain) one.call([] {}).value();
          EXPECT_TRUE(privbox::invoke([&] {
            while (handled == 0) spinning = 1;
            return is_boxed(ring_0);
          }));
        });
        while (spinning == 0) usleep(1000);
        pthread_kill(thread.native_handle(), number);
        thread.join();
        EXPECT_EQ(handled, 1) << number << ' ' << uses_domain;
      }
      struct sigaction now {};
      sigaction(number, nullptr, &now);
      EXPECT_EQ(now.sa_sigaction, &note_signal);
    }
  });
}

TEST_F(Beside, AHandlerOnItsOwnStackEntersNoBox) {
  in_own_process([] {
    static char memory[1 << 17];
    make().call([] {}).value();
    const stack_t stack{memory, 0, sizeof memory};
    sigaltstack(&stack, nullptr);
    for (const int flags : {0, SA_ONSTACK}) {
      struct sigaction action {};
      action.sa_handler = [](int) { handled = privbox::invoke(is_boxed, false) ? 1 : -1; };
      action.sa_flags = flags;
      sigaction(SIGUSR1, &action, nullptr);
      raise(SIGUSR1);
      EXPECT_EQ(handled, flags == 0 ? 1 : -1);
    }
  });
}

}  // namespace
