// SPDX-License-Identifier: MIT
// The ways from an image's main line to what lies outside it: earlier images, the table and side
// exits.
#pragma once

#include "../discover/region.hpp"
#include "guards.hpp"
#include "routines.hpp"

namespace privbox::jit {

class Detours {
 public:
  Detours(Emitter& out, Guards& guards, const Translations& known, const Routines& routines)
      : out_(out), guards_(guards), known_(known), routines_(routines) {}

  Label through_table(u64 pc) { return shared_label(far_jumps_, pc); }

  Label label_for(u64 pc) {
    const Translated* translated = known_.find(pc);
    return translated != nullptr ? Label::at(translated->label) : through_table(pc);
  }

  Label landing_for(u64 pc) {
    const Translated* translated = known_.find(pc);
    if (translated == nullptr || translated->landing_size == 0) return shared_label(far_calls_, pc);
    return Label::at(translated->label - translated->landing_size);
  }

  Label landing_for_dispatch() { return indirect_calls_.push_back(out_.new_label()); }
  Label wrong_return() const { return Label::at(routines_.returned); }

  Label exit(Exit reason, u64 pc) {
    return exits_.push_back(Detour{out_.new_label(), pc, reason}).label;
  }

  // A side exit right here.
  void leave(Exit reason, u64 pc) {
    out_.store_constant(kPcHome, pc, kScratch);
    out_.jump(routines_.exit(reason));
  }

  // Writes the code that the main line branches out to, the likelier first.
  void write() {
    for (const Label landing : indirect_calls_) {
      out_.mark(Mark::in_context(bit(rcx)));
      out_.landing(landing);
      out_.dispatch();
    }
    far_calls_.for_each([&](u64 pc, Label landing) {
      out_.mark(Mark::boxed(pc));
      out_.landing(landing);
      if (const Translated* translated = known_.find(pc))
        return out_.jump(Label::at(translated->label));
      far_jump(pc);
    });
    far_jumps_.for_each([&](u64 pc, Label label) {
      begin_detour(label, pc);
      far_jump(pc);
    });
    for (const Detour& detour : exits_) {
      begin_detour(detour.label, detour.pc);
      // What a system call leaves in rcx.
      if (detour.reason == Exit::untranslated) out_.load(rcx, detour.pc);
      leave(detour.reason, detour.pc);
    }
    for (const FailedCheck& check : guards_.failed_checks()) {
      begin_detour(check.label, check.pc);
      guards_.move_stack(check.stack_delta);
      out_.mark(guards_.here().with_homes(check.borrowed).checking(check.cleared));
      if (check.cleared != rsp) out_->bts(gp(check.cleared), 63);
      out_.mark(guards_.here().with_homes(check.borrowed));
      guards_.reload(check.borrowed);
      out_.mark(guards_.here());
      guards_.settle_stack(guards_.here());
      leave(Exit::address, check.pc);
    }
  }

 private:
  struct Detour {
    Label label;
    u64 pc;
    Exit reason;
  };

  void begin_detour(Label label, u64 pc) {
    out_.bind(label);
    guards_.begin_label(0);
    guards_.begin(pc, kStatusFlags);
  }

  Label shared_label(AddressMap<Label>& labels, u64 pc) {
    if (const Label* label = labels.find(pc)) return *label;
    return labels[pc] = out_.new_label();
  }

  void far_jump(u64 pc) {
    out_.store_constant(kPcHome, pc, kScratch);
    out_.jump(Label::at(routines_.jump));
  }

  Emitter& out_;
  Guards& guards_;
  const Translations& known_;
  const Routines& routines_;
  AddressMap<Label> far_jumps_;
  AddressMap<Label> far_calls_;
  Vector<Label> indirect_calls_ = vector_with_room<Label>(512);
  Vector<Detour> exits_ = vector_with_room<Detour>(512);
};

}  // namespace privbox::jit
