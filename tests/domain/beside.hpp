// SPDX-License-Identifier: MIT
// For the tests of a domain beside a box or a vault. PRIVBOX_MODE says which kind of box.
#pragma once

#include <privbox.hpp>

#include "attack.hpp"

class Beside : public Bypass {
 protected:
  void SetUp() override {
    Bypass::SetUp();
    if (std::getenv("PRIVBOX_MODE") == nullptr) GTEST_SKIP() << "PRIVBOX_MODE names no box";
  }

  // This process starts no monitor.
  template <class Body>
  static void in_own_process(Body body) {
    const auto run = [&] { return alarm(120), body(), std::fflush(stdout), HasFailure() ? 1 : 0; };
    EXPECT_EQ(in_child(run), 0);
  }
};

// With dispatch, the kernel keeps a thread that has used a domain in the twin.
inline bool reaches_ring_0() {
  const char* way = std::getenv("PRIVBOX_INTERCEPT");
  return privbox::mode() == privbox::Mode::kernel &&
         (way == nullptr || way != std::string("dispatch"));
}

// Whether the caller is boxed, and in ring 0 if that is asked for.
[[gnu::noinline]] inline bool is_boxed(bool in_ring_0) {
  int selector = 0;
  asm volatile("mov %%cs, %0" : "=r"(selector));
  return privbox::inside() && (!in_ring_0 || (selector & 3) == 0);
}
