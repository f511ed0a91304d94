// SPDX-License-Identifier: MIT
#include "machine.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstring>
#include <privbox.hpp>
#include <stdexcept>

#include "../../base/system.hpp"

static_assert(offsetof(MachineState, flags) == 128 && offsetof(MachineState, vectors) == 192);

extern "C" {
MachineState machine_state;
void machine_enter();
void machine_return();
void machine_abandon();
extern std::uint8_t machine_arena[];
extern std::uint8_t machine_arena_end[];
}

// Flags go in and out through sahf and lahf, which a box can run.
asm(R"(
.local machine_stack, machine_vectors
.comm machine_stack, 8, 8
.comm machine_vectors, 4096, 64
.text
.macro each_register op
  .set index, 0
  .irp reg, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15
  \op %\reg, (8 * index)
  .set index, index + 1
  .endr
.endm
.macro load reg, offset
  mov machine_state + \offset(%rip), \reg
.endm
.macro store reg, offset
  mov \reg, machine_state + \offset(%rip)
.endm
.macro vectors op, area
  mov $0xe7, %eax
  mov $0, %edx
  \op \area(%rip)
.endm
machine_enter:
  .irp reg, rbx,rbp,r12,r13,r14,r15
  push %\reg
  .endr
  mov %rsp, machine_stack(%rip)
  vectors xsave64, machine_vectors
  vectors xrstor64, machine_state+192
  mov machine_state + 128(%rip), %eax
  add $0x7f, %al
  sahf
  each_register load
  jmp *machine_state + 136(%rip)
machine_return:
  each_register store
  mov $0, %eax
  lahf
  seto %al
  mov %rax, machine_state + 128(%rip)
machine_abandon:
  cld
  mov machine_stack(%rip), %rsp
  vectors xsave64, machine_state+192
  vectors xrstor64, machine_vectors
  .irp reg, r15,r14,r13,r12,rbp,rbx
  pop %\reg
  .endr
  ret

.section machine_text, "ax", @progbits
.p2align 12
machine_arena:
  .fill 0x800000, 1, 0xcc
machine_arena_end:
.text
)");

namespace {

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

std::uint64_t arena_used = 0;

void add_branch(std::vector<std::uint8_t>& code, std::initializer_list<std::uint8_t> opcode,
                std::uint64_t start, std::uint64_t target) {
  code.insert(code.end(), opcode);
  const std::uint64_t distance = target - (start + code.size() + 4);
  for (int byte = 0; byte < 4; ++byte) code.push_back(distance >> 8 * byte);
}

void on_fault(int signal, siginfo_t* /*info*/, void* frame) {
  constexpr std::array kSlots{REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                              REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                              REG_R12, REG_R13, REG_R14, REG_R15};
  greg_t* regs = static_cast<ucontext_t*>(frame)->uc_mcontext.gregs;
  for (std::size_t reg = 0; reg < kSlots.size(); ++reg) machine_state.regs[reg] = regs[kSlots[reg]];
  machine_state.signal = signal;
  machine_state.pc = regs[REG_RIP];
  regs[REG_RIP] = reinterpret_cast<greg_t>(&machine_abandon);
}

}  // namespace

CodeArena::CodeArena() : start_(address_of(machine_arena) + arena_used) {
  static std::array<char, 1 << 17> room;
  const stack_t alternate{room.data(), 0, room.size()};
  sigaltstack(&alternate, nullptr);
  struct sigaction action {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigaction(signal, &action, nullptr);
}

std::uint64_t CodeArena::add(std::span<const std::uint8_t> code) {
  pieces_.push_back(next());
  pending_.insert(pending_.end(), code.begin(), code.end());
  add_branch(pending_, {0xe9}, start_, reinterpret_cast<std::uint64_t>(&machine_return));
  return pieces_.back();
}

void CodeArena::commit() {
  // A function that returns at once, and that seems to call every piece: each gets an entry.
  const std::uint64_t index = next();
  pending_.insert(pending_.end(), {0x31, 0xc0, 0x75, 0x01, 0xc3});
  for (const std::uint64_t piece : pieces_) {
    add_branch(pending_, {0x0f, 0x85}, start_, piece);
    add_branch(pending_, {0x31, 0xc0, 0xe8}, start_, piece);
    pending_.insert(pending_.end(), {0x31, 0xc0});
  }
  pending_.push_back(0xc3);
  if (next() > address_of(machine_arena_end)) throw std::length_error("the arena is full");

  // Not through glibc, or the runtime would take this text for code that keeps changing.
  using privbox::base::system_call;
  const std::size_t size = machine_arena_end - machine_arena;
  system_call(SYS_mprotect, address_of(machine_arena), size, PROT_READ | PROT_WRITE);
  std::memcpy(machine_arena + arena_used, pending_.data(), pending_.size());
  system_call(SYS_mprotect, address_of(machine_arena), size, PROT_READ | PROT_EXEC);
  privbox::invoke(reinterpret_cast<void (*)()>(index));
  arena_used += pending_.size();
  start_ = next();
  pending_.clear();
  pieces_.clear();
}

void run_machine(MachineState& state) {
  machine_state = state;
  machine_enter();
  state = machine_state;
}
