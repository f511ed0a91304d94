// SPDX-License-Identifier: MIT
// Translates branches, calls, returns and system calls. The program's stack holds only native
// addresses; the hardware stack holds a prediction of each, which the return site checks.
#pragma once

#include "../discover/profile.hpp"
#include "../discover/system_calls.hpp"
#include "data.hpp"
#include "detours.hpp"

namespace privbox::jit {

// Instruction i of a region has label 2i, and its landing has label 2i + 1.
inline Label body_label(u32 index) { return {2 * index}; }
inline Label landing_label(u32 index) { return {2 * index + 1}; }

class ControlTranslator {
 public:
  // With a profile, the code fills it in.
  ControlTranslator(const Region& region, Emitter& out, Guards& guards, DataTranslator& data,
                    Detours& detours, const Options& options, Profile* profile)
      : region_(region),
        out_(out),
        guards_(guards),
        data_(data),
        detours_(detours),
        profile_(profile),
        keep_flags_(options.flags_cross_calls),
        counts_system_calls_(options.counts_system_calls) {}

  // False if the instruction is not one of ours.
  bool translate(const Instruction& instruction) {
    switch (instruction.kind) {
      case Kind::inlined_call:
        store_return_address(instruction, kScratch);
        guards_.begin(instruction.target, kStatusFlags);
        go_to_target(instruction);
        break;
      case Kind::inlined_ret:
        guards_.move_stack(8);
        guards_.begin(instruction.target, kStatusFlags);
        go_to_target(instruction);
        break;
      case Kind::jump: go_to_target(instruction); break;
      case Kind::branch: branch(instruction); break;
      case Kind::guess: guess(instruction); break;
      case Kind::jump_if_rcx_zero: jump_if_rcx_zero(instruction); break;
      case Kind::loop: loop(instruction); break;
      case Kind::call: call(instruction); break;
      case Kind::call_indirect: call_indirect(instruction); break;
      case Kind::jump_indirect: jump_indirect(instruction); break;
      case Kind::ret: ret(instruction); break;
      case Kind::system_call: system_call(instruction); break;
      case Kind::step:
      case Kind::stop:
        settle();
        detours_.leave(instruction.exit, instruction.pc);
        break;
      default: return false;
    }
    return true;
  }

  // Whether the translation of `instruction` can run on into what follows it.
  bool runs_on(const Instruction& instruction) const {
    if (instruction.runs_into_target) return true;
    return instruction.falls_through() && instruction.kind != Kind::step &&
           !(keep_flags_ && instruction.is_call());
  }

  void jump(u32 index, u64 pc) {
    settle_for(index);
    out_.jump(label_of(index, pc));
  }

  // How far rsp is from r10 at an instruction's label. The first to ask decides, if it may.
  i32 stack_delta_at(u32 index) {
    if (index == kNoIndex || !region_.instructions[index].floating) return 0;
    if (const i32* delta = stack_deltas_.find(index)) return *delta;
    return stack_deltas_[index] = guards_.stack_delta();
  }

 private:
  void settle() { guards_.settle_stack(guards_.here()); }

  void settle_for(u32 index) { guards_.settle_stack(guards_.here(), stack_delta_at(index)); }

  Label label_of(u32 index, u64 pc) {
    return index != kNoIndex ? body_label(index) : detours_.label_for(pc);
  }
  Label landing_of(const Instruction& call) {
    if (call.target_index != kNoIndex) return landing_label(call.target_index);
    return detours_.landing_for(call.target);
  }
  Label target_of(const Instruction& branch) {
    return label_of(branch.target_index, branch.target);
  }

  void go_to_target(const Instruction& instruction) {
    if (!instruction.runs_into_target) jump(instruction.target_index, instruction.target);
  }

  void branch(const Instruction& instruction) {
    const bool inverted = instruction.runs_into_target;
    const u32 index = inverted ? instruction.next_index : instruction.target_index;
    settle_for(index);
    out_.jump_if(instruction.condition ^ (inverted ? 1 : 0), label_of(index, instruction.target));
  }

