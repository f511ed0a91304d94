// SPDX-License-Identifier: MIT
// Gathers the blocks that the profile calls hot. It inlines small callees, and tries the likely
// targets of indirect branches first. An edge to a cold block leads back to the first translation.
#pragma once

#include <optional>
#include <tuple>

#include "../discover/reader.hpp"
#include "graph.hpp"
#include "guesses.hpp"

namespace privbox::jit {

class Gatherer {
 public:
  static constexpr u32 kMaxDepth = 6;
  // A return address that is not compared lies in a frame of at most this size.
  static constexpr i32 kTrustedFrame = 64;

  // Takes only code that cannot be unloaded while a thread is at `pc`.
  Gatherer(CodeSource& source, const Translations& known, const Profile& profile,
           const Options& options, u64 pc)
      : source_(source), known_(known), profile_(profile), options_(options) {
    profile_.for_each_block([&](u64 head, const Profile::Block& block) {
      if (block.heat.is_hot() && block.role >= Role::entrance && source_.may_link(pc, head)) {
        heads_.push_back(head);
      }
    });
    std::ranges::sort(heads_, {}, [&](u64 head) {
      return std::tuple(profile_.find(head)->role, ~profile_.heat_of(head).count, head);
    });
  }

  // Takes each instruction that it reads off `budget`, and stops at 0. True once it has them all.
  bool gather_some(i64& budget) {
    Copy whole;
    for (; budget > 0; budget -= std::exchange(unpaid_, 0)) {
      if (!edges_.empty()) {
        visit(whole, pop(edges_));
      } else if (!calls_.empty()) {
        const Edge call = pop(calls_);
        if (indices_.find(call.pc) != nullptr || (is_hot(call.pc) && was_translated(call.pc))) {
          edges_.push_back(call);
        }
      } else if (next_head_ != heads_.size()) {
        calls_.push_back({heads_[next_head_++], kNoIndex, Way::target, {}});
      } else {
        return true;
      }
    }
    return false;
  }

  Graph finish() && {
    // The functions that were inlined come last, since their own copies may never run.
    for (const bool inlined : {false, true}) {
      for (const u64 head : heads_) {
        const u32* index = indices_.find(head);
        if (index != nullptr && (inlinable_.find(head) != nullptr) == inlined) {
          graph_.roots.push_back(*index);
        }
      }
    }
    return std::move(graph_);
  }

 private:
  static constexpr u32 kMaxInlined = 120;  // instructions, with those of its own inlined callees
  static constexpr u32 kFull = Region::kMaxInstructions * 2 / 3;  // the rest is for cold edges
  static constexpr int kCopyShift = 47;

  enum class Way : u8 { next, target };

  struct Edge {
    u64 pc;
    u32 from;  // or kNoIndex
    Way way;
    Graph::Facts facts;
  };

  // One inlined copy of a function, or with number 0 all the code that is not inlined.
  struct Copy {
    u64 number = 0;
    u32 depth = 0;
    u32 first = 0;
    bool may_return_elsewhere = false;
  };

  u32 size() const { return static_cast<u32>(graph_.facts.size()); }
  Instruction& at(u32 index) { return graph_.region.instructions[index]; }

  u32 add(const Instruction& instruction, Graph::Facts facts) {
    graph_.region.instructions.push_back(instruction);
    graph_.facts.push_back(facts);
    return size() - 1;
  }

  void link(u32 from, Way way, u32 to) {
    if (from != kNoIndex) (way == Way::next ? at(from).next_index : at(from).target_index) = to;
  }

  // A block with no counter is one where the flags are live throughout.
  bool is_hot(u64 pc) {
    const Profile::Block* block = profile_.find(pc);
    return (block == nullptr || block->heat.is_hot()) && size() < kFull &&
           !source_.code_at(pc).empty();
  }

  static Edge pop(Vector<Edge>& edges) {
    const Edge edge = edges.back();
    edges.pop_back();
    return edge;
  }

