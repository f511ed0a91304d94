// SPDX-License-Identifier: MIT
// Translated code faults wherever the program would, but with an address that is no user memory not
// always in the same way. This gives back the native fault.
#pragma once

#include "../../discover/decode.hpp"
#include "signal_frames.hpp"

namespace privbox::jit {

class BadAddress {
 public:
  // `frame` is a SIGSEGV's, and still shows the twin.
  BadAddress(const SignalFrame& frame, const Mark& mark, const Twin& twin)
      : frame_(frame),
        native_(native_state(mark, frame.state().regs, frame.flags(), context.homes)) {
    const u64 trap = gregs()[REG_TRAPNO];
    if (trap == kProtectionFault && is_wild(native_.pc)) {
      find_branch(twin);
    } else if (trap == kProtectionFault && is_wild(native_.regs[rsp])) {
      kind_ = Kind::through_stack;
    } else if (mark.pc_in == kPcInMark &&
               (trap == kProtectionFault ||
                (trap == kPageFault && frame.state().regs[kScratch] == kClamped))) {
      find_operand(trap);
    }
  }

  // Through rsp or rbp the CPU raises another exception, which is SIGBUS. Only it can do that.
  bool has_to_run_natively() const { return kind_ == Kind::through_stack; }

  // Once the frame is native.
  void correct() const {
    if (kind_ == Kind::branch) frame_.set_state(native_);
    if (kind_ != Kind::clamped) return;
    const bool is_page_fault = is_kernels(address_) || address_ < kPage;
    frame_.info()->si_code = is_page_fault ? int{SEGV_MAPERR} : int{SI_KERNEL};
    frame_.info()->si_addr = pointer_to<void>(is_page_fault ? address_ : 0);
    gregs()[REG_TRAPNO] = is_page_fault ? kPageFault : kProtectionFault;
    // Linux says that every page of its own is present.
    gregs()[REG_ERR] = is_page_fault ? gregs()[REG_ERR] | (address_ >> 63) : 0;
    if (is_page_fault) gregs()[REG_CR2] = static_cast<greg_t>(address_);
  }

 private:
  enum class Kind : u8 { native, branch, clamped, through_stack };

  static constexpr greg_t kProtectionFault = 13;
  static constexpr greg_t kPageFault = 14;
  static constexpr u64 kLongestInstruction = 15;

  static bool is_wild(u64 address) { return address >> 47 != 0; }
  static bool is_kernels(u64 address) { return static_cast<i64>(address) >> 47 == -1; }

  greg_t* gregs() const { return frame_.frame()->uc_mcontext.gregs; }

  static Instruction decode(u64 pc) { return Decoder().decode(pc, pc + kLongestInstruction); }

  void find_branch(const Twin& twin) {
    const Mark* source = twin.mark_at(twin.base() + context.last_branch);
    if (source == nullptr || source->pc_in != kPcInMark || source->pc == 0) return;
    const Instruction branch = decode(source->pc);
    native_.pc = branch.pc;
    if (branch.is_call()) native_.regs[rsp] += 8;
    if (branch.kind == jit::Kind::ret) native_.regs[rsp] -= 8 + branch.value;
    kind_ = Kind::branch;
  }

  void find_operand(u64 trap) {
    const Instruction instruction = decode(native_.pc);
    if (!instruction.has_memory || instruction.has_fixed_memory()) return;
    const Address operand = instruction.address;
    const auto value = [this](Reg reg) { return reg != no_reg ? native_.regs[reg] : 0; };
    address_ = value(operand.base) + (value(operand.index) << operand.shift) + operand.displacement;
    if (instruction.kind == jit::Kind::bit_string) {
      const u32 order = instruction.word_order();
      const u32 unused = 64 - (1U << order);
      const i64 number = static_cast<i64>(value(instruction.fields.reg) << unused) >> unused;
      address_ += number >> order << (order - 3);
    }
    if (instruction.thread_local_memory) address_ += context.base - context_tls_offset();
    if (address_ < kPage && trap == kPageFault && static_cast<i64>(value(operand.base)) < 0) {
      kind_ = Kind::clamped;
    } else if (is_wild(address_)) {
      const bool uses_stack =
          (operand.base == rsp || operand.base == rbp) && !instruction.thread_local_memory;
      if (trap == kPageFault) kind_ = Kind::clamped;
      if (uses_stack && !is_kernels(address_)) kind_ = Kind::through_stack;
    }
  }

  SignalFrame frame_;
  Homes native_;
  Kind kind_ = Kind::native;
  u64 address_ = 0;
};

}  // namespace privbox::jit
