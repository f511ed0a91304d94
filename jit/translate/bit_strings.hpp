// SPDX-License-Identifier: MIT
// bt, bts, btr and btc on memory, with the bit's number in a register. That number can reach any
// address, so the allowlist has only the forms with an immediate. This finds the word, and branches
// to the form for the bit. A loop around cmpxchg would be shorter, but no mark could tell a signal
// whether it has stored.
#pragma once

#include "guards.hpp"

namespace privbox::jit {

class BitStringTranslator {
 public:
  static constexpr u64 kMostBytes = 2400;

  BitStringTranslator(const Instruction& instruction, Emitter& out, Guards& guards)
      : instruction_(instruction), out_(out), guards_(guards) {}

  // Like the instruction itself, all this keeps ZF and no other flag.
  void write() && {
    find_word();
    guards_.check(kScratch);
    const Label done = out_.new_label();
    std::array<Label, 64> cases{};
    for (u32 number = 0; number < 1U << order_; ++number) {
      if (number != 0) {
        out_.bind(cases[number]);
        out_.mark(guards_.here());
      }
      for (u32 digit = std::countr_zero(number | 1U << order_); digit-- != 0;) {
        test_digit(digit);
        out_.jump_if(kIfCarry, cases[number + (1U << digit)] = out_.new_label());
      }
      out_.mask(kScratch, kScratch);
      out_.bytes(with_immediate(number));
      out_.mark(guards_.after(instruction_.next()));
      out_.jump(done);
    }
    out_.bind(done);
    guards_.forget();
  }

 private:
  // Into r11.
  void find_word() {
    if (instruction_.has_fixed_memory()) {
      out_.constant(kScratch, instruction_.absolute);
    } else {
      const Address base = guards_.locate(instruction_);
      out_->lea(gp(kScratch), memory(base));
    }
    guards_.clobbered(bit(kScratch));
    const Reg words = guards_.borrow(instruction_.all_registers());
    const Reg count = guards_.borrow(instruction_.all_registers());
    guards_.load(words, instruction_.fields.reg);
    if (order_ == 4) out_->movsx(gp(words), gp(words).r16());
    if (order_ == 5) out_->movsxd(gp(words), gp(words).r32());
    out_->mov(gp(count).r32(), order_);
    out_->sarx(gp(words), gp(words), gp(count));
    out_->lea(gp(kScratch), memory({kScratch, words, static_cast<u8>(order_ - 3)}));
    guards_.give_back();
    out_.mark(guards_.here());
  }

  void test_digit(u32 digit) {
    const Reg reg = instruction_.fields.reg;
    if (is_displaced(reg)) {
      out_->bt(memory(home(reg), 4), digit);
    } else {
      out_->bt(gp(reg).r32(), digit);
    }
  }

  // The four opcodes differ in the two bits that tell the immediate forms apart.
  Encoded with_immediate(u32 number) const {
    const Layout& layout = instruction_.layout;
    const unsigned operation = instruction_.bytes()[layout.modrm_at - 1] >> 3 & 3;
    Encoded encoded;
    if (order_ == 4) encoded.add(0x66);
    if (layout.lock) encoded.add(0xf0);
    encoded.add(0x40 | (layout.rex & 8) | encoding::kRexB);
    encoded.add(0x0f);
    encoded.add(0xba);
    encoding::add_address(encoded, (4 | operation) << 3, at(kScratch), false);
    encoded.add(number);
    return encoded;
  }

  const Instruction& instruction_;
  Emitter& out_;
  Guards& guards_;
  u32 order_ = instruction_.word_order();
};

}  // namespace privbox::jit
