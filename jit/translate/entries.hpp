// SPDX-License-Identifier: MIT
// The translator's view of the table. A slot serves every native address with the same low 16
// bits: it leads to the newest entry, and each entry passes what is not its own to the one before.
#pragma once

#include "../discover/code_source.hpp"
#include "image.hpp"

namespace privbox::jit {

class Entries {
 public:
  explicit Entries(CodeSource& source) : source_(source) {}

  // Writes an entry for `pc`. It keeps the flags, and falls through with the program at `pc`.
  void emit(Emitter& out, u64 pc) {
    u32& newest = newest_[pc & 0xffff];
    const u32 previous = std::exchange(newest, out.offset());
    if (previous < image_start_) changed_.push_back({static_cast<u32>(pc & 0xffff), previous});

    out.mark(Mark::in_context(bit(rcx)));
    out.entry();
    out->mov(x86::rcx, memory(kPcHome));
    if (const u64 latch = source_.latch_of(pc)) {
      out.constant(kScratch, latch);
      out->mov(x86::r11, memory(at(kScratch)));
      out->lea(x86::rcx, memory({rcx, kScratch}));
    }
    if (pc <= INT32_MAX) {
      out->lea(x86::rcx, memory(at(rcx, -static_cast<i64>(pc))));
    } else {
      out.constant(kScratch, -pc);
      out->lea(x86::rcx, memory({rcx, kScratch}));
    }
    const u32 match = out.skip(Emitter::Skip::if_rcx_zero);
    out.jump(Label::at(previous != 0 ? previous : PRIVBOX_LEAVE));
    out.land(match);
    out->mov(x86::rcx, memory(home(rcx)));
    out.mark(Mark::boxed(pc));
  }

  void clear() { std::fill(newest_.begin(), newest_.end(), 0); }

  void begin_image(u32 start) {
    image_start_ = start;
    changed_.clear();
  }

  void add_slots(const Image& image) const {
    for (const privbox_slot slot : changed_) image.add_slot({slot.index, newest_[slot.index]});
  }

  // The image will never be loaded.
  void abandon_image() {
    for (const privbox_slot slot : changed_) newest_[slot.index] = slot.entry;
  }

 private:
  CodeSource& source_;
  Vector<u32> newest_ = Vector<u32>(0x10000);
  Vector<privbox_slot> changed_;  // as they were before this image
  u32 image_start_ = 0;
};

}  // namespace privbox::jit
