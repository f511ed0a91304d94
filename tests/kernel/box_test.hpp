// SPDX-License-Identifier: MIT
// A process has one box for life, so each test runs in a child of its own.
#pragma once

#include <gtest/gtest.h>
#include <linux/filter.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "harness.hpp"

namespace harness {

using namespace asmjit::x86;  // register names

// Starts a child that ends with status 0 if the body raises no test failure.
pid_t spawn(const std::function<void()>& body);
// The child's wait status. Kills it after ten minutes.
int finish(pid_t child);
inline int in_child(const std::function<void()>& body) { return finish(spawn(body)); }
// For a child that never ends. It would outlive its parent once it has changed its user.
void dismiss(pid_t child);
// Fails too if the body leaves a process behind.
void test_in_child(void (*body)());

#define BOX_TEST(suite, name)                                 \
  void suite##_##name##_body();                               \
  TEST(suite, name) { test_in_child(suite##_##name##_body); } \
  void suite##_##name##_body()

inline void nothing(Code& /*code*/) {}

// Zeroed memory that a fork shares.
template <typename T>
T* shared() {
  return static_cast<T*>(
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

using Handler = void (*)(int, siginfo_t*, void*);
void handle(int signal, Handler handler, int flags = 0);
inline greg_t* registers_of(void* context) {
  return static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
}
// SIGALRM at this interval; 0 stops it.
void tick_every(long microseconds);
void wait_until(const std::function<bool()>& condition);
void wait_until_asleep(pid_t task);
void pin_to_cpu(int cpu);
void become_nobody();
void install_filter(std::vector<sock_filter> filter, uint32_t flags = 0);

// Puts a sysctl back when it goes.
class Sysctl {
 public:
  Sysctl(const std::string& name, const std::string& value)
      : path_("/proc/sys/kernel/" + name), before_(read_file(path_)) {
    write_file(path_, value);
  }
  Sysctl(const Sysctl&) = delete;
  Sysctl& operator=(const Sysctl&) = delete;
  ~Sysctl();

 private:
  std::string path_;
  std::string before_;
};

}  // namespace harness
