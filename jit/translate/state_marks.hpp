// SPDX-License-Identifier: MIT
// A signal can arrive at any emitted instruction. A mark says how to read the program's native
// state from there until the next mark: just before one of its instructions, or just after.
#pragma once

#include "../common/context.hpp"

namespace privbox::jit {

enum PcIn : u8 {
  kPcInMark,
  kPcInHomes,  // plus the mark's own value
  kPcOnStack,  // just popped
  kPcUnknown,  // to be treated as native code
};

struct Mark {
  u64 pc : 47 = 0;
  i64 stack_delta : 17 = 0;
  u64 offset : 28 = 0;
  u64 in_homes : 12 = 0;        // a RegSet, of those up to r11
  u64 sign_in_carry : 4 = rsp;  // the CPU's register that a check has taken bit 63 from, or rsp
  u64 stack_in : 4 = rsp;
  u64 stack_doubled : 1 = 0;  // between the halves of a mask
  u64 pc_in : 2 = kPcInMark;
  // For r9, r10 and r11, four bits each: the register with a value not yet stored home, or rsp.
  u64 pending : 12 = 0x444;
  u64 boundary : 1 = 0;  // the translation of the instruction at `pc` starts here; 0 is the end

  static Mark native(u64 pc, i32 stack_delta = 0, PcIn pc_in = kPcInMark) {
    Mark mark;
    mark.pc = pc;
    mark.stack_delta = stack_delta;
    mark.pc_in = pc_in;
    return mark;
  }
  static Mark boxed(u64 pc, i32 stack_delta = 0, PcIn pc_in = kPcInMark) {
    Mark mark = native(pc, stack_delta, pc_in).with_homes(kDisplaced);
    mark.stack_in = kStack;
    return mark;
  }
  static Mark returned() { return boxed(0, 0, kPcOnStack); }
  static Mark in_context(RegSet at_home = 0, u64 addend = 0) {
    return boxed(addend, 0, kPcInHomes).with_homes(at_home);
  }

  Mark with_homes(RegSet more) const {
    Mark mark = *this;
    mark.in_homes |= more;
    return mark;
  }

  Mark checking(Reg reg) const {
    Mark mark = *this;
    mark.sign_in_carry = reg;
    return mark;
  }

  Reg pending_in(Reg reg) const { return Reg(pending >> 4 * (reg - r9) & 15); }

  // Records that the program's `reg` is in the CPU's `holder`.
  Mark& moved(Reg reg, Reg holder) {
    if (reg == rsp) {
      stack_in = holder;
      stack_delta = 0;
    } else {
      pending = (pending & ~(15U << 4 * (reg - r9))) | holder << 4 * (reg - r9);
    }
    return *this;
  }
};
static_assert(sizeof(Mark) == 16);

using Registers = std::array<u64, 16>;

// The program's own registers and pc, from the CPU's and the context's.
inline Homes native_state(const Mark& mark, Registers cpu, u64 flags, const Homes& homes) {
  if (mark.sign_in_carry != rsp) cpu[mark.sign_in_carry] |= flags << 63;
  Homes state{mark.pc, cpu};
  state.regs[rsp] = cpu[mark.stack_in] >> mark.stack_doubled;
  for (unsigned reg = 0; reg < 16; ++reg) {
    if ((mark.in_homes >> reg & 1) != 0) state.regs[reg] = homes.regs[reg];
  }
  for (const Reg reg : {r9, r10, r11}) {
    if (mark.pending_in(reg) != rsp) state.regs[reg] = cpu[mark.pending_in(reg)];
  }
  state.regs[rsp] += mark.stack_delta;
  if (mark.pc_in == kPcInHomes) state.pc += homes.pc;
  if (mark.pc_in == kPcOnStack) state.pc = peek<u64>(state.regs[rsp] - 8);
  return state;
}

}  // namespace privbox::jit
