// SPDX-License-Identifier: MIT
// What the code before a SYSCALL instruction of the host's says about it: whether its number can be
// one that the monitor must see, and where a jump to a hook fits.
#pragma once

#include "../core/code/flow.hpp"

namespace privbox::monitor {

// The calls by which a host could undo a domain.
inline constexpr u32 kHooked[] = {
    SYS_mmap, SYS_mprotect, SYS_rt_sigaction,  SYS_sigaltstack, SYS_close_range, SYS_dup2,
    SYS_dup3, SYS_close,    SYS_pkey_mprotect, SYS_shmat,       SYS_personality};

// Its place in kHooked, or the size of that.
inline u64 hooked_kind(u32 number) {
  return std::find(std::begin(kHooked), std::end(kHooked), number) - kHooked;
}

inline bool is_hooked(u32 number) { return hooked_kind(number) != std::size(kHooked); }

// An instruction, and what it does to the general registers. A set of them has rax as bit 0.
class Step : public Instruction {
 public:
  static constexpr u32 kRax = 1;

  bool decode(const Code& code, u64 address) {
    return Instruction::decode(code, address, operands_);
  }

  // Whether it does nothing but fill one register.
  bool is_move() const {
    return whole(0) != 0 && (mnemonic == ZYDIS_MNEMONIC_MOV || mnemonic == ZYDIS_MNEMONIC_MOVSXD ||
                             mnemonic == ZYDIS_MNEMONIC_LEA || mnemonic == ZYDIS_MNEMONIC_XOR);
  }

  bool moves_constant() const {
    return mnemonic == ZYDIS_MNEMONIC_MOV && operands_[1].type == ZYDIS_OPERAND_TYPE_IMMEDIATE;
  }

  u32 written() const {
    constexpr u32 kCallerSaved = 0x0fc7;
    if (meta.category == ZYDIS_CATEGORY_CALL) return kCallerSaved;
    u32 set = mnemonic == ZYDIS_MNEMONIC_SYSCALL ? kRax : 0;
    for (int index = 0; index < operand_count; ++index) {
      if ((operands_[index].actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0) set |= named(index);
    }
    return set;
  }

  // The registers that hold a constant which is not in kHooked, from those that did before.
  u32 harmless_after(u32 before) const {
    const bool clears = mnemonic == ZYDIS_MNEMONIC_XOR && whole(0) == whole(1);
    const bool copies = mnemonic == ZYDIS_MNEMONIC_MOV && (whole(1) & before) != 0;
    const bool sets = moves_constant() && !is_hooked(operands_[1].imm.value.u);
    return (before & ~written()) | (clears || copies || sets ? whole(0) : 0);
  }

 private:
  u32 named(int index) const {
    if (index >= operand_count || operands_[index].type != ZYDIS_OPERAND_TYPE_REGISTER) return 0;
    const u32 number =
        ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, operands_[index].reg.value) -
        ZYDIS_REGISTER_RAX;
    return number < 16 ? 1U << number : 0;
  }

  u32 whole(int index) const { return operands_[index].size >= 32 ? named(index) : 0; }

  ZydisDecodedOperand operands_[ZYDIS_MAX_OPERAND_COUNT] = {};
};

// Decodes from every place where an instruction may start a little earlier. Those ways soon meet,
// and mostly show that the bytes at `site` lie within another instruction.
inline bool may_be_call(const Code& code, u64 site) {
  constexpr u64 kReach = 48;
  if (site - code.span.start < kReach) return true;
  Instruction each;
  for (u64 starts = (1U << ZYDIS_MAX_INSTRUCTION_LENGTH) - 1; starts != 0; starts &= starts - 1) {
    if (!each.decode(code, site - kReach + __builtin_ctzll(starts))) continue;
    if (each.span.end <= site) starts |= (starts & -starts) << each.length;
    if (each.span.end == site + 2 && each.mnemonic == ZYDIS_MNEMONIC_SYSCALL) return true;
  }
  return false;
}

// For bytes that may as well be data: how much the moves before them look like a hooked call's.
enum class Likeness { none, slight, strong };

inline Likeness judge_moves(const Code& code, u64 site) {
  constexpr u64 kReach = 40;
  Likeness most = Likeness::none;
  Step step;
  for (u64 from = site - std::min(kReach, site - code.span.start); from < site; ++from) {
    u64 at = from;
    int moves = 0;
    Likeness number = Likeness::none;
    for (; at < site && step.decode(code, at) && step.is_move(); at = step.span.end, ++moves) {
      if ((step.written() & Step::kRax) == 0) continue;
      number = step.moves_constant() ? Likeness::strong : Likeness::slight;
      if ((step.harmless_after(0) & Step::kRax) != 0) number = Likeness::none;
    }
    if (number == Likeness::slight && moves >= 3) number = Likeness::strong;
    if (at == site) most = std::max(most, number);
  }
  return most;
}

// Follows constants through one function.
class CallFlow {
 public:
  static constexpr u64 kLongestLead = 40;

