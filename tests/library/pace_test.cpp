// SPDX-License-Identifier: MIT
// An event loop translates a little in each turn, in mode `auto` or with PRIVBOX_PACE. Without a
// pace, and outside a loop, all code is boxed before it runs.
#include <sys/epoll.h>

#include "support.hpp"

extern "C" long much_code(const long* one);

asm(R"(
.text
much_code:
  xor %eax, %eax
  .rept 4000
  add (%rdi), %rax
  jmp 1f
1:
  .endr
  ret
)");

namespace {

bool has_pace() {
  const char* mode = std::getenv("PRIVBOX_MODE");
  return std::getenv("PRIVBOX_PACE") != nullptr || mode == nullptr ||
         std::string_view(mode) == "auto";
}

[[gnu::noinline]] bool is_boxed_after_much_code() {
  const long one = 1;
  return hidden(&much_code)(&one) == 4000 && privbox::inside();
}

void wait_for_events() {
  static const int events = epoll_create1(0);
  epoll_event event;
  epoll_wait(events, &event, 1, 0);
}

// Each in a child, which has yet to translate that code.
template <class Body>
void in_child(Body body) {
  EXPECT_EQ(0, status_of([&] { return body(), testing::Test::HasFailure(); }));
}

TEST(Pace, AnEventLoopRunsNativelyWhatIsNotReady) {
  if (!has_pace()) GTEST_SKIP() << "this mode has no pace";
  in_child([] {
    int turns_cut_short = 0;
    privbox::invoke([&] {
      do {
        wait_for_events();
      } while (!is_boxed_after_much_code() && ++turns_cut_short < 100);
    });
    EXPECT_GE(turns_cut_short, 2);
    EXPECT_LT(turns_cut_short, 100);
  });
}

TEST(Pace, WithoutOneAnEventLoopStaysInTheBox) {
  if (has_pace()) GTEST_SKIP() << "this mode has a pace";
  in_child([] {
    EXPECT_TRUE(privbox::invoke(
        [] { return wait_for_events(), is_boxed_after_much_code() && is_boxed(); }));
  });
}

TEST(Pace, AFunctionThatDoesNotWaitStaysInTheBox) {
  in_child([] {
    privbox::invoke(wait_for_events);
    EXPECT_TRUE(privbox::invoke(is_boxed_after_much_code));
  });
}

}  // namespace
