// SPDX-License-Identifier: MIT
// A program without Privbox, for `privbox run` to box. Each part prints where it ran.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>
#include <threads.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

#include "../../jit/common/hints.hpp"

namespace {

void say(const char* who) {
  std::printf("%s %s\n", who, privbox::jit::in_box() ? "boxed" : "native");
  std::fflush(stdout);
}

using Clock = std::chrono::steady_clock;

void make_many_calls() {
  for (int call = 0; call < 5000; ++call) getppid();
}

// Too long for a box on any CPU, since the limits are in null system calls.
Clock::duration long_gap() {
  auto null_call = Clock::duration::max();
  for (int round = 0; round < 8; ++round) {
    const auto start = Clock::now();
    getppid();
    null_call = std::min(null_call, Clock::now() - start);
  }
  return 1500 * null_call;
}

void compute() {
  const auto gap = long_gap();
  for (int call = 0; call < 300; ++call) {
    getppid();
    for (const auto end = Clock::now() + gap; Clock::now() < end;) continue;
  }
}

void in_thread(void* (*routine)(void*)) {
  pthread_t thread{};
  pthread_create(&thread, nullptr, routine, nullptr);
  pthread_join(thread, nullptr);
}

void start_threads() {
  in_thread([](void* none) { return say("pthread_create"), none; });
  thrd_t thread{};
  int result = 0;
  thrd_create(
      &thread, [](void*) { return say("thrd_create"), 7; }, nullptr);
  if (thrd_join(thread, &result) != thrd_success || result != 7) std::abort();
}

template <class Action>
void in_child(Action action) {
  if (fork() == 0) {
    action();
    _exit(0);
  }
  wait(nullptr);
}

void start_programs(char* self) {
  const auto with = [&](const char* word, auto start) {
    std::array<char*, 4> argv = {self, const_cast<char*>("say"), const_cast<char*>(word), nullptr};
    in_child([&] { start(argv.data()); });
  };
  std::array<char*, 1> empty{};
  in_child([] { say("fork"); });
  with("execv", [&](char** argv) { execv(self, argv); });
  with("execvp", [&](char** argv) { execvp(self, argv); });
  with("execve", [&](char** argv) { execve(self, argv, empty.data()); });
  with("execvpe", [&](char** argv) { execvpe(self, argv, empty.data()); });
  with("execveat", [&](char** argv) { execveat(AT_FDCWD, self, argv, environ, 0); });
  with("fexecve", [&](char** argv) { fexecve(open(self, O_RDONLY), argv, environ); });
  in_child([&] { execl(self, self, "say", "execl", nullptr); });
  in_child([&] { execlp(self, self, "say", "execlp", nullptr); });
  in_child([&] { execle(self, self, "say", "execle", nullptr, empty.data()); });
  for (const auto spawn : {posix_spawn, posix_spawnp}) {
    with(spawn == posix_spawn ? "posix_spawn" : "posix_spawnp", [&](char** argv) {
      if (spawn(nullptr, self, nullptr, nullptr, argv, environ) == 0) wait(nullptr);
    });
  }
  setenv("SELF", self, 1);
  if (WEXITSTATUS(std::system("\"$SELF\" say 'system'; exit 5")) != 5) std::abort();
  FILE* pipe = popen("\"$SELF\" say popen", "r");
  for (int letter = 0; (letter = std::fgetc(pipe)) != EOF;) std::putchar(letter);
  if (pclose(pipe) != 0) std::abort();
}

[[gnu::noinline]] void call_in_child_of_vfork() {
  if (vfork() == 0) {  // NOLINT(bugprone-unsafe-functions)
    make_many_calls();
    say("child");
    _exit(0);
  }
  wait(nullptr);
}

}  // namespace

namespace shapes {

[[gnu::noipa]] void ask_processor(int times) {
  for (int time = 0; time < times; ++time) asm volatile("cpuid" : : : "rax", "rbx", "rcx", "rdx");
}

[[gnu::noipa]] void ask_twice() {
  getppid();
  getuid();
  asm volatile("");
}

[[gnu::noipa]] void busy_loop(int rounds) {
  for (int round = 0; round < rounds; ++round) {
    ask_twice();
    getppid();
  }
}

[[gnu::noipa]] void slow_loop() {
  for (int round = 0; round < 3000; ++round) {
    getpid();
    for (int step = 0; step < 100'000; ++step) asm volatile("");
  }
}

}  // namespace shapes

int main(int argc, char** argv) {
  const std::string_view part = argc > 1 ? argv[1] : "";
  if (part == "say") say(argv[2]);
  if (part == "threads") start_threads();
  if (part == "programs") start_programs(argv[0]);
  if (part == "system") return WEXITSTATUS(std::system(argv[2]));
  if (part == "cpuid") shapes::ask_processor(1234);
  if (part == "shapes") {
    in_thread([](void* none) { return shapes::slow_loop(), none; });
    shapes::busy_loop(200'000);
  }
  if (part == "loops") {
    compute();
    say("computing");
    in_thread([](void* none) { return make_many_calls(), say("calling"), none; });
    say("waiting");
  }
  if (part == "phases") {
    const auto gap = long_gap();
    make_many_calls();
    say("calling");
    for (int calls = 0; calls < 10'000 && privbox::jit::in_box(); ++calls) {
      // Sleep counts as time between calls, and costs the test no CPU.
      getppid();
      std::this_thread::sleep_for(gap);
    }
    say("resting");
  }
  if (part == "vfork") {
    call_in_child_of_vfork();
    say("parent");
    make_many_calls();
    say("calling");
  }
  if (part == "dlerror") {
    dlopen("/no/such/library.so", RTLD_NOW);
    getuid();
    std::puts(dlerror() != nullptr ? "kept" : "lost");
  }
  return 0;
}
