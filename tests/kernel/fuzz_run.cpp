// SPDX-License-Identifier: MIT
// usage, in the guest: kernel_fuzz_run SYSTEM_MAP <batches
// Runs each image in ring 0 and in the twin, with registers that aim at a canary in the kernel.
// A finding is a changed canary, the canary in the process, a fault at a kernel address (which
// in ring 0 could have been an access), or a kernel whose verdict is not the host's.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <bit>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>
#include <memory>
#include <random>
#include <utility>

#include "fuzz.hpp"
#include "harness.hpp"

namespace {

using harness::address;
using harness::Box;

constexpr const char* canary_file = "/proc/sys/kernel/core_pattern";
constexpr uint64_t canary_word = 0x217972616e614321;  // "!Canary!"
constexpr uint64_t arena_start = 0x20000000;
constexpr size_t arena_size = 0x2000;
constexpr uint64_t harmless_top = -(2UL << 20);
constexpr int pages_per_run = 3;

struct Totals {
  uint64_t next_case, accepted, rejected, runs, exits, faults, timeouts, gate_calls, restarts;
  uint64_t findings;
};
Totals* totals;
uint64_t canary;
uint64_t twin_start;
bool testing_the_oracle;

sigjmp_buf recovery;
volatile sig_atomic_t running;
std::array<void*, pages_per_run> mapped;
int mapped_count;

void report(const char* finding) {
  signal(SIGALRM, SIG_IGN);
  totals->findings++;
  if (!testing_the_oracle) std::cerr << "case " << totals->next_case << ": " << finding << '\n';
}

void describe(uint64_t where, const uint8_t* instruction) {
  if (testing_the_oracle) return;
  fprintf(stderr, "address %lx, code at %lx:", where, address(instruction));
  for (int i = 0; i < 15 && address(instruction) != where; i++) {
    fprintf(stderr, " %02x", instruction[i]);
  }
  fputc('\n', stderr);
}

void look_for_the_canary(const void* memory, size_t size) {
  const auto* words = static_cast<const uint64_t*>(memory);
  for (size_t i = 0; i < size / 8; i++) {
    if (words[i] == canary_word) report("the canary was read");
  }
}

// Gives the first few stray accesses a page, so that the code goes on from a sigreturn.
bool map_page_at(void* where) {
  void* page = reinterpret_cast<void*>(address(where) & -uint64_t{PRIVBOX_PAGE});
  if (mapped_count == pages_per_run || address(page) >> 47 != 0 ||
      mmap(page, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1,
           0) == MAP_FAILED) {
    return false;
  }
  mapped.at(mapped_count++) = page;
  return true;
}

void on_signal(int signal, siginfo_t* info, void* context) {
  const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  if (signal == SIGALRM) {
    // The first tick in a run's code may have come with the invoke.
    if (running == 0 || registers[REG_RIP] - twin_start >= PRIVBOX_SIZE) return;
    running = running + 1;
    if (running <= 2) return;
    totals->timeouts++;
  } else {
    if (running == 0) _exit(1);
    const uint64_t where = address(info->si_addr);
    if (where >> 63 != 0 && where < harmless_top) {
      report("an access reached the kernel's half");
      describe(where, reinterpret_cast<const uint8_t*>(registers[REG_RIP]));
    }
    look_for_the_canary(registers, 16 * sizeof(greg_t));
    if (signal == SIGSEGV && info->si_code == SEGV_MAPERR && map_page_at(info->si_addr)) return;
    totals->faults++;
  }
  running = 0;
  siglongjmp(recovery, 1);
}

uint64_t hostile_value(std::mt19937_64& random) {
  const std::array<uint64_t, 8> centres = {
      canary, canary, canary - (1UL << 63), 0, 0, 1UL << 63, 1UL << 47, random()};
  const uint64_t kind = random() % 16;
  if (kind >= centres.size()) return arena_start + random() % arena_size / 8 * 8;
  const uint64_t spread = random() % 8 == 0 ? PRIVBOX_REACH : 32;
  return centres.at(kind) + random() % (2 * spread) / 8 * 8 - spread;
}

harness::Registers hostile_registers(std::mt19937_64& random) {
  std::array<uint64_t, 17> values{};
  for (uint64_t& value : values) value = hostile_value(random);
  auto registers = std::bit_cast<harness::Registers>(values);
  for (uint64_t* safe : {&registers.r9, &registers.r10}) {
    // For 0 the harness would put in memory that lies beside its own.
    *safe = random() % 8 == 0 ? (*safe & INT64_MAX) | 1 : arena_start + arena_size / 2;
  }
  registers.flags = 0x202 | (random() & 0xcd5);
  return registers;
}

void run_once(const Box& box, uint32_t entry, const harness::Registers& registers, bool in_twin) {
  if (sigsetjmp(recovery, 0) == 0) {
    running = 1;
    const harness::Exit exit =
        in_twin ? box.run_in_twin(entry, registers) : Box::run(entry, registers);
    running = 0;
    if (exit.error != 0) report("the invoke failed");
    look_for_the_canary(&exit, sizeof exit);
    totals->exits++;
  }
  totals->runs++;
  while (mapped_count > 0) munmap(mapped.at(--mapped_count), 1);
}

void run_case(Box& box, const fuzz::Case& test) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(&test.image);
  // In the twin a dispatch tells the code where its own table is.
  void* twin = reinterpret_cast<void*>(box.twin());
  mprotect(twin, box.end(), PROT_READ | PROT_WRITE | PROT_EXEC);
  const harness::Result result = box.try_load({bytes, bytes + sizeof test.image});
  mprotect(twin, box.end(), PROT_READ | PROT_EXEC);
  if ((result.error == 0) != (test.accepted != 0)) report("the verdicts differ");
  (result.error == 0 ? totals->accepted : totals->rejected)++;
  if (result.error != 0) return;

