// SPDX-License-Identifier: MIT
// Makes addresses safe, as cheaply as what is already known allows. It follows the verifier's
// state through straight-line code, and never knows more than the verifier does.
#pragma once

#include <optional>

#include "../discover/region.hpp"
#include "emitter.hpp"

namespace privbox::jit {

// Intel promises that btr keeps ZF. AMD's CPUs keep it too, but its manual does not say so.
inline bool checks_keep_zero_flag() {
  bool kept = true;
  for (const u64 pointer : {u64{0}, u64{1}, u64{1} << 63, ~u64{0}}) {
    for (const int value : {0, 1}) {
      u64 checked = pointer;
      bool is_zero = false;
      asm("test %2, %2; btr $63, %0; bts $63, %0" : "+r"(checked), "=@ccz"(is_zero) : "r"(value));
      kept &= is_zero == (value == 0);
    }
  }
  return kept;
}

// A failed check: the instruction at `pc` has to run natively.
struct FailedCheck {
  Label label;
  u64 pc;
  i32 stack_delta;
  Reg cleared;  // the register that has lost bit 63, or rsp
  RegSet borrowed;
};

class Guards {
 public:
  Guards(Emitter& out, const Options& options)
      : out_(out),
        tls_offset_(options.context_tls_offset),
        guards_data_(options.guards_data),
        checks_bases_(options.checks_bases),
        kept_by_checks_(options.checks_keep_zero_flag ? kZeroFlag | kZeroFlag << 6 : 0) {}

  // On AMD's CPUs btr takes twice the cycles of a trim. Call it before any code is written.
  void prefer_trims() { trim_word_ = out_.word_for_trims(); }

  // At a label, and after a call.
  void forget() {
    safe_ = bit(kContext) | bit(kStack);
    narrow_ = narrow_homes_ = 0;
    touched_ = false;
    scratch_ = {};
  }
  void begin_label(i32 stack_delta) {
    forget();
    stack_delta_ = stack_delta;
  }

  void begin(u64 pc, FlagSet live_flags) {
    pc_ = pc;
    flags_dead_ = live_flags == 0;
    may_check_ = (live_flags & ~kept_by_checks_) == 0;
    out_.mark(here());
  }
  Mark here() const { return after(pc_); }
  Mark after(u64 pc) const { return Mark::boxed(pc, stack_delta_).with_homes(borrowed_); }

  // The program's rsp is r10 plus a delta, which is folded into r10 only before a branch.
  static constexpr i32 kMaxStackDelta = 0x7000;
  i32 stack_delta() const { return stack_delta_; }
  Address stack(i32 displacement = 0) const { return at(kStack, stack_delta_ + displacement); }
  void move_stack(i32 distance) { stack_delta_ += distance; }
  bool stack_touched() const { return touched_ || !guards_data_; }
  void note_access(const Address& address) {
    touched_ |= address.base == kStack && address.index == no_reg &&
                std::abs(address.displacement) <= PRIVBOX_REACH;
  }

  // Moves r10 so that the delta is `wanted`. `state` is where the program stands meanwhile.
  void settle_stack(Mark state, i32 wanted = 0) {
    if (stack_delta_ == wanted) return;
    state.stack_delta = stack_delta_;
    out_.mark(state);
    state.stack_delta = wanted;
    if (stack_touched()) {
      out_->lea(gp(kStack), memory(stack(-wanted)));
      out_.mark(state);
    } else {
      mask_into_stack(kStack, stack_delta_ - wanted, state);
    }
    stack_delta_ = wanted;
    touched_ = false;
  }

  // `state` has rsp in r10. If bit 63 is set, the instruction runs again, natively.
  void set_stack(Reg from, Mark state, bool keep_flags) {
    state.stack_delta = 0;
    if (!is_safe(from)) keep_flags ? leave_if_negative(from) : check(from);
    if (is_safe(from)) {
      out_->mov(gp(kStack), gp(from));
      out_.mark(state);
    } else {
      mask_into_stack(from, 0, state);
    }
    stack_delta_ = 0;
    touched_ = false;
  }

  bool is_safe(Reg reg) const { return (safe_ & bit(reg)) != 0 || !guards_data_; }
  void copied(Reg to, Reg from) {
    const bool safe = is_safe(from);
    clobbered(bit(to));
    if (safe) safe_ |= bit(to);
  }

