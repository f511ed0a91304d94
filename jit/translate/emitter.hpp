// SPDX-License-Identifier: MIT
// Writes code with its labels and marks.
#pragma once

#include <span>

#include "../../base/key_instructions.hpp"
#include "../common/vector.hpp"
#include "../common/verifier.hpp"
#include "../discover/reencode.hpp"
#include "assembler.hpp"
#include "state_marks.hpp"

namespace privbox::jit {

inline x86::Operand gp(Reg reg) { return {reg, 8}; }

inline x86::Operand memory(const Address& address, u32 size = 8) { return {address, size}; }

// An offset in the box, or a place in the code being written that may not be known yet.
struct Label {
  u32 id;
  bool fixed = false;

  static Label at(u32 offset) { return {offset, true}; }
};

enum Condition : u8 { kIfCarry = 2, kIfEqual = 4, kIfNotEqual = 5, kIfSign = 8 };

class Emitter {
 public:
  // `buffer` receives the code that will lie at offset `start`.
  Emitter(std::span<u8> buffer, u32 start, u32 label_count = 0)
      : buffer_(buffer), start_(start), assembler_(buffer), labels_(label_count) {
    marks_.reserve(2 * label_count + 256);
    links_.reserve(label_count + 256);
  }

  x86::Assembler* operator->() { return &assembler_; }
  u32 offset() const { return start_ + assembler_.offset(); }

  void bytes(std::initializer_list<u8> list) { assembler_.embed(list.begin(), list.size()); }
  void bytes(const Encoded& encoded) { assembler_.embed(encoded.bytes.data(), encoded.length); }

  void mark(Mark mark) {
    mark.offset = offset();
    // A lookup takes the last mark at an offset, but a boundary has a meaning of its own.
    if (!marks_.empty() && marks_.back().offset == mark.offset) {
      Mark& last = marks_.back();
      if (last.boundary == 0 || (last.pc == mark.pc && mark.pc_in == kPcInMark)) {
        mark.boundary |= last.boundary;
        marks_.pop_back();
      }
    }
    marks_.push_back(mark);
  }
  Mark last_mark() const {
    Mark mark = marks_.back();
    mark.boundary = 0;
    return mark;
  }
  void mark_boundary() { marks_.back().boundary = 1; }

  // Labels below the constructor's `label_count` exist from the start.
  Label new_label() {
    labels_.push_back();
    return {static_cast<u32>(labels_.size() - 1)};
  }
  void bind(Label label) { labels_[label.id].offset = offset(); }
  // A label that only later images will jump to.
  void bind_for_later(Label label) {
    labels_[label.id] = {offset(), 1};
    entry();
  }
  u32 offset_of(Label label) const { return label.fixed ? label.id : labels_[label.id].offset; }
  // The verifier lets a later image jump only where some branch of this one does.
  bool is_target(Label label) const { return labels_[label.id].used; }

  void jump(Label target) {
    if (!short_branch(0xeb, target)) long_branch({0xe9}, target);
  }
  void jump_if(u8 condition, Label target) {
    if (!short_branch(0x70 | condition, target)) {
      long_branch({0x0f, static_cast<u8>(0x80 | condition)}, target);
    }
  }
  void call(Label target) { long_branch({0xe8}, target); }
  void jump_through(Label slot) { long_branch({0xff, 0x25}, slot); }

  // A two-byte branch over the code that follows, up to land().
  enum class Skip : u8 { always = 0xeb, if_rcx_zero = 0xe3 };
  u32 skip(Skip when) {
    bytes({static_cast<u8>(when), 0});
    return offset();
  }
  void land(u32 skipped_from) {
    if (offset() - skipped_from > 127) assembler_.fail();
    if (!assembler_.has_failed()) buffer_[skipped_from - start_ - 1] = offset() - skipped_from;
  }

  // The sequences below are those of docs/internals/sandbox.md, byte for byte.
  void constant(Reg reg, u64 value) {
    // An address may by chance hold bytes that a process with domains cannot have in its twin.
    constexpr i32 kShift = 0x01010101;
    const bool is_shifted = has_unsafe_bytes(value);
    bytes({static_cast<u8>(0x48 | reg >> 3), static_cast<u8>(0xb8 | (reg & 7))});  // movabs
    assembler_.embed(is_shifted ? value - kShift : value);
    if (!is_shifted) return;
    if (value >> 63 != 0) return assembler_.lea(gp(reg), memory(at(reg, kShift)));
    double_into(reg, reg, kShift);
    halve(reg);
  }

