// SPDX-License-Identifier: MIT
// Edits a signal frame: shows the handler the native context, and puts the frame where the kernel
// would have put it.
#pragma once

#include <ucontext.h>

#include <csignal>

#include "../../translate/state_marks.hpp"
#include "../state/twin.hpp"

namespace privbox::jit {

class SignalFrame {
 public:
  SignalFrame(siginfo_t* info, void* frame)
      : info_(info), frame_(static_cast<ucontext_t*>(frame)) {}

  siginfo_t* info() const { return info_; }
  ucontext_t* frame() const { return frame_; }
  u64 pc() const { return gregs()[REG_RIP]; }
  u64 stack() const { return gregs()[REG_RSP]; }
  u64 flags() const { return gregs()[REG_EFL]; }

  Homes state() const {
    Homes state{pc(), {}};
    for (std::size_t reg = 0; reg < kSlots.size(); ++reg) state.regs[reg] = gregs()[kSlots[reg]];
    return state;
  }

  void set_state(const Homes& state) const {
    gregs()[REG_RIP] = static_cast<greg_t>(state.pc);
    for (std::size_t reg = 0; reg < kSlots.size(); ++reg) {
      gregs()[kSlots[reg]] = static_cast<greg_t>(state.regs[reg]);
    }
  }

  void make_native(int signal, const Mark& mark, const Twin& twin) const {
    const Homes cpu = state();
    Homes native = native_state(mark, cpu.regs, flags(), context.homes);
    // A system call leaves its return address in rcx. One that is to be restarted has yet to run.
    const u64 past_call = cpu.regs[rcx] - cpu.pc;
    const bool programs_call = (mark.in_homes & bit(rcx)) == 0;
    if (programs_call && (past_call == 0 || past_call == 2))
      native.regs[rcx] = native.pc + past_call;
    const bool reports_pc = signal == SIGILL || signal == SIGFPE || signal == SIGTRAP;
    if (info_->si_code > 0 &&
        (signal == SIGSYS || (reports_pc && twin.contains(address_of(info_->si_addr))))) {
      info_->si_addr = pointer_to<void>(native.pc);  // si_call_addr lies there too
    }
    set_state(native);
  }

  // A copy that ends at or below `limit`.
  SignalFrame copy_below(u64 limit) const {
    constexpr u64 kXsaveAlignment = 64;
    const u64 shift = (limit - end()) & ~(kXsaveAlignment - 1);
    std::memcpy(pointer_to<void>(start() + shift), pointer_to<void>(start()), end() - start());
    const SignalFrame copy(pointer_to<siginfo_t>(address_of(info_) + shift),
                           pointer_to<void>(address_of(frame_) + shift));
    auto& vector_state = copy.frame_->uc_mcontext.fpregs;
    vector_state = pointer_to<_libc_fpstate>(address_of(vector_state) + shift);
    return copy;
  }

  bool is_on_alternate_stack() const {
    return start() - address_of(frame_->uc_stack.ss_sp) < frame_->uc_stack.ss_size;
  }

  // Where the handler's return address lies.
  u64 start() const { return address_of(frame_) - 8; }

 private:
  static constexpr std::array<int, 16> kSlots = {
      REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
      REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};

  greg_t* gregs() const { return frame_->uc_mcontext.gregs; }

  u64 end() const {
    constexpr u64 kSoftwareBytes = 464;
    const u64 vector_state = address_of(frame_->uc_mcontext.fpregs);
    const auto software = peek<_fpx_sw_bytes>(vector_state + kSoftwareBytes);
    return vector_state + (software.magic1 == FP_XSTATE_MAGIC1 ? software.extended_size : 512);
  }

  siginfo_t* info_;
  ucontext_t* frame_;
};

}  // namespace privbox::jit
