// SPDX-License-Identifier: MIT
// Gets the bytes of WRPKRU and XRSTOR out of code and keeps its meaning. A mistake here can break
// the program but opens nothing: install.hpp scans the result, and stubs.hpp each stub.
#pragma once

#include "locate.hpp"
#include "stubs.hpp"

namespace privbox::monitor {

class Rewriter {
 public:
  // `code` is a private copy of what is to run at `address`.
  Rewriter(u8* code, u64 size, u64 address, Stubs& stubs)
      : code_(code), size_(size), address_(address), stubs_(stubs) {}

  // Tries to remove the sequence at this offset. `around` is all the code that it is a part of.
  bool remove(u64 unsafe, const Code& around, const Functions& functions) {
    const auto start_of = [&](u64 offset) {
      return locate_instruction(around, functions, address_ + offset) - address_;
    };
    u64 at = start_of(unsafe);
    if (at > unsafe || !decode(at)) return false;
    if (in_.mnemonic == ZYDIS_MNEMONIC_WRPKRU) return trap(at);
    if (in_.mnemonic == ZYDIS_MNEMONIC_XRSTOR || in_.mnemonic == ZYDIS_MNEMONIC_XRSTOR64) {
      return guard_xrstor(at) || trap(at);
    }
    for (; at < unsafe + kUnsafeSize && decode(at); at += in_.length) {
      if (at > unsafe && start_of(at) != at) return false;
      if (swap_operands(at) || redirect_branch(at) || split_constant(at) || relocate(at)) {
        if (!is_unsafe(code_ + unsafe)) return true;
      }
    }
    return false;
  }

 private:
  bool decode(u64 at) { return in_.decode({{address_, address_ + size_}, code_}, address_ + at); }

  bool trap(u64 at) {
    std::memset(code_ + at, 0xcc, in_.length);
    code_[at] = 0x0f;
    code_[at + 1] = 0x0b;
    return true;
  }

  u64 next(u64 at) const { return address_ + at + in_.length; }

  bool jump_to(u64 at, u64 stub) {
    if (stub == 0) return false;
    std::memset(code_ + at, 0xcc, in_.length);
    code_[at] = 0xe9;
    store32(code_ + at + 1, stub - (address_ + at + kJumpSize));
    return true;
  }

  // The lazy binder's comes after `xor edx, edx`, so the flags are free for a check.
  bool guard_xrstor(u64 at) {
    const bool flags_free = at >= 2 && code_[at - 2] == 0x31 && code_[at - 1] == 0xd2;
    // Only `xrstor [rsp + offset]`, which 32-bit code reads the same way, check and all.
    const bool plain = in_.length == kJumpSize && code_[at + 2] == 0x6c && code_[at + 3] == 0x24;
    if (!flags_free || !plain || code_[at] != 0x0f || address_ >> 33 == 0) return false;
    return jump_to(at, stubs_.add(address_ + at, [&](Stub& stub) {
      stub.checked_xrstor(code_ + at, in_.length);
      stub.jump(next(at));
    }));
  }

  // `add edi, ebp` and its kin have a second encoding.
  bool swap_operands(u64 at) {
    if (in_.length != 2 || code_[at] != 0x01 || code_[at + 1] < 0xc0) return false;
    const u8 modrm = code_[at + 1];
    code_[at] = 0x03;
    code_[at + 1] = 0xc0 | (modrm & 7) << 3 | (modrm >> 3 & 7);
    return true;
  }

  bool redirect_branch(u64 at) {
    const auto& operand = in_.raw.imm[0];
    if (operand.is_relative == 0 || operand.size != 32) return false;
    const u64 target = next(at) + operand.value.s;
    const u64 stub = stubs_.add(address_ + at, [&](Stub& out) { out.jump(target); });
    if (stub != 0) store32(code_ + at + operand.offset, stub - next(at));
    return stub != 0;
  }

  // `mov reg, constant` becomes a move of its bytes in reverse, and BSWAP.
  bool split_constant(u64 at) {
    const auto& operand = in_.raw.imm[0];
    if (in_.opcode_map != ZYDIS_OPCODE_MAP_DEFAULT || (in_.opcode & 0xf8) != 0xb8) return false;
    if (operand.size < 32 || operand.offset > 2) return false;
    return jump_to(at, stubs_.add(address_ + at, [&](Stub& stub) {
      u8* copy = stub.bytes(code_ + at, in_.length);
      std::reverse(copy + operand.offset, copy + in_.length);
      stub.bytes(code_ + at, operand.offset - 1);
      stub.bytes({0x0f, static_cast<u8>(0xc8 | (in_.opcode & 7))});
      stub.jump(next(at));
    }));
  }

  bool is_relative() const { return (in_.attributes & ZYDIS_ATTRIB_IS_RELATIVE) != 0; }

  bool relocate(u64 at) {
    if (in_.length < kJumpSize || in_.raw.imm[0].is_relative != 0) return false;
    const bool calls = in_.mnemonic == ZYDIS_MNEMONIC_CALL;
    if (calls && !is_relative()) return false;
    const u64 stub = stubs_.add(address_ + at, [&](Stub& out) {
      u8* copy = out.bytes(code_ + at, in_.length);
      if (is_relative()) out.relative(copy + in_.raw.disp.offset, next(at) + in_.raw.disp.value);
      // The call stays where it was, for the return address. Its stub jumps.
      if (calls) copy[in_.raw.modrm.offset] = 0x25;
      out.jump(next(at));
    });
    if (!calls || stub == 0) return jump_to(at, stub);
    std::memset(code_ + at, 0x90, in_.length);
    code_[at + in_.length - kJumpSize] = 0xe8;
    store32(code_ + at + in_.length - 4, stub - next(at));
    return true;
  }

  u8* code_;
  u64 size_;
  u64 address_;
  Stubs& stubs_;
  Instruction in_;
};

}  // namespace privbox::monitor
