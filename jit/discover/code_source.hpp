// SPDX-License-Identifier: MIT
// What discovery may ask of the code that it reads.
#pragma once

#include "../../base/objects.hpp"
#include "../common/types.hpp"

namespace privbox::jit {

inline u64 past_endbr64(u64 pc) { return pc + (peek<u32>(pc) == 0xfa1e0ff3 ? 4 : 0); }

// Where the translator finds code, and the tables and pointers that code refers to.
class CodeSource {
 public:
  // Code that does not change. Empty if `pc` is not in any.
  virtual Range code_at(u64 pc) = 0;
  virtual bool is_readable(u64 address, u64 size) = 0;
  virtual bool is_constant(u64 address, u64 size) = 0;
  // Where a jump at `pc` through the writable `slot` will probably go, or 0.
  virtual u64 guess_target(u64 pc, u64 slot) = 0;
  // Whether the code at `to` stays loaded for as long as that at `from` does.
  virtual bool may_link(u64 from, u64 to) = 0;
  // A function that ends the process, and so is not worth translating ahead of time.
  virtual bool is_fatal(u64 function) = 0;

  // For a source whose code can change or go: a translation is right only while these bytes stay,
  virtual void rely_on(u64 /*address*/, u64 /*size*/) {}
  // and while that of the target of each direct branch does.
  virtual void note_branch(u64 /*from*/, u64 /*to*/) {}
  // The address of a word that is 0 while an entry for `pc` may be taken, or 0 if it always may.
  virtual u64 latch_of(u64 /*pc*/) { return 0; }

 protected:
  ~CodeSource() = default;
};

}  // namespace privbox::jit
