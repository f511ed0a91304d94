// SPDX-License-Identifier: MIT
// With dispatch, a system call costs a signal. So a domain's SYSCALL that comes often is sent
// through the gate. That asks for nothing that the instruction could not, and dispatch stays on.
#pragma once

#include "install.hpp"

namespace privbox::monitor {

// What a stub leaves on the stack, below the red zone, of the registers that the gate changes.
struct ShortcutFrame {
  u64 next;  // the address after the SYSCALL
  u64 rdi, rdx, rax, flags;
};

// Only one instruction is replaced, and the monitor goes on after the SYSCALL or starts it again in
// its old place. So no thread, and no frame of a signal, can point into the middle of a change.
class Shortcut {
 public:
  // A patch costs about as much as this many signals.
  static constexpr u8 kWorthwhile = 24;

  Shortcut(Regions& regions, int key, u64 site) : regions_(regions), key_(key), site_(site) {}

  // Needs the lock. The SYSCALL has just been run with this number.
  void make(u32 number) {
    // Unwinders know the one by its bytes, and the other may have no stack.
    if (number == SYS_rt_sigreturn || number == SYS_exit) return;
    const Range span = code_.span;
    if (!regions_.have_room() ||
        regions_.kinds_owned(key_, span.start, span.end) != kind_bit(Region::code) ||
        !read_memory(bytes_, span.start, sizeof bytes_) ||
        std::memcmp(bytes_ + kBefore, "\x0f\x05", kShort) != 0) {
      return;
    }
    // With REX.B, the move would be to r8d.
    const bool moves_number = (bytes_[0] & 0xf1) != 0x41 && bytes_[1] == 0xb8 &&
                              peek<u32>(address_of(bytes_ + 2)) == number;
    if (moves_number) {
      divert(regions_, {site_ - kJumpSize, site_}, key_, [this](Stub& out) {
        out.bytes(bytes_ + 1, kJumpSize);
        write_stub(out);
      });
    } else if (const Range nop = find_nop(); !nop.empty()) {
      jump_by_way_of(nop);
    }
  }

 private:
  static constexpr u64 kBefore = kJumpSize + 1;
  static constexpr u64 kShort = 2;  // the size of a SYSCALL, and of a short jump
  static constexpr u64 kShortReach = 127;

  // One that a short jump reaches, and that holds a short jump and a long one.
  Range find_nop() const {
    Instruction each;
    for (u64 at = site_ + kShort; at <= site_ + kShortReach && each.decode(code_, at);
         at = each.span.end) {
      // Since 2.41, glibc cancels a thread only if it is interrupted within such a function.
      if (at == site_ + kShort && each.meta.category == ZYDIS_CATEGORY_RET) break;
      if (each.mnemonic == ZYDIS_MNEMONIC_NOP && each.length >= kShort + kJumpSize)
        return each.span;
    }
    return {};
  }

  // The NOP becomes a jump over its rest, where the jump to the stub lies.
  void jump_by_way_of(Range nop) {
    patch(regions_, site_, nop.end - site_, key_, [&](u8* copy, Stubs& stubs) {
      const auto jump_short = [&](u64 from, u64 to) {
        copy[from - site_] = 0xeb;
        copy[from - site_ + 1] = static_cast<u8>(to - (from + kShort));
      };
      const u64 stub = stubs.add(site_, [this](Stub& out) { write_stub(out); });
      const u64 hidden = nop.start + kShort;
      std::memset(copy + (nop.start - site_), 0x90, nop.size());
      copy[hidden - site_] = kJumpOpcode;
      store32(copy + (hidden - site_) + 1, stub - (hidden + kJumpSize));
      jump_short(nop.start, nop.end);
      jump_short(site_, hidden);
      return stub != 0;
    });
  }

  void write_stub(Stub& out) const {
    const u64 entry = address_of(label::start);
    out.bytes({0x48, 0x8d, 0x64, 0x24, 0x80});  // lea rsp, [rsp-128]
    out.bytes({0x9c, 0x50, 0x52, 0x57});        // pushfq; push rax; push rdx; push rdi
    constexpr u8 kLoadNext[] = {0x48, 0x8d, 0x0d, 0, 0, 0, 0};  // lea rcx, [rip+...]
    out.relative(out.bytes(kLoadNext, sizeof kLoadNext) + 3, site_ + kShort);
    out.bytes({0x51, 0xbf, static_cast<u8>(Op::system_call), 0, 0, 0});  // push rcx; mov edi,
    out.bytes({0x49, 0xbb});                                             // mov r11,
    out.bytes(&entry, sizeof entry);
    out.bytes({0x41, 0xff, 0xe3});  // jmp r11
  }

  Regions& regions_;
  int key_;
  u64 site_;
  u8 bytes_[kBefore + kShortReach + ZYDIS_MAX_INSTRUCTION_LENGTH] = {};
  Code code_{{site_ - kBefore, site_ - kBefore + sizeof bytes_}, bytes_};
};

}  // namespace privbox::monitor
