// SPDX-License-Identifier: MIT
// Makes the images of a box. Code is first translated as it stands, with counters. What those show
// to be hot is translated again, all together, and takes the first translation's place in the
// table.
#pragma once

#include <optional>

#include "../discover/discover.hpp"
#include "../discover/liveness.hpp"
#include "../discover/plugins.hpp"
#include "../optimise/gather.hpp"
#include "../optimise/layout.hpp"
#include "region_writer.hpp"

namespace privbox::jit {

// Each image has to be loaded, since the later ones build on it. None is returned if the code could
// not be encoded.
class Translator {
 public:
  Translator(CodeSource& source, i32 context_tls_offset) : source_(source) {
    options.context_tls_offset = context_tls_offset;
  }

  Options options;

  Image first_image() {
    Image image = make_routines(routines_);
    end_ = PRIVBOX_CODE + image.header().code_size;
    return image;
  }

  const Routines& routines() const { return routines_; }
  Profile& profile() { return profile_; }

  bool has_entry(u64 pc) const {
    const Translated* translated = known_.find(pc);
    return translated != nullptr && translated->entry;
  }

  bool is_return_site(u64 pc) const {
    const Translated* translated = known_.find(pc);
    return translated != nullptr && translated->return_site;
  }

  // An image with an entry for `root`, which must lie in the source's code. Not while
  // is_writing_optimised().
  std::optional<Image> translate(u64 root) {
    begin_draft(Discovery(source_, known_, profile_, options).run(root), &profile_);
    return finish_draft(false);
  }

  // Begins an image of the profile's hot code, for a thread that is at `pc`. It has to be abandoned
  // if any code goes or changes meanwhile.
  void begin_optimising(u64 pc) { gatherer_.emplace(source_, known_, profile_, options, pc); }

  bool is_optimising() const { return gatherer_ || draft_; }
  // Then it has its place in the box, and no other image can come before it.
  bool is_writing_optimised() const { return draft_.has_value(); }

  // Reads or writes about so many instructions. True once finish_optimising() may follow.
  bool optimise_some(i64 budget) {
    if (gatherer_) {
      if (!gatherer_->gather_some(budget)) return false;
      Region region = Arranger(std::move(*gatherer_).finish()).run();
      region.computes = !profile_.has_called_often();
      begin_draft(std::move(region), nullptr);
      gatherer_.reset();
    }
    return draft_ && draft_->writer.write_some(budget);
  }

  // Once the image is loaded, call redirect_loops().
  std::optional<Image> finish_optimising() { return finish_draft(true); }

  void abandon_optimising() {
    if (draft_) entries_.abandon_image();
    draft_.reset();
    gatherer_.reset();
  }

  void redirect_loops() {
    for (const auto& [pc, has_entry] : std::exchange(optimised_, {}))
      profile_.note_optimised(pc, has_entry);
  }

  // An image that empties the table, after which nothing translated so far is found again.
  Image forget_all() {
    abandon_optimising();
    known_ = {};
    entries_.clear();
    profile_.notes() = {};
    return {end_, 0, PRIVBOX_IMAGE_RESET};
  }

  // For a plug-in that goes, and one that comes back. Only its like branch to it directly.
  void set_aside(Plugin& plugin) {
    for (const Range piece : plugin.read) {
      known_.move_to(plugin.known, piece.start, piece.end);
      profile_.notes().move_to(plugin.notes, piece.start, piece.end);
    }
  }
  void take_back(Plugin& plugin) {
    for (const Range piece : plugin.read) {
      plugin.known.move_to(known_, piece.start, piece.end);
      plugin.notes.move_to(profile_.notes(), piece.start, piece.end);
    }
  }

 private:
  static constexpr u64 kMaxGrowth = 320;  // bytes for an instruction, with its detours and entry

  // An image that is being written.
  struct Draft {
    Draft(Translator& owner, Region code, u64 pieces, Profile* profile)
        : region(std::move(code)),
          image(owner.end_, kPage + kMaxGrowth * pieces),
          out(image.code_buffer(), owner.end_, 2 * static_cast<u32>(region.instructions.size())),
          writer(region, out, owner.entries_, owner.known_, owner.routines_, owner.options,
                 profile) {}

    Region region;
    Image image;
    Emitter out;
    RegionWriter writer;
  };

  void begin_draft(Region region, Profile* profile) {
    Liveness(region, known_, options).solve();
    find_ordinary_system_calls(region);
    u64 pieces = region.instructions.size() + region.new_entries.size();
    for (const Instruction& instruction : region.instructions) {
      if (instruction.kind == Kind::bit_string)
        pieces += BitStringTranslator::kMostBytes / kMaxGrowth;
      const Kind kind = instruction.kind;
      if (kind == Kind::call || kind == Kind::inlined_call || kind == Kind::jump) {
        if (instruction.length != 0) source_.note_branch(instruction.pc, instruction.target);
      }
    }
    entries_.begin_image(end_);
    draft_.emplace(*this, std::move(region), pieces, profile);
  }

  std::optional<Image> finish_draft(bool is_optimised) {
    if (!draft_) return std::nullopt;
    auto& [region, image, out, writer] = *draft_;
    std::move(writer).finish();
    for (const u64 pc : region.new_entries) {
      if (has_entry(pc)) continue;
      entries_.emit(out, pc);
      out.jump(Label::at(known_[pc].label));
      known_[pc].entry = true;
    }
    remember(region, out, is_optimised);
    std::optional<Image> sealed;
    if (image.seal(out)) {
      entries_.add_slots(image);
      end_ += image.header().code_size;
      sealed.emplace(std::move(image));
    }
    draft_.reset();
    return sealed;
  }

  // The other labels of optimised code may lie in an inlined copy, or where r10 is not rsp.
  void remember(const Region& region, const Emitter& out, bool is_optimised) {
    for (u32 index = 0; index < region.instructions.size(); ++index) {
      const Instruction& instruction = region.instructions[index];
      if (is_optimised && instruction.length != 0) {
        optimised_.push_back({instruction.pc, instruction.entry});
      }
      const Label landing = landing_label(index);
      if (!out.is_target(body_label(index)) || (is_optimised && !instruction.entry)) continue;
      const u32 label = out.offset_of(body_label(index));
      const u8 landing_size = out.is_target(landing) ? label - out.offset_of(landing) : 0;
      known_[instruction.pc] = {label, instruction.live_flags, landing_size, instruction.entry,
                                instruction.return_site || is_return_site(instruction.pc)};
    }
  }

  CodeSource& source_;
  u32 end_ = PRIVBOX_CODE;
  Routines routines_{};
  Translations known_;
  Profile profile_;
  Vector<std::pair<u64, bool>> optimised_;
  Entries entries_{source_};
  std::optional<Gatherer> gatherer_;
  std::optional<Draft> draft_;
};

}  // namespace privbox::jit
