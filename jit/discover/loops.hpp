// SPDX-License-Identifier: MIT
// Finds an instruction on each cycle of a region. A backward branch is no sign of one: compilers
// put rare blocks at the end of a function, and jump back from there.
#pragma once

#include "region.hpp"

namespace privbox::jit {

inline void find_loops(Region& region) {
  enum State : u8 { unseen, before_next, before_target, leaving, done };
  Vector<Instruction>& code = region.instructions;
  Vector<State> states(code.size());
  auto path = vector_with_room<u32>(code.size() + 1);
  const auto follow = [&](u32 index) {
    if (index == kNoIndex || states[index] == done) return;
    if (states[index] == unseen) {
      states[index] = before_next;
      path.push_back(index);
    } else {
      code[index].role = Role::loop;
      code[index].entry = true;
    }
  };
  for (u32 start = 0; start < code.size(); ++start) {
    for (follow(start); !path.empty();) {
      const Instruction& instruction = code[path.back()];
      State& state = states[path.back()];
      const State step = std::exchange(state, State(state + 1));
      if (step == before_next) follow(instruction.next_index);
      if (step == before_target && !instruction.is_call()) follow(instruction.target_index);
      if (step == leaving) path.pop_back();
    }
  }
}

}  // namespace privbox::jit
