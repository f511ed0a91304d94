// SPDX-License-Identifier: MIT
// Each test program runs twice: unprotected on any kernel, and with PRIVBOX_TEST_RING=2 in the
// guest.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

inline int expected_level() {
  const char* ring = std::getenv("PRIVBOX_TEST_RING");
  return ring != nullptr && std::string_view(ring) == "2" ? 2 : 3;
}

template <class Body>
void in_child(Body body) {
  std::fflush(nullptr);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    body();
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}
