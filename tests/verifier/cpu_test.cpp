// SPDX-License-Identifier: MIT
// The tables come from Zydis, so a mistake of Zydis's would pass a comparison with it. This test
// single-steps each form on the real CPU, in ring 3, and watches its length, the registers that it
// writes and the memory that it touches.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <csetjmp>
#include <csignal>
#include <iostream>
#include <privbox/verify.hpp>

#include "encodings.hpp"
#include "harness.hpp"

// Loads the 16 registers from `values`, and runs the instruction at `code` with the trap flag set.
extern "C" [[noreturn]] void privbox_test_step(const uint64_t* values, const void* code);
asm(R"(
  .pushsection .text
privbox_test_step:
  mov %ss, %eax
  push %rax
  push 32(%rdi)
  push $0x302
  mov %cs, %eax
  push %rax
  push %rsi
  .set .Lslot, 0
  .irp name, rax, rcx, rdx, rbx, rax, rbp, rsi, rax, r8, r9, r10, r11, r12, r13, r14, r15
  mov .Lslot(%rdi), %\name
  .set .Lslot, .Lslot + 8
  .endr
  mov (%rdi), %rax
  mov 56(%rdi), %rdi
  iretq
  .popsection
)");

namespace privbox::testing {
namespace {

constexpr std::array kContextIndex = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                      REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                      REG_R12, REG_R13, REG_R14, REG_R15};
constexpr size_t kPage = 0x1000;
constexpr size_t kWidestOperand = 64;
sigjmp_buf resume;
mcontext_t stopped;

void on_signal(int signal, siginfo_t* /*info*/, void* context) {
  stopped = static_cast<ucontext_t*>(context)->uc_mcontext;
  siglongjmp(resume, signal);
}

class Cpu : public ::testing::Test {
 protected:
  // A page of code, a page of data amid forbidden ones, and the signal stack.
  void SetUp() override {
    void* memory = mmap(nullptr, kSize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    ASSERT_NE(memory, MAP_FAILED);
    code_ = static_cast<uint8_t*>(memory);
    data_ = code_ + 4 * kPage;
    const stack_t stack{code_ + kSize / 2, 0, kSize / 2};
    ASSERT_EQ(mprotect(code_, kPage, PROT_READ | PROT_WRITE | PROT_EXEC), 0);
    ASSERT_EQ(mprotect(data_, kPage, PROT_READ | PROT_WRITE), 0);
    ASSERT_EQ(mprotect(stack.ss_sp, stack.ss_size, PROT_READ | PROT_WRITE), 0);
    ASSERT_EQ(sigaltstack(&stack, nullptr), 0);
    struct sigaction action {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (const int signal : {SIGTRAP, SIGILL, SIGSEGV, SIGBUS, SIGFPE})
      sigaction(signal, &action, nullptr);
  }

  // Each reg and each rm once, each reg with [rbx] and with [rbx + disp32] through a SIB, and
  // whatever reaches a form not yet run.
  void sweep(const Head& head) {
    Encoding e(head);
    e.sib() = 0x23;
    for (unsigned opcode = 0; opcode < 256; ++opcode) {
      if (extends_head(head, opcode)) continue;
      e.opcode() = opcode;
      for (unsigned i = 0; i < 80; ++i) {
        e.modrm() = i < 64 ? 0xc0 + i : i % 8 << 3 | (i < 72 ? 0x03 : 0x84);
        privbox_insn insn;
        if (privbox_decode(e.bytes.data(), e.bytes.size(), &insn) == 0) continue;
        const bool wanted = i >= 64 || (i / 8 + 3) % 8 == i % 8 || !ran_[insn.form - privbox_forms];
        const bool indexed = insn.has_memory != 0 && insn.index != PRIVBOX_NO_REGISTER;
        if (wanted && !indexed && insn.form->kind < PRIVBOX_KIND_TRAP) step(e, insn);
        if (insn.form->has_modrm == 0) break;
      }
    }
  }

  // Only the registers in the set `addresses` lead to memory: to `operand`, once `displacement` is
  // added. The others differ from each other, and point at forbidden pages.
  int execute(std::span<const uint8_t> code, uint32_t addresses, uint8_t* operand,
              int64_t displacement = 0) {
    std::copy(code.begin(), code.end(), code_);
    std::fill_n(operand, kWidestOperand, 0);
    for (size_t i = 0; i < values_.size(); ++i) {
      values_[i] = (addresses >> i & 1) != 0
                       ? reinterpret_cast<uintptr_t>(operand) - displacement
                       : reinterpret_cast<uintptr_t>(data_) + 4 * kPage + 0x540 * i;
    }
    const int signal = sigsetjmp(resume, 0);
    if (signal == 0) privbox_test_step(values_.data(), code_);
    return signal;
  }

  void step(const Encoding& e, const privbox_insn& insn) {
    const bool string = insn.form->kind == PRIVBOX_KIND_STRING;
    uint32_t addresses = insn.has_memory != 0 ? 1U << insn.base : 0;
    if (string) addresses = insn.form->implicit & (1U << PRIVBOX_RSI | 1U << PRIVBOX_RDI);
    for (uint8_t* operand : {data_, data_ + kPage - kWidestOperand}) {
      judge(e, insn, execute(e.bytes, addresses, operand, string ? 0 : insn.displacement));
      if (addresses == 0) break;
    }
  }

  void judge(const Encoding& e, const privbox_insn& insn, int signal) {
    // The CPU lacks the instruction.
    if (signal == SIGILL && stopped.gregs[REG_RIP] == reinterpret_cast<intptr_t>(code_)) return;
    // A division by the operand's zero, or one that overflows.
    if (signal == SIGFPE && (insn.opcode == 0xf6 || insn.opcode == 0xf7)) return;
    const std::string name = to_hex({e.bytes.data(), insn.length});
    ASSERT_EQ(signal, SIGTRAP) << name;
    const auto advance = stopped.gregs[REG_RIP] - reinterpret_cast<intptr_t>(code_);
    // A repeated string instruction traps after one round.
    if (insn.form->kind != PRIVBOX_KIND_STRING || advance != 0) {
      EXPECT_EQ(advance, insn.length) << name;
    }
    uint32_t changed = 0;
    for (size_t i = 0; i < values_.size(); ++i) {
      if (static_cast<uint64_t>(stopped.gregs[kContextIndex[i]]) != values_[i]) changed |= 1U << i;
    }
    EXPECT_EQ(changed & ~privbox_registers(&insn, PRIVBOX_USE_WRITTEN), 0U) << name;
    ran_[insn.form - privbox_forms] = true;
    ++steps_;
  }

  static constexpr size_t kSize = 0x40000;
  uint8_t* code_ = nullptr;
  uint8_t* data_ = nullptr;
  std::array<uint64_t, 16> values_{};
  std::vector<bool> ran_ = std::vector<bool>(std::size(privbox_forms));
  size_t steps_ = 0;
};

TEST_F(Cpu, NoticesAnAccessBesideTheOperand) {
  constexpr uint32_t rbx = 1U << 3;
  uint8_t* last = data_ + kPage - kWidestOperand;
  EXPECT_EQ(execute(assemble("mov rax, [rbx + 56]"), rbx, last), SIGTRAP);
  for (const char* source : {"mov rax, [rbx + 57]", "bt [rbx], rax", "fnsave [rbx]", "push rbx"})
    EXPECT_EQ(execute(assemble(source), rbx, last), SIGSEGV) << source;
}

TEST_F(Cpu, TouchesOnlyWhatTheTablesList) {
  uint64_t heads = 0;
  const auto sample = [&](uint32_t one_in) {
    return [&, one_in](const Head& head) {
      if (head.plain || scatter(++heads) % one_in == 0) sweep(head);
    };
  };
  for_each_legacy_head(sample(8));
  for_each_vex_head(sample(64));
  if (__builtin_cpu_supports("avx512f")) {
    for_each_evex_head(sample(4096));
  } else {
    std::cout << "EVEX forms skipped: this CPU has no AVX-512\n";
  }
  const auto forms = std::count(ran_.begin(), ran_.end(), true);
  std::cout << steps_ << " encodings of " << forms << " forms, of " << ran_.size()
            << ", ran on this CPU\n";
  EXPECT_GT(forms, 850);
}

}  // namespace
}  // namespace privbox::testing
