// SPDX-License-Identifier: MIT
// A signal can come at any translated instruction. This steps through the twin, and checks that the
// state that a handler would be shown at each step is one that the native run passes, in order.
#include <ucontext.h>

#include <algorithm>
#include <vector>

#include "../../jit/runtime/core/runtime.hpp"
#include "../../jit/runtime/signals/signal_frames.hpp"
#include "support.hpp"

extern "C" {
void stepped();
extern const char stepped_begin[];
extern const char stepped_end[];
}

// Every shape of translation: displaced registers in each role, the stack, and all the branches.
asm(R"(
.data
.p2align 3
cells: .quad 1, 2, 3, 4, 5, 6, 7, 8
slot: .quad leaf
saved_stack: .quad 0
.bss
.p2align 4
  .zero 0x30000
own_stack:
.text
leaf:
  add %r9, %r10
  ret
framed:
  push %rbp
  mov %rsp, %rbp
  sub $0x9000, %rsp
  and $-32, %rsp
  mov %r11, 8(%rsp)
  call leaf
  leave
  ret
popping:
  ret $8
forked:
  push %rbx
  test $1, %r9b
  jz 1f
  add $8, %rbx
1:pop %rbx
  ret
diverted:
  addq $2, (%rsp)
  ret
chosen:
  lea cases(%rip), %rdx
  cmp $1, %eax
  ja 1f
  movslq (%rdx, %rax, 4), %rax
  add %rdx, %rax
  jmp *%rax
1:inc %r10
2:ret
.section .rodata
cases: .long 1b - cases, 2b - cases
.text
tail:
  jmp *slot(%rip)
stepped:
  .irp reg, rbx,rbp,r12,r13,r14,r15
  push %\reg
  .endr
  mov %rsp, saved_stack(%rip)
  lea own_stack(%rip), %rsp
  .set value, 0
  .irp reg, rax,rcx,rdx,rbx,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15
  mov $value, %\reg
  .set value, value + 3
  .endr
stepped_begin:
  push %r9
  push $5
  push 8(%rsp)
  pop %r10
  pop %r11
  pop %rax
  lea cells(%rip), %r9
  mov $2, %r10d
  add %r11, (%r9, %r10, 8)
  sub %r11, (%r9, %r10, 8)
  cmp %r10, %r11
  mov (%r9, %r10, 8), %r11
  setne %dl
  movzbl %dl, %r10d
  lea cells(%rip), %rsi
  mov (%rsi, %r10, 8), %rax
  and $8, %eax
  add (%rax, %r9), %r11
  mov $77, %r10d
  lock btc %r10, (%r9)
  setc %dl
  mov $-51, %edx
  btc %edx, 16(%r9)
  setc %dl
  xchg %r10, %r11
  mulx %r9, %r10, %r11
  mov %ah, -8(%rsp)
  lea -16(%rsp), %rsp
  mov %rsp, %r11
  mov %r11, %rsp
  lea 16(%r11), %rsp
  mov %fs:0, %r10
  call leaf
  call framed
  push %rax
  call popping
  call tail
  call forked
  inc %r9
  call forked
  call diverted
  ud2
  .irp case, 0, 1
  mov $\case, %eax
  call chosen
  .endr
  call *slot(%rip)
  lea leaf(%rip), %r11
  call *%r11
  mov $3, %ecx
1:inc %rbx
  loop 1b
  jrcxz 2f
  ud2
2:lea 3f(%rip), %r10
  jmp *%r10
3:lea 4f(%rip), %rax
  push %rax
  ret
4:lea -64(%rsp), %rdi
  lea cells(%rip), %rsi
  movsq
stepped_end:
  mov saved_stack(%rip), %rsp
  .irp reg, r15,r14,r13,r12,rbp,rbx
  pop %\reg
  .endr
  ret
)");

namespace {

using namespace privbox::jit;

constexpr greg_t kTrapFlag = 0x100;

struct Trace {
  std::vector<Homes> states;
  u64 steps = 0;
  bool ended = false;
};
Trace trace;

void on_step(int /*signal*/, siginfo_t* info, void* raw_frame) {
  const SignalFrame frame(info, raw_frame);
  const Mark* mark = Runtime::get()->box().twin().mark_at(frame.pc());
  const Homes state = mark != nullptr
                          ? native_state(*mark, frame.state().regs, frame.flags(), context.homes)
                          : frame.state();
  if (!trace.ended && (!trace.states.empty() || state.pc == address_of(stepped_begin))) {
    ++trace.steps;
    const Homes* last = trace.states.empty() ? nullptr : &trace.states.back();
    if (last == nullptr || last->pc != state.pc || last->regs != state.regs) {
      trace.states.push_back(state);
    }
    trace.ended = state.pc == address_of(stepped_end);
  }
  greg_t& flags = frame.frame()->uc_mcontext.gregs[REG_EFL];
  flags = trace.ended ? flags & ~kTrapFlag : flags | kTrapFlag;
}

void step_through() {
  asm volatile("syscall" : : "a"(SYS_tkill), "D"(gettid()), "S"(SIGTRAP) : "rcx", "r11", "memory");
  opaque (&stepped)();
}

Trace take_trace() {
  Trace taken = std::exchange(trace, {});
  trace.states.reserve(1000);
  return taken;
}

void compare_traces(u64& steps) {
  take_trace();
  step_through();
  const Trace native = take_trace();
  privbox::boxed<step_through>();
  const Trace boxed = take_trace();
  steps = boxed.steps;

  ASSERT_TRUE(boxed.ended);
  EXPECT_GT(boxed.steps, 2 * native.steps);
  auto next = native.states.begin();
  for (const Homes& state : boxed.states) {
    next = std::find_if(next, native.states.end(), [&](const Homes& other) {
      // In the middle of a `leave`, rsp is already rbp: to run it again from there does the same.
      Registers regs = other.regs;
      if (peek<u8>(other.pc) == 0xc9 && state.regs[rsp] == regs[rbp]) regs[rsp] = regs[rbp];
      return other.pc == state.pc && regs == state.regs;
    });
    ASSERT_NE(next, native.states.end()) << "at stepped_begin" << std::showpos
                                         << static_cast<i64>(state.pc - address_of(stepped_begin));
  }
}

void run_often(int times) {
  for (int time = 0; time < times; ++time) stepped();
}

TEST(Marks, ShowANativeStateAtEveryTranslatedInstruction) {
  // Around the runtime's own handler, which would take a stepping thread out of the box.
  struct sigaction action {};
  action.sa_sigaction = on_step;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGTRAP, &action, nullptr);
  privbox::jit::KernelAction raw{};
  privbox::jit::system_call(SYS_rt_sigaction, SIGTRAP, 0, address_of(&raw), 8);
  raw.handler = address_of(&on_step);
  privbox::jit::system_call(SYS_rt_sigaction, SIGTRAP, address_of(&raw), 0, 8);

  trace.ended = true;
  privbox::boxed<step_through>();
  u64 first_steps = 0;
  ASSERT_NO_FATAL_FAILURE(compare_traces(first_steps));

  privbox::boxed<run_often>(200000);
  trace.ended = true;
  privbox::boxed<step_through>();
  u64 optimised_steps = 0;
  ASSERT_NO_FATAL_FAILURE(compare_traces(optimised_steps));
  EXPECT_LT(optimised_steps, first_steps * 3 / 4);
}

}  // namespace
