// SPDX-License-Identifier: MIT
// The kernel restarts a restartable sequence only at its native address, so one must run natively.
#pragma once

#include "code_source.hpp"

namespace privbox::jit {

// The kernel's struct rseq_cs, whose header clashes with those of some rseq libraries.
struct alignas(32) SequenceDescriptor {
  u32 version;
  u32 flags;
  u64 start_ip;
  u64 post_commit_offset;
  u64 abort_ip;
};

// Whether `constant`, which the instruction at `pc` names, is the descriptor of a sequence nearby.
inline bool is_sequence_descriptor(u64 constant, u64 pc, CodeSource& source) {
  constexpr u64 kNearby = 4096;
  if (constant < kPage || constant % alignof(SequenceDescriptor) != 0) return false;
  if (!source.is_readable(constant, sizeof(SequenceDescriptor))) return false;
  const auto sequence = peek<SequenceDescriptor>(constant);
  return sequence.version == 0 && sequence.start_ip - pc + kNearby < 2 * kNearby &&
         sequence.post_commit_offset - 1 < kNearby && !source.code_at(sequence.abort_ip).empty();
}

}  // namespace privbox::jit
