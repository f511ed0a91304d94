// SPDX-License-Identifier: MIT
// An address that is no user memory gives the native signal, siginfo and registers.
#include <sys/mman.h>
#include <ucontext.h>

#include <array>
#include <csignal>
#include <string>
#include <tuple>

#include "support.hpp"

// Each takes the address in rdi. r12 remembers the stack pointer, and r13 the ring. Those that end
// in `sete` reach the address while the flags are live.
#define USE(name, code)                                                                      \
  extern "C" void name(unsigned long);                                                       \
  asm(".pushsection .text; " #name ": mov %rsp, %r12; mov %cs, %r13d; xor %esi, %esi; " code \
      "; xor %eax, %eax; ud2; .popsection")

USE(load, "mov 8(%rdi), %rax");
USE(load_with_flags, "mov 8(%rdi), %rax; sete %cl");
USE(store_with_flags, "mov %rsi, -8(%rdi); sete %cl");
USE(indexed_with_flags, "mov (%rdi, %rsi, 8), %rax; sete %cl");
USE(narrow_index, "mov 8(%rdi, %rsi, 8), %rax");
USE(narrow_base, "mov %rdi, %rbp; mov (%rsi, %rbp), %rax");
USE(rbp_as_narrow_base, "xor %ebp, %ebp; mov (%rbp, %rdi), %rax");
USE(far_field, "mov 0x8000(%rdi), %rax");
USE(displaced_with_flags, "mov %rdi, %r10; mov (%r10), %rax; sete %cl");
USE(after_prefetch, "prefetcht0 (%rdi); mov (%rdi), %rax; sete %cl");
USE(string_with_flags, "mov $1, %ecx; rep stosb; sete %cl");
USE(bit_string, "mov $-70, %r10; lock bts %r10, (%rdi)");
USE(bit_string_from_rbp, "mov %rsp, %rbp; mov $1 << 62, %rsi; bt %rsi, (%rbp)");
USE(through_rbp, "mov %rdi, %rbp; mov (%rbp), %rax");
USE(through_rbp_indexed, "mov %rdi, %rbp; mov (%rbp, %rsi), %rax");
USE(through_rbp_with_flags, "mov %rdi, %rbp; mov (%rbp), %rax; sete %cl");
USE(through_rsp, "mov %rdi, %rsp; mov (%rsp), %rax");
USE(through_rsp_with_flags, "mov %rdi, %rsp; push %rax; sete %cl");
USE(through_computed_rsp, "xor %esp, %esp; add %rdi, %rsp; pop %rax");
USE(through_swapped_rsp, "xchg %rdi, %rsp; pop %rax");
USE(call_it, "call *%rdi");
USE(jump_to_it, "jmp *%rdi");
USE(return_to_it, "push %rdi; ret");

namespace {

struct Use {
  const char* name;
  void (*code)(unsigned long);
};

#define NAMED(name) \
  Use { #name, name }

const std::array kUses = {NAMED(load),
                          NAMED(load_with_flags),
                          NAMED(store_with_flags),
                          NAMED(indexed_with_flags),
                          NAMED(narrow_index),
                          NAMED(narrow_base),
                          NAMED(rbp_as_narrow_base),
                          NAMED(far_field),
                          NAMED(displaced_with_flags),
                          NAMED(after_prefetch),
                          NAMED(string_with_flags),
                          NAMED(bit_string),
                          NAMED(bit_string_from_rbp),
                          NAMED(through_rbp),
                          NAMED(through_rbp_indexed),
                          NAMED(through_rbp_with_flags),
                          NAMED(through_rsp),
                          NAMED(through_rsp_with_flags),
                          NAMED(through_computed_rsp),
                          NAMED(through_swapped_rsp),
                          NAMED(call_it),
                          NAMED(jump_to_it),
                          NAMED(return_to_it)};

struct Fault {
  std::array<long, 7> seen;
  long ring;
};

Fault* fault;

void record(int signal, siginfo_t* info, void* frame) {
  const greg_t* regs = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs;
  const bool is_own_stack = std::abs(regs[REG_RSP] / 2 - regs[REG_R12] / 2) < 4096;
  const bool swapped = regs[REG_RDI] == regs[REG_R12];
  fault->seen = {signal,
                 info->si_code,
                 reinterpret_cast<long>(info->si_addr),
                 regs[REG_RIP],
                 regs[REG_RSP] - (is_own_stack ? regs[REG_R12] : 0),
                 swapped ? 0 : regs[REG_RDI],
                 regs[REG_TRAPNO]};
  fault->ring = regs[REG_R13] & 3;
  _exit(0);
}

template <class Cause>
Fault fault_of(Cause cause) {
  static void* shared =
      mmap(nullptr, sizeof(Fault), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  fault = new (shared) Fault{};
  EXPECT_EQ(0, status_of([&] {
              static std::array<char, 1 << 17> memory;
              const stack_t stack{memory.data(), 0, memory.size()};
              sigaltstack(&stack, nullptr);
              struct sigaction action {};
              action.sa_sigaction = record;
              action.sa_flags = SA_SIGINFO | SA_ONSTACK;
              for (const int signal : {SIGSEGV, SIGBUS, SIGILL})
                sigaction(signal, &action, nullptr);
              cause();
              return 1;
            }));
  return *fault;
}

class BadAddress : public testing::TestWithParam<Use> {};

TEST_P(BadAddress, GivesTheNativeFault) {
  static std::array<long, 4> mapped;
  const auto valid = reinterpret_cast<unsigned long>(&mapped[2]);
  const auto code = GetParam().code;
  for (const unsigned long address : {valid | 1UL << 63, valid | 1UL << 62, 0xffffffff81000000}) {
    const Fault native = fault_of([&] { code(address); });
    const Fault boxed = fault_of([&] { privbox::invoke(code, address); });
    EXPECT_NE(native.seen[0], SIGILL);
    EXPECT_EQ(boxed.seen, native.seen) << std::hex << address;
    EXPECT_EQ(boxed.ring, wants_ring_0() ? 0 : 3);
  }
}

INSTANTIATE_TEST_SUITE_P(Signals, BadAddress, testing::ValuesIn(kUses),
                         [](const auto& test) { return test.param.name; });

}  // namespace
