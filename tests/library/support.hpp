// SPDX-License-Identifier: MIT
// These tests run under PRIVBOX_MODE=user on the host and PRIVBOX_MODE=kernel in the guest.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <privbox.hpp>
#include <string_view>

inline bool wants_ring_0() {
  static const bool kernel = [] {
    const char* mode = std::getenv("PRIVBOX_MODE");
    return mode != nullptr && std::string_view(mode) == "kernel";
  }();
  return kernel;
}

inline bool optimises_at_once() { return std::getenv("PRIVBOX_WARM_UP") != nullptr; }

[[gnu::always_inline]] inline int ring() {
  int selector = 0;
  asm volatile("mov %%cs, %0" : "=r"(selector));
  return selector & 3;
}

// Translated code, and in mode `kernel` ring 0 as well: the twin does not count there.
[[gnu::always_inline]] inline bool is_boxed() {
  return privbox::inside() && ring() == (wants_ring_0() ? 0 : 3);
}

[[gnu::always_inline]] inline bool is_native() { return !privbox::inside() && ring() == 3; }

// Runs `body` in a child, and returns its wait status. Its result is the exit status.
template <class Body>
int status_of(Body body) {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

inline int killer_of(int status) { return WIFSIGNALED(status) ? WTERMSIG(status) : 0; }

template <class Body>
std::uint64_t side_exits_of(Body body) {
  const std::uint64_t before = privbox::stats().side_exits;
  body();
  return privbox::stats().side_exits - before;
}

template <class T>
T hidden(T value) {
  asm volatile("" : "+r"(value));
  return value;
}
