// SPDX-License-Identifier: MIT
// Finds where the flags are dead, since the cheapest guards destroy them.
#pragma once

#include "region.hpp"

namespace privbox::jit {

class Liveness {
 public:
  Liveness(Region& region, const Translations& known, const Options& options)
      : region_(region), known_(known), exact_(options.flags_cross_calls) {}

  void solve() {
    for (bool changed = true; changed;) {
      changed = false;
      for (auto* run = region_.runs.end(); run != region_.runs.begin();) {
        --run;
        for (u32 index = run->end; index-- > run->first;) {
          Instruction& instruction = region_.instructions[index];
          instruction.live_after = after(instruction);
          const FlagSet live = before(instruction);
          changed |= live != instruction.live_flags && instruction.jumped_to;
          instruction.live_flags = live;
        }
      }
    }
    for (Instruction& call : region_.instructions) {
      if (call.is_call() && !exact_ && crosses(call)) call.stop(Exit::flags);
    }
  }

 private:
  FlagSet at_next(const Instruction& from) const { return at(from.next_index, from.next()); }
  FlagSet at_target(const Instruction& from) const { return at(from.target_index, from.target); }

  // Whether the code on either side of this call reads flags that the other side set.
  bool crosses(const Instruction& call) const {
    const FlagSet callee = call.kind == Kind::call ? at_target(call) : 0;
    return ((at_next(call) | callee) & kStatusFlags) != 0;
  }

  FlagSet at(u32 index, u64 pc) const {
    if (index != kNoIndex) return region_.instructions[index].live_flags;
    const Translated* translated = known_.find(pc);
    return translated != nullptr ? translated->live_flags : kAssumedFlags;
  }

  static FlagSet before(const Instruction& instruction) {
    const FlagSet written = instruction.flags_written;
    const FlagSet after = instruction.live_after;
    // A flag that only a count of zero would let through is kept, but shows no intent to read it.
    if (instruction.may_keep_flags) {
      return instruction.flags_read | (after & ~written) | (after & written) << 6;
    }
    return instruction.flags_read | (after & ~(written | written << 6));
  }

  FlagSet after(const Instruction& instruction) const {
    const FlagSet across_calls = exact_ ? kAssumedFlags : 0;
    switch (instruction.kind) {
      case Kind::call:
      case Kind::call_indirect: return crosses(instruction) ? kAssumedFlags : across_calls;
      case Kind::inlined_ret:
      case Kind::ret: return across_calls;
      // A jump through a fixed slot is a tail call.
      case Kind::jump_indirect:
        return instruction.has_absolute_memory() ? across_calls : kAssumedFlags;
      case Kind::stop: return kAssumedFlags;
      case Kind::guess: return 0;
      case Kind::inlined_call:
      case Kind::jump: return at_target(instruction);
      default: return at_next(instruction) | (instruction.target != 0 ? at_target(instruction) : 0);
    }
  }

  Region& region_;
  const Translations& known_;
  bool exact_;
};

}  // namespace privbox::jit
