// SPDX-License-Identifier: MIT
// Writes the few DWARF encodings that the twin's unwind table needs.
#pragma once

#include "../../common/vector.hpp"

namespace privbox::jit::dwarf {

// DW_OP_*, from section 7.7.1 of DWARF 5.
enum class Op : u8 {
  deref = 0x06,
  constant = 0x11,
  dup = 0x12,
  drop = 0x13,
  over = 0x14,
  pick = 0x15,
  swap = 0x16,
  rot = 0x17,
  bit_and = 0x1a,
  minus = 0x1c,
  mul = 0x1e,
  bit_or = 0x21,
  plus = 0x22,
  shr = 0x25,
  bit_xor = 0x27,
  branch = 0x28,
  eq = 0x29,
  gt = 0x2b,
  le = 0x2c,
  ne = 0x2e,
  skip = 0x2f,
  breg0 = 0x70,
};

inline constexpr u8 kDefineCfaExpression = 0x0f;
inline constexpr u8 kValueExpression = 0x16;

// By hardware number.
inline constexpr std::array<u8, 16> kColumns = {0, 2, 1,  3,  7,  6,  4,  5,
                                                8, 9, 10, 11, 12, 13, 14, 15};
inline constexpr u8 kPcColumn = 16;

class Writer {
 public:
  std::span<u8> bytes() { return bytes_; }
  u64 size() const { return bytes_.size(); }

  template <class T>
  u64 put(const T& value) {
    const auto* first = reinterpret_cast<const u8*>(&value);
    bytes_.insert(bytes_.end(), first, first + sizeof value);
    return size() - sizeof value;
  }

  template <class T>
  void replace(u64 at, const T& value) {
    std::memcpy(&bytes_[at], &value, sizeof value);
  }

  void put_signed(i64 value) {
    for (; value < -64 || value > 63; value >>= 7) put<u8>(value | 0x80);
    put<u8>(value & 0x7f);
  }

  // A CIE or an FDE.
  template <class Body>
  void record(Body body) {
    const u64 start = put<u32>(0);
    body();
    while (size() % 8 != 0) put<u8>(0);
    replace<u32>(start, size() - start - 4);
  }

  // An expression of under 16 KiB, after its length.
  template <class Body>
  void block(Body body) {
    const u64 start = put<u16>(0);
    body();
    const u64 length = size() - start - 2;
    replace<u16>(start, (length & 0x7f) | 0x80 | length >> 7 << 8);
  }

  // Each step is an operation, or a number to push.
  template <class... Steps>
  void run(Steps... steps) {
    (step(steps), ...);
  }

  void push_register(u8 column) {
    put<u8>(static_cast<u8>(Op::breg0) + column);
    put_signed(0);
  }

  void pick(u8 depth) {
    put(Op::pick);
    put(depth);
  }

  // Pops a condition.
  template <class Body>
  void when(Body body) {
    run(0, Op::eq, Op::branch);
    const u64 distance = put<u16>(0);
    body();
    replace<u16>(distance, size() - distance - 2);
  }

  void jump_back(u64 target) {
    put(Op::skip);
    put<u16>(target - size() - 2);
  }

 private:
  void step(Op op) { put(op); }
  void step(i64 value) {
    put(Op::constant);
    put_signed(value);
  }

  Vector<u8> bytes_ = vector_with_room<u8>(4 * kPage);
};

}  // namespace privbox::jit::dwarf
