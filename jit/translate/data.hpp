// SPDX-License-Identifier: MIT
// Translates the instructions that do not branch.
#pragma once

#include "bit_strings.hpp"
#include "guards.hpp"

namespace privbox::jit {

class DataTranslator {
 public:
  DataTranslator(Emitter& out, Guards& guards) : out_(out), guards_(guards) {}

  void translate(const Instruction& instruction) {
    switch (instruction.kind) {
      case Kind::nop: break;
      case Kind::copy: copy(instruction); break;
      case Kind::lea: lea(instruction); break;
      case Kind::string: string(instruction); break;
      case Kind::bit_string: BitStringTranslator(instruction, out_, guards_).write(); break;
      case Kind::xtest: xtest(instruction); break;
      case Kind::push: push(instruction); break;
      case Kind::pop: pop(instruction.reg); break;
      case Kind::leave: leave(instruction); break;
      case Kind::adjust_stack:
        if (instruction.live_after == 0 && is_small(instruction.value)) {
          guards_.move_stack(static_cast<i32>(instruction.value));
          break;
        }
        [[fallthrough]];
      default: plain(instruction);
    }
    if (!is_small(guards_.stack_delta())) guards_.settle_stack(guards_.after(instruction.next()));
  }

  // Loads the operand of a push or an indirect branch. It may use r11.
  Reg value_of(const Instruction& instruction) {
    if (!instruction.has_memory) return guards_.readable(instruction.reg);
    const Address address = guards_.guard(instruction);
    out_->mov(gp(kScratch), memory(address));
    guards_.clobbered(bit(kScratch));
    return kScratch;
  }

 private:
  static constexpr RegSet kSpecial = kDisplaced | bit(rsp);

  static bool is_small(i64 delta) { return std::abs(delta) <= Guards::kMaxStackDelta; }

  void copy(const Instruction& instruction) {
    const Reg to = instruction.reg;
    const Reg from = to == instruction.fields.rm ? instruction.fields.reg : instruction.fields.rm;
    if (to == rsp) {
      guards_.set_stack(guards_.readable(from), guards_.after(instruction.next()),
                        instruction.live_flags != 0);
    } else if (is_displaced(to)) {
      guards_.store(to, guards_.readable(from));
    } else {
      guards_.load(to, from);
    }
  }

  void lea(const Instruction& instruction) {
    const Address address = instruction.address;
    const Reg to = instruction.fields.reg;
    const bool wide = (instruction.layout.rex & 8) != 0;
    if (wide && to == rsp && address.base == rsp && address.index == no_reg &&
        is_small(address.displacement)) {
      return guards_.move_stack(address.displacement);
    }
    if (!instruction.has_absolute_memory())
      return rewrite(instruction, guards_.locate(instruction));
    if (!wide || to == rsp) return rewrite(instruction, constant_address(instruction.absolute));
    const Reg holder = is_displaced(to) ? kScratch : to;
    guards_.set_constant(holder, instruction.absolute);
    if (is_displaced(to)) guards_.store(to, holder);
  }

  Address constant_address(u64 value) {
    guards_.set_constant(kScratch, value);
    return at(kScratch);
  }

  void string(const Instruction& instruction) {
    guards_.guard_in_place(instruction.reads);
    out_.bytes(reencode(instruction, {}, {}));
    // Zydis does not list the pointers of cmps and scas as written.
    guards_.clobbered(instruction.writes | bit(rsi) | bit(rdi));
  }

  // glibc's string functions ask this where the CPU has transactions. The answer is no, since each
  // way to a commit from here is a side exit, which aborts.
  void xtest(const Instruction& instruction) {
    constexpr u32 kOnlyZeroFlag = 0x4000;  // in ah
    guards_.borrow(~bit(rax));
    out_->cmp(x86::eax, x86::eax);  // for OF, which sahf leaves alone
    out_->mov(x86::eax, kOnlyZeroFlag);
    out_.bytes({0x9e});  // sahf
    out_.mark(guards_.after(instruction.next()));
    guards_.give_back();
  }

  void push(const Instruction& instruction) {
    if (instruction.has_memory || instruction.reg != no_reg) {
      const Reg value = value_of(instruction);
      out_->mov(memory(guards_.stack(-8)), gp(value));
    } else {
      out_->mov(memory(guards_.stack(-8)), instruction.value);
    }
    guards_.note_access(guards_.stack(-8));
    guards_.move_stack(-8);
  }