  // The CPU's `registers` were written.
  void clobbered(RegSet registers) {
    safe_ &= ~registers | bit(kContext) | bit(kStack);
    narrow_ &= ~registers;
    if ((registers & (bit(kScratch) | bit(scratch_.reg))) != 0) scratch_ = {};
  }
  // And what was written is below 2^32, so that they may be indexes.
  void narrowed(RegSet registers) { narrow_ |= registers; }

  void set_constant(Reg reg, u64 value) {
    out_.constant(reg, value);
    clobbered(bit(reg));
    if (value >> 63 != 0) return;
    safe_ |= bit(reg);
    // Code lies just below its object's variables, so a return address serves to reach those.
    if (reg == kScratch) scratch_ = {Scratch::constant, no_reg, value};
  }

  bool scratch_holds(Reg reg) const {
    return scratch_.kind == Scratch::value && scratch_.reg == reg;
  }

  // Puts the program's `reg` into the CPU's `holder`.
  void load(Reg holder, Reg reg) {
    if (holder == kScratch && scratch_holds(reg)) return;
    if (reg == rsp && stack_delta_ == 0) {
      out_->mov(gp(holder), gp(kStack));
      copied(holder, kStack);
      return;
    }
    const u32 size = (narrow_homes_ & bit(reg)) != 0 ? 4 : 8;
    if (reg == rsp) {
      out_->lea(gp(holder), memory(stack()));
    } else if (is_displaced(reg) && !scratch_holds(reg)) {
      out_->mov({holder, size}, memory(home(reg), size));
    } else {
      const Reg source = is_displaced(reg) ? kScratch : reg;
      out_->mov(gp(holder), gp(source));
      copied(holder, source);
      return;
    }
    clobbered(bit(holder));
    if (size == 4) narrowed(bit(holder));
    if (holder == kScratch && reg != rsp) scratch_ = {Scratch::value, reg};
  }

  // The CPU register that has the program's `reg`: r11 for a displaced one or rsp.
  Reg readable(Reg reg) {
    if (!is_displaced(reg) && reg != rsp) return reg;
    load(kScratch, reg);
    return kScratch;
  }

  // Makes the CPU's `holder` the new value of the displaced `reg`.
  void store(Reg reg, Reg holder) {
    out_->mov(memory(home(reg)), gp(holder));
    narrow_homes_ = is_narrow(holder) ? narrow_homes_ | bit(reg) : narrow_homes_ & ~bit(reg);
    if (scratch_.reg == reg) scratch_ = {};
    if (holder == kScratch) scratch_ = {Scratch::value, reg};
  }

  // Frees one of the program's registers that is not `in_use`, until give_back().
  Reg borrow(RegSet in_use) {
    Reg reg = rsi;
    for (const Reg candidate : {rsi, rdi, rbx, rbp, rdx, rcx, rax, r8}) {
      reg = candidate;
      if (((in_use | borrowed_) & bit(reg)) == 0) break;
    }
    out_->mov(memory(home(reg)), gp(reg));
    borrowed_ |= bit(reg);
    out_.mark(here());
    return reg;
  }

  void give_back() { reload(std::exchange(borrowed_, 0)); }

  void reload(RegSet registers) {
    for (RegSet left = registers; left != 0; left &= left - 1) {
      const Reg reg = Reg(std::countr_zero(left));
      out_->mov(gp(reg), memory(home(reg)));
    }
    clobbered(registers);
  }

  // The instruction's address, in the CPU's registers and not yet safe. It may use r11.
  Address locate(const Instruction& instruction) {
    Address address = instruction.address;
    if (is_displaced(address.base) && is_displaced(address.index) &&
        address.base != address.index) {
      add_displaced(address, instruction.all_registers());
      address = at(kScratch, address.displacement);
    } else {
      if (is_displaced(address.index)) address.index = readable(address.index);
      if (is_displaced(address.base)) address.base = readable(address.base);
    }
    if (address.base == rsp) {
      address.base = kStack;
      address.displacement += stack_delta_;
    }
    return instruction.thread_local_memory ? in_tls(address) : address;
  }

