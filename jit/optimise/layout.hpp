// SPDX-License-Identifier: MIT
// Orders hot code so that the likely path runs straight on. That takes fewer branches and cache
// lines, and fewer guards too, since the verifier forgets what it knows only at a label.
#pragma once

#include "graph.hpp"

namespace privbox::jit {

class Arranger {
 public:
  explicit Arranger(Graph graph) : graph_(std::move(graph)) {}

  Region run() && {
    for (const Instruction& instruction : code()) note_edges(instruction);
    for (const u32 root : graph_.roots) place_function(root);
    for (u32 index = 0; index < code().size(); ++index) {
      if (code()[index].called) place_function(index);
    }
    for (std::size_t next = 0; next < rare_.size(); ++next) place_function(rare_[next]);
    for (u32 index = 0; index < code().size(); ++index) {
      Instruction& instruction = code()[index];
      instruction.jumped_to = states_[index].edges > (states_[index].run_into ? 1 : 0);
      instruction.floating |= states_[index].edges == 1;
      instruction.floating &= !instruction.entry;
    }
    return std::move(graph_.region);
  }

 private:
  // How much less often than its branch a successor must run to be moved out of line, or far off.
  static constexpr u64 kUnlikely = 3;
  static constexpr u64 kRare = 32;

  struct State {
    u32 edges : 30 = 0;
    u32 placed : 1 = 0;
    u32 run_into : 1 = 0;
  };

  Vector<Instruction>& code() { return graph_.region.instructions; }
  Heat heat(u32 index) const { return graph_.facts[index].heat; }

  void note_edges(const Instruction& instruction) {
    if (instruction.next_index != kNoIndex) {
      Instruction& next = code()[instruction.next_index];
      ++states_[instruction.next_index].edges;
      if (!next.inlined && next.length != 0) {
        next.return_site |= instruction.is_call();
        next.entry |= instruction.is_call() || instruction.may_leave();
      }
    }
    if (instruction.target_index != kNoIndex) {
      Instruction& target = code()[instruction.target_index];
      ++states_[instruction.target_index].edges;
      target.called |= instruction.is_call();
      target.entry |= instruction.is_call();
    }
  }

  void place_function(u32 start) {
    pending_.clear();
    pending_.push_back(start);
    for (std::size_t next = 0; next < pending_.size(); ++next) {
      for (u32 index = pending_[next]; index != kNoIndex && states_[index].placed == 0;) {
        index = place(index);
      }
    }
  }

  // Returns the instruction that is to follow.
  u32 place(u32 index) {
    Vector<Run>& runs = graph_.region.runs;
    Instruction& instruction = code()[index];
    if (runs.empty() || runs.back().end != index) runs.push_back({instruction.pc, index, index});
    ++runs.back().end;
    states_[index].placed = 1;

    const u32 next = instruction.next_index;
    const u32 target = instruction.is_call() ? kNoIndex : instruction.target_index;
    instruction.runs_into_target = prefers_target(index, next, target);
    const u32 onward = instruction.runs_into_target ? target : next;
    put_off(instruction.runs_into_target ? next : target, index);
    // With one successor, what follows is as likely as this, whatever its count says.
    const bool chosen = next != kNoIndex && target != kNoIndex;
    if (!is_free(onward) || (chosen && is_rare(onward, index))) {
      put_off(onward, index);
      instruction.runs_into_target = false;
      return kNoIndex;
    }
    states_[onward].run_into = 1;
    return onward;
  }

  // A block that became hot in a later round may be the likely one by now.
  bool is_rare(u32 index, u32 from) const {
    return heat(index).round <= heat(from).round && heat(index).is_rarer(heat(from), kRare);
  }

  bool is_free(u32 index) {
    return index != kNoIndex && states_[index].placed == 0 && !code()[index].called;
  }

  bool prefers_target(u32 index, u32 next, u32 target) {
    if (!is_free(target)) return false;
    if (next == kNoIndex) return true;
    if (code()[index].kind != Kind::branch || !heat(target).is_hot()) return false;
    return !is_free(next) ||
           (heat(next).is_rarer(heat(index), kUnlikely) && !heat(target).is_rarer(heat(next), 1));
  }

  void put_off(u32 index, u32 from) {
    if (index == kNoIndex || states_[index].placed != 0) return;
    (is_rare(index, from) ? rare_ : pending_).push_back(index);
  }

  Graph graph_;
  Vector<State> states_ = Vector<State>(graph_.facts.size());
  Vector<u32> pending_;
  Vector<u32> rare_;
};

}  // namespace privbox::jit
