// SPDX-License-Identifier: MIT
// The hot code as a graph, before it is laid out. Every edge but a call's leads to an instruction.
#pragma once

#include "../discover/profile.hpp"
#include "../discover/region.hpp"

namespace privbox::jit {

struct Graph {
  struct Facts {
    Heat heat;
    i32 stack = 0;  // rsp, from where it was when the inlined function began
  };

  Region region;
  Vector<Facts> facts = vector_with_room<Facts>(Region::kMaxInstructions);  // by instruction
  Vector<u32> roots;  // in the order in which to lay them out
};

}  // namespace privbox::jit
