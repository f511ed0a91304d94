// SPDX-License-Identifier: MIT
// Finds the code that can be reached from an address: its function first, then the callees,
// nearest first, until the budget is spent.
#pragma once

#include "jump_tables.hpp"
#include "loops.hpp"
#include "profile.hpp"
#include "reader.hpp"

namespace privbox::jit {

class Discovery {
 public:
  Discovery(CodeSource& source, const Translations& known, Profile& profile, const Options& options)
      : source_(source), known_(known), profile_(profile), options_(options) {}

  Region run(u64 root) && {
    entries_.push_back(root);
    functions_.push_back(root);
    const u32 budget = std::min(options_.budget, options_.limit - 1);
    for (std::size_t next = 0; next < functions_.size() && size() <= budget; ++next) {
      decode_function(functions_[next]);
    }
    std::ranges::sort(region_.runs, {}, &Run::pc);
    link();
    find_loops(region_);
    return std::move(region_);
  }

 private:
  u32 size() const { return static_cast<u32>(region_.instructions.size()); }

  u32 index_of(u64 pc) const {
    const u32* index = indices_.find(pc);
    return index != nullptr ? *index : kNoIndex;
  }

  bool is_new(u64 pc) const { return index_of(pc) == kNoIndex && known_.find(pc) == nullptr; }

  void decode_function(u64 start) {
    function_ = start;
    blocks_.push_back(start);
    while (!blocks_.empty() && size() < options_.limit) {
      const u64 pc = blocks_.back();
      blocks_.pop_back();
      decode_run(pc);
    }
  }

  void decode_run(u64 pc) {
    if (!is_new(pc)) return;
    const Range code = source_.code_at(pc);
    const u32 first = size();
    const u64 start = pc;
    while (code.contains(pc) && size() < Region::kMaxInstructions && is_new(pc)) {
      indices_[pc] = size();
      const Instruction& instruction = region_.instructions.push_back(reader_.read(pc, code.end));
      if (instruction.length == 0) break;
      tables_.observe(instruction, reader_.decoder());
      // To leave at the function's start lets the thread come back when it returns.
      if (instruction.exit == Exit::foreign) {
        region_.instructions[index_of(function_)].stop(Exit::foreign);
      }
      if (!follow(instruction)) break;
      pc = instruction.next();
    }
    if (size() != first) region_.runs.push_back({start, first, size()});
  }

  // Queues the instruction's targets, and says whether the one after it is worth decoding.
  bool follow(const Instruction& instruction) {
    if (instruction.is_call()) {
      if (source_.is_fatal(instruction.target)) return false;
      if (instruction.target != 0) functions_.push_back(instruction.target);
    } else if (instruction.target != 0) {
      if (is_cold(instruction)) return true;
      (instruction.kind == Kind::jump_indirect ? functions_ : blocks_)
          .push_back(instruction.target);
    } else if (instruction.kind == Kind::jump_indirect && !instruction.has_fixed_memory()) {
      tables_.for_each_target(instruction, source_, [&](u64 target) {
        blocks_.push_back(target);
        entries_.push_back(target);
        if (tables_.spoils_flags(instruction)) profile_.add_case(instruction.pc, target);
      });
    }
    return instruction.falls_through();
  }

  // Compilers move what they expect never to run into a section of its own.
  static bool is_cold(const Instruction& branch) {
    constexpr i64 kLargestFunction = 0x10000;
    return branch.is_conditional() &&
           std::abs(static_cast<i64>(branch.target - branch.pc)) > kLargestFunction;
  }

  void link() {
    for (const Run& run : region_.runs) {
      for (u32 index = run.first; index < run.end; ++index) link(index, index + 1 == run.end);
    }
    for (const u64 pc : entries_) {
      const u32 index = index_of(pc);
      if (index != kNoIndex) {
        Instruction& target = region_.instructions[index];
        target.entry = target.hot_entry = true;
        target.promote_to(Role::entrance);
      } else if (known_.find(pc) != nullptr) {
        region_.new_entries.push_back(pc);
        profile_.note_entrance(pc);
      }
    }
  }

  void link(u32 index, bool ends_run) {
    Instruction& instruction = region_.instructions[index];
    if (instruction.falls_through()) {
      instruction.next_index = ends_run ? index_of(instruction.next()) : index + 1;
    }
    instruction.entry |= instruction.may_leave();
    if (instruction.next_index != kNoIndex) {
      Instruction& next = region_.instructions[instruction.next_index];
      next.jumped_to |= ends_run;
      next.return_site |= instruction.is_call();
      next.entry |= instruction.may_leave() || instruction.is_call();
      if (instruction.is_conditional()) next.promote_to(Role::block);
    }
    instruction.target_index = index_of(instruction.target);
    if (instruction.target_index != kNoIndex) {
      Instruction& target = region_.instructions[instruction.target_index];
      const bool enters = instruction.is_call() || instruction.is_indirect();
      target.jumped_to = true;
      target.called |= instruction.kind == Kind::call;
      target.entry |= enters;
      target.promote_to(enters ? Role::entrance : Role::block);
    }
  }

  CodeSource& source_;
  const Translations& known_;
  Profile& profile_;
  const Options& options_;
  Reader reader_{source_};
  JumpTables tables_;
  Region region_;
  AddressMap<u32> indices_;
  u64 function_ = 0;
  Vector<u64> functions_ = vector_with_room<u64>(8192);
  Vector<u64> blocks_ = vector_with_room<u64>(2048);
  Vector<u64> entries_ = vector_with_room<u64>(2048);
};

}  // namespace privbox::jit