  // If r11 is taken, it compares in halves. Should the memory change in between, both match only
  // if the branch could have read the guess.
  void guess(const Instruction& instruction) {
    settle_for(instruction.target_index);
    const Label wrong = target_of(instruction);
    const Reg reg = instruction.reg;
    if (!instruction.has_memory && !is_displaced(reg)) {
      guards_.set_constant(kScratch, instruction.target);
      out_->cmp(gp(reg == rsp ? kStack : reg), x86::r11);
      return out_.jump_if(kIfNotEqual, wrong);
    }
    Address operand = instruction.has_memory ? guards_.guard(instruction) : home(reg);
    if (operand.base != kScratch && operand.index != kScratch) {
      guards_.set_constant(kScratch, instruction.target);
      out_->cmp(memory(operand), x86::r11);
      guards_.note_access(operand);
      return out_.jump_if(kIfNotEqual, wrong);
    }
    for (const int shift : {0, 32}) {
      out_->cmp(memory(operand, 4), static_cast<i32>(instruction.target >> shift));
      out_.jump_if(kIfNotEqual, wrong);
      operand.displacement += 4;
    }
  }

  void jump_if_rcx_zero(const Instruction& instruction) {
    settle_for(instruction.target_index);
    const u32 taken = out_.skip(Emitter::Skip::if_rcx_zero);
    const u32 not_taken = out_.skip(Emitter::Skip::always);
    out_.land(taken);
    out_.jump(target_of(instruction));
    out_.land(not_taken);
    guards_.forget();
  }

  void loop(const Instruction& instruction) {
    settle_for(instruction.target_index);
    // With the old count at home, a signal here still finds the program before the instruction.
    out_->mov(memory(home(rcx)), x86::rcx);
    out_.mark(guards_.here().with_homes(bit(rcx)));
    out_->lea(x86::rcx, memory(at(rcx, -1)));
    const u32 done = out_.skip(Emitter::Skip::if_rcx_zero);
    out_.jump(target_of(instruction));
    out_.land(done);
    guards_.forget();
  }

  void store_return_address(const Instruction& call, Reg through) {
    if (call.next() <= INT32_MAX) {
      out_->mov(memory(guards_.stack(-8)), call.next());
    } else {
      guards_.set_constant(through, call.next());
      out_->mov(memory(guards_.stack(-8)), gp(through));
    }
    guards_.note_access(guards_.stack(-8));
    guards_.move_stack(-8);
  }

  void push_return_address(const Instruction& call, Reg through, Mark then) {
    store_return_address(call, through);
    out_.mark(then);
    guards_.settle_stack(then);
  }

  void call(const Instruction& instruction) {
    push_return_address(instruction, kScratch, Mark::boxed(instruction.target));
    if (keep_flags_) return out_.jump(target_of(instruction));
    out_.call(landing_of(instruction));
    check_return(instruction);
  }

  void call_indirect(const Instruction& instruction) {
    load_target(instruction);
    out_->mov(memory(home(rcx)), x86::rcx);
    out_.mark(guards_.here().with_homes(bit(rcx)));
    if (profile_ != nullptr) {
      out_.constant(rcx, profile_->add_call_site(instruction.pc));
      out_->mov(memory(at(rcx)), x86::r11);
    }
    push_return_address(instruction, rcx, Mark::in_context(bit(rcx)));
    if (keep_flags_) return out_.dispatch();
    out_.call(detours_.landing_for_dispatch());
    check_return(instruction);
  }

  void check_return(const Instruction& call) {
    out_.mark(Mark::returned());
    if (call.next() <= INT32_MAX) {
      out_->cmp(memory(at(kStack, -8)), call.next());
    } else {
      out_.constant(kScratch, call.next());
      out_->cmp(memory(at(kStack, -8)), x86::r11);
    }
    out_.jump_if(kIfNotEqual, detours_.wrong_return());
    guards_.forget();
  }

  // A branch to an address that is not canonical faults where it stands, not at its target.
  void record_branch() {
    out_->mov(memory(context_field(offsetof(Context, last_branch)), 4), out_.offset());
  }

  // Into r11 and the context.
  void load_target(const Instruction& branch) {
    record_branch();
    const Reg target = data_.value_of(branch);
    out_->mov(memory(kPcHome), gp(target));
    if (target != kScratch) out_->mov(x86::r11, gp(target));
  }

  void jump_indirect(const Instruction& instruction) {
    load_target(instruction);
    guards_.settle_stack(Mark::in_context());
    emit_jump_to_saved_pc(out_);
  }

