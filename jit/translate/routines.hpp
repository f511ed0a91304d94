// SPDX-License-Identifier: MIT
// The first image of every box: the code that all the later ones share.
#pragma once

#include "image.hpp"

namespace privbox::jit {

// With the pc and rcx, what the runtime stores home before an invoke, since that is a system call.
inline constexpr RegSet kSavedAtInvoke = bit(rax) | bit(rcx) | bit(rdx) | bit(rsi) | bit(rdi);

// Offsets in the box. Each is an entry, so that any image may jump to it.
struct Routines {
  u32 resume;    // what an invoke names
  u32 jump;      // to the pc in the context
  u32 returned;  // to the address just popped
  std::array<u32, kExitKinds> exits;

  // At the pc in the context.
  Label exit(Exit reason) const { return Label::at(exits[static_cast<u8>(reason)]); }
};

inline void emit_jump_to_saved_pc(Emitter& out) {
  out.mark(Mark::in_context());
  out->mov(memory(home(rcx)), x86::rcx);
  out.mark(Mark::in_context(bit(rcx)));
  out.dispatch();
}

inline Image make_routines(Routines& routines) {
  Image image(PRIVBOX_CODE, kPage);
  Emitter out(image.code_buffer(), PRIVBOX_CODE);
  const auto begin = [&out](Mark mark) {
    const u32 offset = out.offset();
    out.mark(mark);
    out.entry();
    return offset;
  };

  routines.resume = begin(Mark::in_context(kSavedAtInvoke));
  for (const Reg reg : {rax, rdx, rsi, rdi}) out->mov(gp(reg), memory(home(reg)));
  out->mov(x86::r11, memory(kPcHome));
  out.dispatch();

  routines.jump = begin(Mark::in_context());
  out->mov(x86::r11, memory(kPcHome));
  emit_jump_to_saved_pc(out);

  routines.returned = begin(Mark::returned());
  out->mov(x86::r11, memory(at(kStack, -8)));
  out->mov(memory(kPcHome), x86::r11);
  emit_jump_to_saved_pc(out);

  for (u32 exit = 0; exit < kExitKinds; ++exit) {
    routines.exits[exit] = begin(Mark::in_context());
    out->mov(memory(home(rcx)), x86::rcx);
    out->mov(x86::r11d, exit);
    out.jump(Label::at(PRIVBOX_LEAVE));
  }

  image.seal(out);
  image.add_slot({PRIVBOX_EMPTY_SLOT, routines.returned});
  return image;
}

}  // namespace privbox::jit