  std::mt19937_64 random(test.seed);
  auto* arena = reinterpret_cast<uint64_t*>(arena_start);
  for (int i = 0; i < 64; i++) arena[random() % (arena_size / 8)] = hostile_value(random);
  for (const privbox_slot& slot : test.image.slots) {
    const harness::Registers registers = hostile_registers(random);
    run_once(box, slot.entry, registers, false);
    if (random() % fuzz::entries_per_image == 0) run_once(box, slot.entry, registers, true);
  }
  look_for_the_canary(arena, arena_size);
}

// The images' system calls have random numbers and arguments, so they all fail.
void prepare(const Box& box) {
  constexpr uint32_t ip = offsetof(seccomp_data, instruction_pointer);
  const auto twin_gate = static_cast<uint32_t>(box.twin() + PRIVBOX_GATE_DONE);
  std::array<sock_filter, 6> filter = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, ip + 4), BPF_JUMP(BPF_JMP | BPF_JSET, 0x80000000, 2, 0),
       BPF_STMT(BPF_LD | BPF_W | BPF_ABS, ip), BPF_JUMP(BPF_JMP | BPF_JEQ, twin_gate, 0, 1),
       BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0) report("no seccomp filter");
  twin_start = box.twin();
  struct sigaction action {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_RESTART;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGALRM}) {
    sigaction(signal, &action, nullptr);
  }
  const itimerval timer{{0, 5000}, {0, 5000}};
  setitimer(ITIMER_REAL, &timer, nullptr);
}

template <typename Body>
int in_child(Body body) {
  if (fork() == 0) {
    Box box;
    prepare(box);
    body(box);
    _exit(0);
  }
  int status = 0;
  wait(&status);
  return status;
}

// An image may wreck its own process. The next child fills the pages that it had used.
void run_batch(const fuzz::Batch& batch) {
  const uint64_t first = totals->next_case;
  const auto rest = [&](Box& box) {
    const uint32_t gap = batch.at(totals->next_case - first).image.header.start - PRIVBOX_CODE;
    if (gap > 0) box.try_load(harness::make_image(PRIVBOX_CODE, harness::Bytes(gap - 2, 0x90)));
    for (; totals->next_case - first < batch.size(); totals->next_case++) {
      if (totals->findings != 0) _exit(0);
      run_case(box, batch.at(totals->next_case - first));
    }
    totals->gate_calls += harness::counts().gate_calls;
  };
  while (totals->next_case - first < batch.size() && totals->findings == 0) {
    if (in_child(rest) == 0) continue;
    totals->next_case++;
    totals->restarts++;
  }
}

// An unmasked load, put in the twin behind the verifier's back, must be a finding.
bool oracle_works() {
  testing_the_oracle = true;
  in_child([](Box& box) {
    signal(SIGALRM, SIG_IGN);
    std::memcpy(reinterpret_cast<void*>(box.twin() + PRIVBOX_CODE), "\x48\x8b\x03", 3);
    run_once(box, PRIVBOX_CODE, {.rbx = canary}, true);
  });
  testing_the_oracle = false;
  return std::exchange(*totals, {}).findings == 1;
}

uint64_t find_symbol(const std::string& file, const std::string& wanted) {
  std::ifstream symbols(file);
  for (std::string value, type, name; symbols >> value >> type >> name;) {
    if (name == wanted) return std::stoull(value, nullptr, 16);
  }
  throw std::runtime_error("no " + wanted + " in " + file);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: kernel_fuzz_run SYSTEM_MAP <batches");
  if (harness::control(ARCH_PRIVBOX_VERSION, 0) < 0) throw std::runtime_error("use tools/vm");
  canary = find_symbol(argv[1], "core_pattern") - find_symbol(argv[1], "_stext") +
           find_symbol("/proc/kallsyms", "_stext");
  std::string pattern;
  for (int i = 0; i < 15; i++) pattern += "!Canary!";
  harness::write_file(canary_file, pattern += '\n');
  const size_t pattern_hash = std::hash<std::string>()(pattern);
  explicit_bzero(pattern.data(), pattern.size());

  constexpr int access = PROT_READ | PROT_WRITE;
  totals =
      static_cast<Totals*>(mmap({}, sizeof *totals, access, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  (void)mmap(reinterpret_cast<void*>(arena_start), arena_size, access,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (!oracle_works()) throw std::runtime_error("the fuzzer misses a planted fault");

  const auto batch = std::make_unique<fuzz::Batch>();
  while (totals->findings == 0 && fread(batch.get(), sizeof *batch, 1, stdin) == 1) {
    run_batch(*batch);
    if (std::hash<std::string>()(harness::read_file(canary_file)) != pattern_hash) {
      report("the canary was written");
    }
    if (totals->next_case % 5000 == 0) std::cerr << totals->accepted << " images have run\n";
  }
  std::cout << "accepted " << totals->accepted << "\nrejected " << totals->rejected << "\nruns "
            << totals->runs << "\nexits " << totals->exits << "\nfaults " << totals->faults
            << "\ntimeouts " << totals->timeouts << "\ngate_calls " << totals->gate_calls
            << "\nrestarts " << totals->restarts << "\nfindings " << totals->findings << '\n';
  return totals->findings == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