  bool was_translated(u64 pc) const { return known_.find(pc) != nullptr; }

  // False if the copy cannot be inlined.
  bool gather(Copy& copy, const Edge& start) {
    const std::size_t others = edges_.size();
    edges_.push_back(start);
    while (edges_.size() > others) {
      if (!visit(copy, pop(edges_)) || size() - copy.first > kMaxInlined) {
        edges_.resize(others);
        return false;
      }
    }
    return true;
  }

  bool visit(Copy& copy, Edge edge) {
    const u64 key = edge.pc | copy.number << kCopyShift;
    const bool in_range = edge.pc >> kCopyShift == 0;
    if (const u32* index = in_range ? indices_.find(key) : nullptr) {
      link(edge.from, edge.way, *index);
      copy.may_return_elsewhere |= graph_.facts[*index].stack != edge.facts.stack;
      return true;
    }
    const bool is_label = edge.from == kNoIndex || at(edge.from).kind >= Kind::jump;
    if (!is_hot(edge.pc) || (is_label && !was_translated(edge.pc))) {
      link(edge.from, edge.way, add(Instruction::jump_to(edge.pc), {}));
      return true;
    }
    Instruction instruction = reader_.read(edge.pc, source_.code_at(edge.pc).end);
    ++unpaid_;
    instruction.inlined = copy.depth != 0;
    if (const Profile::Block* block = profile_.find(edge.pc)) {
      edge.facts.heat = block->heat;
      instruction.entry = instruction.hot_entry = !instruction.inlined && block->role > Role::block;
    }
    const u32 index = add(instruction, edge.facts);
    indices_[key] = index;
    link(edge.from, edge.way, index);
    return instruction.is_indirect() ? follow_guesses(copy, index) : follow(copy, index);
  }

  void queue(u32 from, Way way, u64 pc, i32 stack_change = 0) {
    const Graph::Facts facts = graph_.facts[from];
    edges_.push_back({pc, from, way, {facts.heat, facts.stack + stack_change}});
  }

  bool follow(Copy& copy, u32 index) {
    const Instruction instruction = at(index);
    if (instruction.kind == Kind::call && inline_call(copy, index)) return true;
    if (instruction.kind == Kind::call) {
      calls_.push_back({instruction.target, index, Way::target, graph_.facts[index]});
    } else if (instruction.kind == Kind::jump || instruction.is_conditional()) {
      queue(index, Way::target, instruction.target);
    }
    const std::optional<i32> change = stack_change(instruction, graph_.facts[index].stack);
    copy.may_return_elsewhere |= !change || graph_.facts[index].stack + *change <= -kTrustedFrame;
    if (instruction.falls_through()) {
      queue(index, Way::next, instruction.next(), copy.depth != 0 ? change.value_or(0) : 0);
    }
    if (copy.depth == 0) return true;
    if (instruction.kind != Kind::ret) return instruction.kind < Kind::step;
    returns_.push_back(index);
    return instruction.value == 0 && (copy.may_return_elsewhere || graph_.facts[index].stack == 0);
  }

  // Nothing if the instruction could reach the return address, or let other code do so.
  static std::optional<i32> stack_change(const Instruction& instruction, i32 stack) {
    const Address address = instruction.address;
    if (instruction.has_memory && address.base == rsp &&
        (instruction.kind == Kind::lea || instruction.kind == Kind::bit_string ||
         address.index != no_reg || i64{stack} + address.displacement > -8)) {
      return std::nullopt;
    }
    switch (instruction.kind) {
      case Kind::push: return stack <= 0 && instruction.reg != rsp ? -8 : std::optional<i32>();
      case Kind::pop: return 8;
      case Kind::adjust_stack:
        return std::abs(instruction.value) < i64{kPage} ? instruction.value : std::optional<i32>();
      case Kind::ret: return 0;
      default: break;
    }
    const bool uses_stack = ((instruction.reads | instruction.writes) & bit(rsp)) != 0;
    return uses_stack || instruction.is_call() ? std::optional<i32>() : 0;
  }