  // For a value that need not be safe.
  void load(Reg reg, u64 value) {
    if (value <= INT32_MAX) return assembler_.mov(gp(reg), value);
    constant(reg, value);
  }

  void store_constant(const Address& to, u64 value, Reg through) {
    if (value <= INT32_MAX) {
      assembler_.mov(memory(to), value);
    } else {
      constant(through, value);
      assembler_.mov(memory(to), gp(through));
    }
  }

  void double_into(Reg to, Reg from, i32 displacement = 0) {
    assembler_.lea(gp(to), memory({from, from, 0, 2 * displacement}));
  }
  void halve(Reg reg) { assembler_.rorx(gp(reg), gp(reg), 1); }
  void mask(Reg to, Reg from) {
    double_into(to, from);
    halve(to);
  }

  // Code that never runs, and holds the word that trims read.
  Label word_for_trims() {
    constant(kScratch, INT64_MAX);
    return Label::at(offset() - sizeof(u64));
  }
  void trim(Reg reg, Label word) {
    const auto rex = static_cast<u8>(0x48 | (reg & 8) >> 1);
    long_branch({rex, 0x23, static_cast<u8>((reg & 7) << 3 | 5)}, word);  // and reg, [rip + word]
  }

  // `count` is overwritten, and is not `from`.
  void clamp(Reg to, Reg from, Reg count) {
    assembler_.mov(gp(count).r32(), 63);
    assembler_.sarx(gp(count), gp(from), gp(count));
    assembler_.shrx(gp(to), gp(from), gp(count));
  }

  void landing(Label label) {
    bind(label);
    assembler_.or_(x86::rsp, PRIVBOX_STACK_ROOM);
  }

  void dispatch() {
    assembler_.movzx(x86::ecx, x86::r11w);
    long_branch({0x4c, 0x8d, 0x1d}, Label::at(PRIVBOX_TABLE));
    assembler_.jmp(memory({kScratch, rcx, 3}));
  }

  void entry() { bytes({0xf3, 0x0f, 0x1e, 0xfa}); }

  // Fills bytes that never run, up to `end`. Long nops are fewer instructions to verify.
  void pad_to(u32 end) {
    if (offset() > end) assembler_.fail();
    if (assembler_.has_failed()) return;
    constexpr u64 kLongNop = 0x841f0f;
    constexpr u16 kTrap = 0x0b0f;  // ud2
    u32 left = end - offset();
    for (; left >= sizeof kLongNop + sizeof kTrap; left -= sizeof kLongNop)
      assembler_.embed(kLongNop);
    if (left % 2 != 0) assembler_.nop();
    for (; left >= sizeof kTrap; left -= sizeof kTrap) assembler_.embed(kTrap);
  }

  // Resolves the branches. False if the buffer was too small or an instruction had no encoding.
  bool finish() {
    if (assembler_.has_failed()) return false;
    for (const Link& link : links_) {
      const u32 distance = labels_[link.label].offset - link.end;
      std::memcpy(&buffer_[link.end - start_ - 4], &distance, 4);
    }
    return true;
  }

  Vector<Mark> take_marks() { return std::move(marks_); }

 private:
  struct LabelState {
    u32 offset : 31 = 0;  // 0 until bound: the table lies there
    u32 used : 1 = 0;
  };
  struct Link {
    u32 end;
    u32 label;
  };

  static bool has_unsafe_bytes(u64 value) {
    const auto* const first = reinterpret_cast<const u8*>(&value);
    for (u64 index = 0; index + kUnsafeSize <= sizeof value; ++index) {
      if (is_unsafe(first + index)) return true;
    }
    return false;
  }

  bool short_branch(u8 opcode, Label target) {
    if (!target.fixed) labels_[target.id].used = 1;
    const i64 distance = i64{offset_of(target)} - (offset() + 2);
    if (distance < -128 || distance > 127) return false;
    bytes({opcode, static_cast<u8>(distance)});
    return true;
  }

  void long_branch(std::initializer_list<u8> opcode, Label target) {
    bytes(opcode);
    assembler_.embed<u32>(offset_of(target) - (offset() + 4));
    if (target.fixed) return;
    labels_[target.id].used = 1;
    if (offset_of(target) == 0) links_.push_back({offset(), target.id});
  }

  std::span<u8> buffer_;
  u32 start_;
  x86::Assembler assembler_;
  Vector<LabelState> labels_;
  Vector<Link> links_;
  Vector<Mark> marks_;
};

}  // namespace privbox::jit