  void ret(const Instruction& instruction) {
    const bool predicted = instruction.value == 0 && !keep_flags_ && !instruction.inlined;
    record_branch();
    if (!predicted || !guards_.stack_touched()) {
      out_->mov(x86::r11, memory(guards_.stack()));
      guards_.note_access(guards_.stack());
    }
    if (!predicted) out_->mov(memory(kPcHome), x86::r11);
    guards_.move_stack(8 + static_cast<i32>(instruction.value));
    if (!predicted) {
      guards_.settle_stack(Mark::in_context());
      return emit_jump_to_saved_pc(out_);
    }
    out_.mark(Mark::returned());
    guards_.settle_stack(Mark::returned());
    out_->ret();
  }

  void count_system_call(FlagSet live_flags) {
    const x86::Operand calls = memory(context_field(offsetof(Context, recent_calls)));
    if (live_flags == 0) {
      out_->inc(calls);
      return;
    }
    out_->mov(x86::r11, calls);
    out_->lea(x86::r11, memory(at(kScratch, 1)));
    out_->mov(calls, x86::r11);
  }

  // A system call destroys rcx and r11 anyway, so they carry the displaced arguments.
  void system_call(const Instruction& instruction) {
    settle();
    if (instruction.checked_call) {
      out_.constant(kScratch, kSuspectSystemCalls);
      out_->shrx(x86::r11, x86::r11, x86::rax);
      out_->mov(x86::ecx, 1);
      out_->pext(x86::ecx, x86::r11d, x86::ecx);
      const u32 cleared = out_.skip(Emitter::Skip::if_rcx_zero);
      std::array<u32, kNativeSystemCalls.size()> matches;
      for (std::size_t index = 0; index < matches.size(); ++index) {
        out_->lea(x86::ecx, memory(at(rax, -kNativeSystemCalls[index])));
        matches[index] = out_.skip(Emitter::Skip::if_rcx_zero);
      }
      out_->lea(x86::ecx, memory(at(rax, -SYS_mmap)));
      const u32 maps = out_.skip(Emitter::Skip::if_rcx_zero);
      const u32 ordinary = out_.skip(Emitter::Skip::always);
      out_.land(maps);
      out_->mov(x86::r11, memory(home(r10)));
      out_->mov(x86::ecx, MAP_FIXED);
      out_->pext(x86::ecx, x86::r11d, x86::ecx);
      const u32 replaces_nothing = out_.skip(Emitter::Skip::if_rcx_zero);
      for (const u32 match : matches) out_.land(match);
      out_.jump(detours_.exit(Exit::system_call, instruction.pc));
      out_.land(cleared);
      out_.land(ordinary);
      out_.land(replaces_nothing);
    }
    if (profile_ != nullptr && instruction.live_flags == 0) {
      out_.constant(kScratch, profile_->system_calls());
      out_->inc(memory(at(kScratch)));
    }
    if (counts_system_calls_) count_system_call(instruction.live_flags);
    out_.store_constant(kPcHome, instruction.pc, kScratch);
    out_->mov(memory(home(rsp)), gp(kStack));
    out_->mov(x86::rcx, memory(home(r10)));
    out_->mov(x86::r11, memory(home(r9)));
    out_.call(Label::at(PRIVBOX_GATE));
    out_.mark(Mark::boxed(instruction.next()).moved(r11, kScratch));
    out_->mov(memory(home(r11)), x86::r11);
    out_.mark(Mark::boxed(instruction.next()));
    // A loop of direct branches would never notice that its code has changed.
    out_->mov(x86::ecx, memory(context_field(offsetof(Context, stale)), 4));
    const u32 current = out_.skip(Emitter::Skip::if_rcx_zero);
    out_.jump(detours_.exit(Exit::untranslated, instruction.next()));
    out_.land(current);
    out_.load(rcx, instruction.next());
    guards_.forget();
  }

  const Region& region_;
  Emitter& out_;
  Guards& guards_;
  DataTranslator& data_;
  Detours& detours_;
  Profile* profile_;
  bool keep_flags_;
  bool counts_system_calls_;
  AddressMap<i32> stack_deltas_;
};

}  // namespace privbox::jit