  // An operand that the verifier accepts for the instruction's memory. It may use r11.
  Address guard(const Instruction& instruction) {
    if (instruction.has_fixed_memory()) {
      return absolute(instruction.absolute);
    }
    const Address original = instruction.address;
    if (scratch_.kind == Scratch::clamped && scratch_.reg == original.base && is_near(original) &&
        !instruction.thread_local_memory) {
      return at(kScratch, original.displacement);
    }
    Address address = locate(instruction);
    if (!guards_data_) return address;
    if (const std::optional<Address> based = by_base(address, instruction)) {
      if (based->base == no_reg || is_safe(based->base)) return *based;
      // After a branch that runs natively, nothing brings the thread back.
      const bool may_fail = !instruction.prefetch && instruction.kind < Kind::jump;
      if (may_check_ && may_fail && checks_bases_ && based->displacement < kLowestAddress) {
        check(based->base);
        return *based;
      }
    }
    if (!is_near(address)) {
      out_->lea(gp(kScratch), memory(address));
      clobbered(bit(kScratch));
      address = at(kScratch);
    }
    if (instruction.prefetch) {
      // A bad address is no error here.
      mask_into_scratch(address.base);
    } else if (may_check_) {
      check(address.base);
      return address;
    } else {
      clamp_into_scratch(address.base);
    }
    return at(kScratch, address.displacement);
  }

  // The register is safe whichever way the branch is predicted. It keeps ZF, if that is live.
  void check(Reg reg) {
    if (trim_word_ && flags_dead_) {
      out_->test(gp(reg), gp(reg));
      out_.jump_if(kIfSign, failure(rsp, borrowed_));
      out_.trim(reg, *trim_word_);
    } else {
      const Mark state = out_.last_mark();
      out_->btr(gp(reg), 63);
      out_.mark(state.checking(reg));
      out_.jump_if(kIfCarry, failure(reg, borrowed_));
      out_.mark(state);
    }
    made_safe(reg);
  }

  // For implicit operands, which have to be safe where they are.
  void guard_in_place(RegSet pointers) {
    const auto for_each_unsafe = [&](auto guard_one) {
      for (const Reg reg : {rsi, rdi}) {
        if ((pointers & bit(reg)) != 0 && !is_safe(reg)) guard_one(reg);
      }
    };
    for_each_unsafe([&](Reg reg) { flags_dead_ ? check(reg) : leave_if_negative(reg); });
    for_each_unsafe([&](Reg reg) {
      mask_into_scratch(reg);
      out_->mov(gp(reg), gp(kScratch));
      copied(reg, kScratch);
    });
  }

  Address absolute(u64 address) {
    if (address <= INT32_MAX) return at(no_reg, static_cast<i64>(address));
    const i64 distance = static_cast<i64>(address - scratch_.address);
    if (scratch_.kind == Scratch::constant && distance >= -PRIVBOX_REACH && fits_i32(distance)) {
      return at(kScratch, distance);
    }
    set_constant(kScratch, address);
    return at(kScratch);
  }

  const Vector<FailedCheck>& failed_checks() const { return failed_checks_; }

 private:
  // No program is linked lower, so with less as its displacement the base is a pointer.
  static constexpr i32 kLowestAddress = 0x100000;

  struct Scratch {
    enum Kind : u8 { unknown, value, clamped, constant } kind = unknown;
    Reg reg = no_reg;
    u64 address = 0;
  };

  // So near its base that a negative base, or a clamped one, makes an address that nobody can map.
  static bool is_near(const Address& address) {
    return address.index == no_reg && address.displacement >= -PRIVBOX_REACH &&
           address.displacement < static_cast<i32>(kPage - kClamped);
  }

  bool is_narrow(Reg reg) const { return (narrow_ & bit(reg)) != 0; }

  // The same address, if it needs no more than a safe base.
  std::optional<Address> by_base(Address address, const Instruction& instruction) const {
    if (address.displacement < (address.base == no_reg ? 0 : -PRIVBOX_REACH)) return std::nullopt;
    if (address.index == no_reg) {
      const bool is_index = is_narrow(address.base) && address.displacement >= 0;
      if (is_index && !instruction.layout.high_byte) std::swap(address.base, address.index);
      return address;
    }
    // Through rbp a fault is another signal.
    if (address.shift == 0 && !is_narrow(address.index) && address.index != rbp &&
        is_narrow(address.base)) {
      std::swap(address.base, address.index);
    }
    if (!is_narrow(address.index) || address.index == address.base ||
        instruction.layout.high_byte) {
      return std::nullopt;
    }
    return address;
  }

