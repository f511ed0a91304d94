// SPDX-License-Identifier: MIT
// Writes the code of a region: the main line, then the detours, then the entries that are seldom
// used.
#pragma once

#include "control.hpp"
#include "entries.hpp"

namespace privbox::jit {

class RegionWriter {
 public:
  // With a profile, the code fills it in.
  RegionWriter(const Region& region, Emitter& out, Entries& entries, const Translations& known,
               const Routines& routines, const Options& options, Profile* profile)
      : region_(region),
        out_(out),
        entries_(entries),
        profile_(profile),
        guards_(out, options),
        detours_(out, guards_, known, routines),
        control_(region, out, guards_, data_, detours_, options, profile) {
    if (region.computes) guards_.prefer_trims();
  }

  // Takes each instruction that it writes off `budget`, and stops at 0. True at the main line's
  // end.
  bool write_some(i64& budget) {
    for (; next_run_ != region_.runs.size(); ++next_run_, written_of_run_ = 0) {
      const Run& run = region_.runs[next_run_];
      for (; run.first + written_of_run_ != run.end; ++written_of_run_, --budget) {
        if (budget <= 0) return false;
        write(run.first + written_of_run_);
      }
    }
    return true;
  }

  void finish() && {
    i64 unlimited = INT64_MAX;
    write_some(unlimited);
    if (open_ != nullptr) close();
    out_.mark({});
    out_.mark_boundary();
    detours_.write();
    for (const u32 index : cold_entries_) {
      entries_.emit(out_, region_.instructions[index].pc);
      out_.jump(body_label(index));
    }
    // Later images may jump only to labels, and nothing else makes these one.
    for (const u32 index : inline_entries_) {
      if (!out_.is_target(body_label(index))) out_.jump(body_label(index));
    }
  }

 private:
  static constexpr u32 kFunctionAlignment = 16;

  void write(u32 index) {
    const Instruction& instruction = region_.instructions[index];
    const bool follows = open_ != nullptr && !instruction.called &&
                         (open_->runs_into_target || open_->next_index == index);
    if (open_ != nullptr && !follows) close();
    if (instruction.jumped_to || instruction.entry || instruction.role != Role::none || !follows) {
      begin_label(instruction, index);
    }
    guards_.begin(instruction.pc, instruction.live_flags);
    if (instruction.length != 0 || instruction.kind == Kind::stop) out_.mark_boundary();
    if (profile_ != nullptr) count(instruction);
    if (out_.offset() == fallen_into_ && could_end_sequence(instruction)) out_->nop();
    if (!control_.translate(instruction)) data_.translate(instruction);
    open_ = control_.runs_on(instruction) ? &instruction : nullptr;
  }

  void close() {
    guards_.begin(open_->kind == Kind::guess ? open_->pc : open_->next(), open_->live_after);
    control_.jump(open_->next_index, open_->next());
    open_ = nullptr;
  }

  void begin_label(const Instruction& instruction, u32 index) {
    const i32 stack_delta = control_.stack_delta_at(index);
    if (open_ != nullptr) {
      guards_.settle_stack(Mark::boxed(instruction.pc), stack_delta);
      fallen_into_ = out_.offset();
    }
    const bool inline_entry = instruction.hot_entry && !instruction.called && open_ == nullptr;
    if (instruction.entry) (inline_entry ? inline_entries_ : cold_entries_).push_back(index);
    if (inline_entry) entries_.emit(out_, instruction.pc);
    if (instruction.called) {
      out_.pad_to(round_up(out_.offset(), kFunctionAlignment));
      out_.mark(Mark::boxed(instruction.pc));
      out_.landing(landing_label(index));
    }
    guards_.begin_label(stack_delta);
    if (instruction.role != Role::none && !instruction.jumped_to && !instruction.entry) {
      out_.mark(Mark::boxed(instruction.pc));
      out_.bind_for_later(body_label(index));
    } else {
      out_.bind(body_label(index));
    }
  }

  // At the first instruction of a block where the flags are dead. What leaves at once stays cold.
  void count(const Instruction& instruction) {
    if (instruction.role != Role::none) uncounted_ = &instruction;
    if (uncounted_ == nullptr) return;
    const bool stops = instruction.kind == Kind::stop && instruction.exit == Exit::foreign;
    if (instruction.live_flags == 0 || stops) {
      const u64 counter = profile_->add_counter(uncounted_->pc, uncounted_->role);
      const Role role = uncounted_ == &instruction ? instruction.role : Role::block;
      if (!stops) write_counter(counter, instruction.pc, role);
      uncounted_ = nullptr;
    }
    if (instruction.kind >= Kind::jump) uncounted_ = nullptr;
  }

  void write_counter(u64 counter, u64 pc, Role role) {
    out_->inc(memory(guards_.absolute(counter)));
    if (role == Role::loop) out_.jump_if(kIfSign, detours_.through_table(pc));
    if (role < Role::entrance) return;
    out_->dec(memory(context_field(offsetof(Context, ticks_left)), 4));
    out_.jump_if(kIfSign, detours_.exit(Exit::relink, pc));
  }

  // The program's own code can look like a mask or a clamp, and no label may lie inside those.
  static bool could_end_sequence(const Instruction& instruction) {
    return instruction.layout.encoding == Encoding::vex3;
  }

  const Region& region_;
  Emitter& out_;
  Entries& entries_;
  Profile* profile_;
  Guards guards_;
  DataTranslator data_{out_, guards_};
  Detours detours_;
  ControlTranslator control_;
  Vector<u32> cold_entries_ = vector_with_room<u32>(region_.instructions.size() + 1);
  Vector<u32> inline_entries_ = vector_with_room<u32>(region_.instructions.size() + 1);
  std::size_t next_run_ = 0;
  u32 written_of_run_ = 0;
  const Instruction* open_ = nullptr;  // the one whose translation runs on into the next
  const Instruction* uncounted_ = nullptr;
  u32 fallen_into_ = 0;  // the last label that code runs on into
};

}  // namespace privbox::jit
