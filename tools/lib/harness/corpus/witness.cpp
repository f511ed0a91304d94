// SPDX-License-Identifier: MIT
// Linked into each Csmith program.
#include <sys/time.h>

#include <cstdio>
#include <cstdlib>

#include "../../../../jit/common/hints.hpp"

namespace {

// Some of the programs never end.
[[gnu::constructor]] void limit_time() {
  const itimerval limit = {{0, 0}, {0, 50'000}};
  if (std::getenv("CORPUS_LIMIT_TIME") != nullptr) setitimer(ITIMER_VIRTUAL, &limit, nullptr);
}

[[gnu::destructor]] void say_where() {
  std::fputs(privbox::jit::in_box() ? "boxed" : "native", stderr);
}

}  // namespace