  void made_safe(Reg reg) {
    safe_ |= bit(reg);
    narrow_ &= ~bit(reg);
  }

  Label failure(Reg cleared, RegSet borrowed) {
    failed_checks_.push_back({out_.new_label(), pc_, stack_delta_, cleared, borrowed});
    return failed_checks_.back().label;
  }

  // Keeps the flags, at a price that suits only what is rare. It makes nothing safe.
  void leave_if_negative(Reg reg) {
    const Mark state = out_.last_mark();
    out_->mov(memory(home(rcx)), x86::rcx);
    out_.mark(state.with_homes(bit(rcx)));
    out_->mov(x86::ecx, 63);
    if (reg == rcx) {
      out_->shrx(x86::rcx, memory(home(rcx)), x86::rcx);
    } else {
      out_->shrx(x86::rcx, gp(reg), x86::rcx);
    }
    const u32 positive = out_.skip(Emitter::Skip::if_rcx_zero);
    out_.jump(failure(rsp, borrowed_ | bit(rcx)));
    out_.land(positive);
    out_->mov(x86::rcx, memory(home(rcx)));
    out_.mark(state);
    forget();
  }

  // Keeps the flags. An access through a pointer with bit 63 set faults in the first page.
  void clamp_into_scratch(Reg reg) {
    if (reg != kScratch) {
      out_.clamp(kScratch, reg, kScratch);
      scratch_ = {Scratch::clamped, reg};
    } else {
      out_.clamp(kScratch, kScratch, borrow(safe_));
      give_back();
      out_.mark(here());
      scratch_ = {};
    }
    made_safe(kScratch);
  }

  void mask_into_scratch(Reg reg) {
    out_.mask(kScratch, reg);
    scratch_ = {};
    made_safe(kScratch);
  }

  void mask_into_stack(Reg from, i32 displacement, Mark state) {
    out_.double_into(kStack, from, displacement);
    state.stack_doubled = 1;
    out_.mark(state);
    out_.halve(kStack);
    state.stack_doubled = 0;
    out_.mark(state);
  }

  // r11 = base + index * scale, when both live in the context.
  void add_displaced(const Address& address, RegSet in_use) {
    load(kScratch, address.index);
    if (flags_dead_) {
      if (address.shift != 0) out_->shl(gp(kScratch), address.shift);
      out_->add(gp(kScratch), memory(home(address.base)));
    } else {
      const Reg base = borrow(in_use);
      out_->mov(gp(base), memory(home(address.base)));
      out_->lea(gp(kScratch), memory({base, kScratch, address.shift}));
      give_back();
      out_.mark(here());
    }
    clobbered(bit(kScratch));
  }

  Address in_tls(Address address) {
    if (address.base != no_reg && address.index != no_reg) {
      out_->lea(gp(kScratch), memory({address.base, address.index, address.shift}));
      clobbered(bit(kScratch));
      address = at(kScratch, address.displacement);
    }
    if (address.base != no_reg) {
      address.index = address.base;
      address.shift = 0;
    }
    return {kContext, address.index, address.shift, address.displacement - tls_offset_};
  }

  Emitter& out_;
  i32 tls_offset_;
  bool guards_data_;
  bool checks_bases_;
  std::optional<Label> trim_word_;
  FlagSet kept_by_checks_;
  u64 pc_ = 0;
  bool flags_dead_ = false;
  bool may_check_ = false;
  i32 stack_delta_ = 0;
  bool touched_ = false;
  RegSet safe_ = 0;
  RegSet narrow_ = 0;
  RegSet narrow_homes_ = 0;  // the displaced registers with such a value
  RegSet borrowed_ = 0;
  Scratch scratch_;
  Vector<FailedCheck> failed_checks_ = vector_with_room<FailedCheck>(16384);
};

}  // namespace privbox::jit
