// SPDX-License-Identifier: MIT
// Checks a password that is kept in each of five ways. A way that the machine lacks is left out.
#include <benchmark/benchmark.h>
#include <privbox/vault.h>
#include <sched.h>
#include <sys/mman.h>

#include <array>
#include <cstdio>
#include <cstring>

#include "../support/posix.hpp"
#include "password.h"

PRIVBOX_VAULT_IMPORT(bench_password);

namespace bench {
namespace {

constexpr std::size_t kPage = 4096;
constexpr std::array<char, PASSWORD_SIZE> kGuess{PASSWORD};

template <class Check>
void add(const char* name, Check check) {
  benchmark::RegisterBenchmark(name, [check](benchmark::State& state) {
    for ([[maybe_unused]] auto turn : state) {
      if (check() != 1) return state.SkipWithError("the password was refused");
    }
  });
}

[[gnu::noinline]] int check_at(const char* password, const char* guess) {
  benchmark::DoNotOptimize(guess);
  return is_password(password, guess);
}

// Between two guards, so that mprotect has no mapping to split or merge: its best case.
char* password_page() {
  auto* page =
      static_cast<char*>(mmap(nullptr, 3 * kPage, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  check(page == MAP_FAILED ? -1 : mprotect(page + kPage, kPage, PROT_READ | PROT_WRITE), "mmap");
  return std::strcpy(page + kPage, PASSWORD);
}

int known_loop() {
  long turns = 498;  // with the loop around it, 1,000 instructions
  asm volatile("1: dec %0; jnz 1b" : "+r"(turns) : : "cc");
  return 1;
}

void add_protection_key() {
  const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  if (key < 0) return std::perror("skipped pku");
  char* page = password_page();
  check(pkey_mprotect(page, kPage, PROT_READ | PROT_WRITE, key), "pkey_mprotect");
  add("pku", [=] {
    pkey_set(key, 0);
    const int right = check_at(page, kGuess.data());
    pkey_set(key, PKEY_DISABLE_ACCESS);
    return right;
  });
}

void add_mprotect() {
  add("mprotect", [page = password_page()] {
    check(mprotect(page, kPage, PROT_READ | PROT_WRITE), "mprotect");
    const int right = check_at(page, kGuess.data());
    check(mprotect(page, kPage, PROT_NONE), "mprotect");
    return right;
  });
}

// The child ends with its pipe, when this process does.
void add_process() {
  std::array<int, 2> there{};
  std::array<int, 2> back{};
  check(pipe(there.data()), "pipe");
  check(pipe(back.data()), "pipe");
  if (check(fork(), "fork") == 0) {
    close(there[1]);
    std::array<char, PASSWORD_SIZE> guess{};
    while (read(there[0], guess.data(), guess.size()) == PASSWORD_SIZE) {
      const char right = static_cast<char>(check_at(PASSWORD, guess.data()));
      if (write(back[1], &right, 1) != 1) break;
    }
    _exit(0);
  }
  add("process", [=] {
    char right = 0;
    check(write(there[1], kGuess.data(), kGuess.size()), "write");
    check(read(back[0], &right, 1), "read");
    return right;
  });
}

void add_privcalls() {
  if (privbox_vault_create(&bench_password, 0) != 0) {
    std::fprintf(stderr, "    skipped privcall: %s\n", privbox_vault_error());
    return;
  }
  add("privcall", [] { return privcall(CHECK_PASSWORD, kGuess.data()); });
  add("empty_privcall", [] { return privcall(DO_NOTHING); });
}

// So that the other process is never woken on an idle CPU, which would be slower.
void stay_on_one_cpu() {
  cpu_set_t cpus{};
  CPU_SET(check(sched_getcpu(), "sched_getcpu"), &cpus);
  check(sched_setaffinity(0, sizeof cpus, &cpus), "sched_setaffinity");
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  bench::stay_on_one_cpu();
  bench::add("known_loop", [] { return bench::known_loop(); });
  bench::add("plain", [page = bench::password_page()] {
    return bench::check_at(page, bench::kGuess.data());
  });
  bench::add_protection_key();
  bench::add_mprotect();
  bench::add_process();
  bench::add_privcalls();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
