// SPDX-License-Identifier: MIT
// A server to debug. It obeys one letter of its input at a time, and answers with its ring.
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <privbox.hpp>
#include <thread>

extern "C" const char faulting_store[];

namespace subject {

volatile long sink;

int ring() {
  int selector = 0;
  asm volatile("mov %%cs, %0" : "=r"(selector));
  return selector & 3;
}

[[gnu::noinline]] void leaf(long value) { sink = value; }

// r10 is one of the registers that a box keeps in memory.
[[gnu::noinline]] void crash() {
  asm volatile("mov $0x1010, %%r10d; .globl faulting_store; faulting_store: movl $1, 0x18"
               :
               :
               : "r10", "memory");
}

[[gnu::noinline]] void compute() {
  const std::clock_t end = std::clock() + CLOCKS_PER_SEC / 2;
  while (std::clock() < end) {
    for (long round = 0; round < 1000000; ++round) sink = sink + round;
  }
}

[[gnu::noinline]] void format() {
  std::array<char, 32> text{};
  for (long round = 40; round < 50; ++round) {
    leaf(round);
    std::snprintf(text.data(), text.size(), "%ld", round);
  }
}

[[gnu::noinline]] void overrun() {
  auto* block = static_cast<volatile char*>(std::malloc(8));
  block[sink + 8] = 1;
  std::free(const_cast<char*>(block));
}

[[gnu::noinline]] void sleep_for_good() {
  for (;;) pause();
}

// Returns once the thread sleeps in its box.
void start_sleeper() {
  const auto calls = privbox::stats().gate_calls;
  std::thread(privbox::boxed<sleep_for_good>).detach();
  while (privbox::stats().gate_calls == calls) usleep(1000);
  usleep(100000);
}

[[gnu::noinline]] void obey(char letter) {
  switch (letter) {
    case 'a': std::abort();
    case 'c': compute(); break;
    case 'd': std::signal(SIGSEGV, SIG_DFL); break;
    case 'f': format(); break;
    case 'g': syscall(SYS_getppid); break;
    case 'l': leaf(42); break;
    case 'o': overrun(); break;
    case 's': crash(); break;
    case 't': privbox::outside(start_sleeper); break;
    case 'u': sink = 1 << (sink + 40); break;
    default: break;
  }
  const std::array<char, 7> answer = {'r', 'i', 'n', 'g', ' ', static_cast<char>('0' + ring()),
                                      '\n'};
  if (write(1, answer.data(), answer.size()) < 0) std::abort();
}

[[gnu::noinline]] void serve() {
  for (char letter = 0; read(0, &letter, 1) == 1 && letter != '.';) obey(letter);
}

}  // namespace subject

int main() {
  struct sigaction action {};
  sigaction(SIGABRT, nullptr, &action);
  if (action.sa_handler != SIG_DFL || action.sa_flags != 0) return 3;
  // One boxed call, and another for each full stop.
  privbox::boxed<subject::serve>();
  privbox::boxed<subject::serve>();
  std::puts("done");
}