  void pop(Reg reg) {
    const Reg holder = is_displaced(reg) ? kScratch : reg;
    out_->mov(gp(holder), memory(guards_.stack()));
    guards_.note_access(guards_.stack());
    guards_.clobbered(bit(holder));
    if (is_displaced(reg)) guards_.store(reg, holder);
    guards_.move_stack(8);
  }

  // A fault shows the new rsp, but to run `leave` again from there does the same.
  void leave(const Instruction& instruction) {
    guards_.set_stack(rbp, guards_.here(), instruction.live_flags != 0);
    pop(rbp);
  }

  // A displaced register that is only read can be read where it is, with no stand-in.
  void between_registers(Instruction instruction) {
    Fields& fields = instruction.fields;
    const auto can_stay_home = [&](Reg reg) {
      return is_displaced(reg) && (instruction.writes & bit(reg)) == 0 &&
             !guards_.scratch_holds(reg) && fields.reg != fields.rm;
    };
    if (instruction.reversible && !can_stay_home(fields.rm) && can_stay_home(fields.reg)) {
      std::swap(fields.reg, fields.rm);
      instruction.layout.reversed = true;
    }
    if (!instruction.takes_memory || !can_stay_home(fields.rm)) return rewrite(instruction, {});
    const Reg reg = std::exchange(fields.rm, no_reg);
    instruction.reads &= ~bit(reg);
    instruction.has_memory = true;
    rewrite(instruction, home(reg));
  }

  void plain(const Instruction& instruction) {
    if (!instruction.has_memory) return between_registers(instruction);
    Address address = guards_.guard(instruction);
    if (instruction.layout.high_byte && address.base != no_reg && address.base >= r8) {
      const Reg low = guards_.borrow(instruction.all_registers());
      out_->mov(gp(low), gp(address.base));
      address.base = low;
    }
    rewrite(instruction, address);
  }

  // The CPU register that stands in for each of the program's, by number.
  using Holders = std::array<Reg, no_reg + 1>;

  Holders hold_operands(const Instruction& instruction, const Address& address) {
    Holders holders;
    holders.fill(no_reg);
    if (instruction.layout.reversed) holders[instruction.fields.reg] = instruction.fields.reg;
    const RegSet special = (instruction.reads | instruction.writes) & kSpecial;
    const bool in_address = address.base == kScratch || address.index == kScratch;
    Reg in_scratch = no_reg;
    for (const Reg reg : {rsp, r9, r10, r11}) {
      if ((special & bit(reg)) == 0) continue;
      const bool is_read = (instruction.reads & bit(reg)) != 0;
      if (guards_.scratch_holds(reg) || (in_scratch == no_reg && !(in_address && is_read))) {
        in_scratch = reg;
      }
    }
    for (const Reg reg : {rsp, r9, r10, r11}) {
      if ((special & bit(reg)) == 0) continue;
      holders[reg] = reg == in_scratch ? kScratch : guards_.borrow(instruction.all_registers());
      if ((instruction.reads & bit(reg)) != 0) guards_.load(holders[reg], reg);
    }
    return holders;
  }

  // Emits the instruction with `address`, and with stand-ins for the registers that a box reserves.
  void rewrite(const Instruction& instruction, const Address& address) {
    const Fields fields = instruction.fields;
    const Holders holders = hold_operands(instruction, address);
    out_.bytes(reencode(instruction,
                        {holders[fields.reg], holders[fields.rm], holders[fields.vvvv]}, address));
    if (instruction.plain_move) guards_.note_access(address);
    RegSet written = instruction.writes & ~kSpecial;
    Mark done = guards_.after(instruction.next());
    for (const Reg reg : {rsp, r9, r10, r11}) {
      if ((instruction.writes & bit(reg)) == 0) continue;
      done.moved(reg, holders[reg]);
      written |= bit(holders[reg]);
    }
    guards_.clobbered(written);
    if (instruction.narrows) guards_.narrowed(written);
    out_.mark(done);
    for (const Reg reg : {r9, r10, r11}) {
      if ((instruction.writes & bit(reg)) != 0) guards_.store(reg, holders[reg]);
    }
    const Mark stored = guards_.after(instruction.next());
    if ((instruction.writes & bit(rsp)) != 0) {
      // A load of rsp is a switch of stacks, whose jump may carry flags as no tail call does.
      const bool keeps_flags =
          instruction.flags_written == 0 || (instruction.live_flags | instruction.live_after) != 0;
      guards_.set_stack(holders[rsp], stored, keeps_flags);
    } else {
      out_.mark(stored);
    }
    guards_.give_back();
  }

  Emitter& out_;
  Guards& guards_;
};

}  // namespace privbox::jit