  // Turns the branch into a chain of guesses, with the branch itself at the end.
  bool follow_guesses(Copy& copy, u32 index) {
    Instruction branch = at(index);
    const Graph::Facts facts = graph_.facts[index];
    const Guesses guesses =
        options_.flags_cross_calls ? Guesses{} : guess(branch, facts.heat, profile_, source_);
    if (copy.depth != 0 && !branch.is_call() && !guesses.complete) return false;
    branch.target = at(index).target = 0;
    branch.entry = branch.hot_entry = false;
    for (const u64 target : guesses.targets()) {
      at(index).make_guess(target);
      const u32 right = add(branch, facts);
      const u32 wrong = add(branch, {guesses.is_last(target) ? Heat{} : facts.heat, facts.stack});
      at(right).make_direct(target);
      link(index, Way::next, right);
      link(index, Way::target, wrong);
      follow(copy, right);
      index = wrong;
    }
    // A jump out of an inlined copy never comes back to it.
    if (branch.is_call()) follow(copy, index);
    return true;
  }

  bool inline_call(Copy& caller, u32 call) {
    const u64 callee = at(call).target;
    if (options_.flags_cross_calls || caller.depth == kMaxDepth || copies_ >> 16 != 0 ||
        refused_.find(callee) != nullptr || !profile_.heat_of(callee).is_hot() ||
        !graph_.facts[call].heat.busy) {
      return false;
    }
    // An inlined return hides from the liveness pass that a value comes back in the flags.
    const Translated* after = known_.find(at(call).next());
    if (after == nullptr || (after->live_flags & kStatusFlags) != 0) return false;
    Copy copy{++copies_, caller.depth + 1, size()};
    const std::size_t other_returns = returns_.size();
    const std::size_t other_calls = calls_.size();
    const bool inlined = gather(copy, {callee, call, Way::target, {}});
    if (inlined) {
      at(call).kind = Kind::inlined_call;
      caller.may_return_elsewhere |= copy.may_return_elsewhere;
      finish_copy(copy, call, std::span(returns_).subspan(other_returns));
    } else {
      at(call).target_index = kNoIndex;
      graph_.region.instructions.resize(copy.first);
      graph_.facts.resize(copy.first);
      calls_.resize(other_calls);
    }
    returns_.resize(other_returns);
    (inlined ? inlinable_ : refused_)[callee] = true;
    return inlined;
  }

  void finish_copy(const Copy& copy, u32 call, std::span<const u32> returns) {
    const u64 return_address = at(call).next();
    for (u32 index = copy.first; index < size(); ++index) {
      at(index).floating |= !copy.may_return_elsewhere;
    }
    for (u32 index : returns) {
      if (copy.may_return_elsewhere) {
        const Instruction ret = at(index);
        const u32 right = add(ret, graph_.facts[index]);
        link(index, Way::next, right);
        link(index, Way::target, add(ret, {}));
        at(index).has_memory = true;
        at(index).address = jit::at(rsp);
        at(index).make_guess(return_address);
        index = right;
      }
      at(index).kind = Kind::inlined_ret;
      at(index).target = return_address;
      edges_.push_back({return_address, index, Way::target, graph_.facts[call]});
    }
  }

  CodeSource& source_;
  const Translations& known_;
  const Profile& profile_;
  const Options& options_;
  Reader reader_{source_};
  Graph graph_;
  Vector<u64> heads_;
  std::size_t next_head_ = 0;
  i64 unpaid_ = 0;
  AddressMap<u32> indices_;  // by pc and the number of the copy
  AddressMap<bool> inlinable_;
  AddressMap<bool> refused_;
  u64 copies_ = 0;
  Vector<Edge> edges_ = vector_with_room<Edge>(1024);
  Vector<Edge> calls_ = vector_with_room<Edge>(1024);
  Vector<u32> returns_ = vector_with_room<u32>(1024);
};

}  // namespace privbox::jit