  CallFlow(const Code& code, Range function)
      : code_(code), function_(function), scratch_(map_keyed(scratch_size(), 0)) {
    if (scratch_ == 0) return;
    // What no branch leads to is a case of a switch or a landing pad, where nothing is known.
    Instruction next;
    for (u64 at = function.start; at < function.end && next.decode(code, at); at = next.span.end) {
      const bool pads = next.mnemonic == ZYDIS_MNEMONIC_NOP || next.mnemonic == ZYDIS_MNEMONIC_INT3;
      if ((facts(at) & kReached) == 0 && !pads) follow(at);
    }
  }
  CallFlow(const CallFlow&) = delete;
  ~CallFlow() {
    if (scratch_ != 0) unmap_pages(scratch_, scratch_size());
  }

  Range function() const { return function_; }
  bool is_harmless(u64 site) const { return scratch_ != 0 && (facts(site) & Step::kRax) != 0; }

  // The instructions that a jump can replace: every way to `site` runs them and then only plain
  // ones. One alone is best, since no thread can be in the middle of it. Empty if there are none.
  Range room_before(u64 site) const {
    Range several;
    Instruction each;
    for (u64 at = site; scratch_ != 0 && (facts(at) & kJoined) == 0;) {
      const u64 length = facts(at) >> kBeforeShift;
      at -= length;
      if (length == 0 || site - at > kLongestLead || !each.decode(code_, at) || !is_plain(each))
        break;
      if (length >= kJumpSize) return each.span;
      if (several.empty() && site - at >= kJumpSize) several = {at, site};
    }
    return several;
  }

 private:
  // The facts about an instruction: the harmless registers before it, these bits, and the length of
  // the one that falls through to it.
  static constexpr u32 kRegisters = 0xffff;
  static constexpr u32 kReached = 1 << 16;
  static constexpr u32 kWaiting = 1 << 17;
  static constexpr u32 kJoined = 1 << 18;  // there is another way to it
  static constexpr u32 kBeforeShift = 24;

  static bool is_plain(const Instruction& each) {
    return each.branch_target() == 0 && each.meta.category != ZYDIS_CATEGORY_CALL &&
           each.mnemonic != ZYDIS_MNEMONIC_SYSCALL;
  }

  u64 scratch_size() const { return 2 * function_.size() * sizeof(u32); }
  u32& facts(u64 address) const { return pointer_to<u32>(scratch_)[address - function_.start]; }

  void follow(u64 entry) {
    u32* const waiting = &facts(function_.end);
    u64 count = 0;
    const auto reach = [&](u64 address, u32 harmless, u32 how) {
      if (!function_.contains(address)) return;
      u32& known = facts(address);
      const bool is_news = (known & kReached) == 0 || (known & kRegisters & ~harmless) != 0;
      if ((known & kReached) != 0) harmless &= known;
      known = (known & ~kRegisters) | harmless | how | kReached;
      if (!is_news || (known & kWaiting) != 0) return;
      known |= kWaiting;
      waiting[count++] = address - function_.start;
    };
    reach(entry, 0, kJoined);
    for (Step step; count != 0;) {
      const u64 at = function_.start + waiting[--count];
      facts(at) &= ~kWaiting;
      if (!step.decode(code_, at)) continue;
      const u32 harmless = step.harmless_after(facts(at) & kRegisters);
      reach(step.branch_target(), harmless, kJoined);
      if (step.falls_through()) reach(step.span.end, harmless, u32{step.length} << kBeforeShift);
    }
  }

  Code code_;
  Range function_;
  u64 scratch_;
};

}  // namespace privbox::monitor
