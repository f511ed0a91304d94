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
    return translated != nullptr && translated->entry != 0;
  }

  bool is_return_site(u64 pc) const {
    const Translated* translated = known_.find(pc);
    return translated != nullptr && translated->return_site;
  }

  // An image with an entry for `root`, which must lie in the source's code.
  std::optional<Image> translate(u64 root) {
    Region region = Discovery(source_, known_, profile_, options).run(root);
    return write_region(region, &profile_);
  }

  // An image of the profile's hot code, for a thread that is at `pc`. Once it is loaded, call
  // redirect_loops().
  std::optional<Image> optimise(u64 pc) {
    Region region = Arranger(Gatherer(source_, known_, profile_, options).run(pc)).run();
    for (const Instruction& instruction : region.instructions) {
      if (instruction.length != 0) optimised_.push_back({instruction.pc, instruction.entry});
    }
    return write_region(region, nullptr);
  }

  void redirect_loops() {
    for (const auto& [pc, has_entry] : std::exchange(optimised_, {}))
      profile_.note_optimised(pc, has_entry);
  }

  // An image that empties the table, after which nothing translated so far is found again.
  Image forget_all() {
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

  template <class Write>
  std::optional<Image> write_image(u64 pieces, u32 labels, Write write) {
    Image image(end_, kPage + kMaxGrowth * pieces);
    Emitter out(image.code_buffer(), end_, labels);
    entries_.begin_image(end_);
    write(out);
    if (!image.seal(out)) return std::nullopt;
    entries_.add_slots(image);
    end_ += image.header().code_size;
    return image;
  }

  std::optional<Image> write_region(Region& region, Profile* profile) {
    Liveness(region, known_, options).solve();
    find_ordinary_system_calls(region);
    const auto count = static_cast<u32>(region.instructions.size());
    u64 pieces = count + region.new_entries.size();
    for (const Instruction& instruction : region.instructions) {
      if (instruction.kind == Kind::bit_string)
        pieces += BitStringTranslator::kMostBytes / kMaxGrowth;
      const Kind kind = instruction.kind;
      if (kind == Kind::call || kind == Kind::inlined_call || kind == Kind::jump) {
        if (instruction.length != 0) source_.note_branch(instruction.pc, instruction.target);
      }
    }
    return write_image(pieces, 2 * count, [&](Emitter& out) {
      RegionWriter(region, out, entries_, known_, routines_, options, profile).write();
      for (const u64 pc : region.new_entries) {
        if (has_entry(pc)) continue;
        entries_.emit(out, pc);
        out.jump(Label::at(known_[pc].label));
        known_[pc].entry = 1;
      }
      remember(region, out, profile == nullptr);
    });
  }

  // The other labels of optimised code may lie in an inlined copy, or where r10 is not rsp.
  void remember(const Region& region, const Emitter& out, bool entries_only) {
    for (u32 index = 0; index < region.instructions.size(); ++index) {
      const Instruction& instruction = region.instructions[index];
      const Label landing = landing_label(index);
      if (!out.is_target(body_label(index)) || (entries_only && !instruction.entry)) continue;
      known_[instruction.pc] = {out.offset_of(body_label(index)),
                                out.is_target(landing) ? out.offset_of(landing) : 0,
                                instruction.entry, instruction.live_flags,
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
};

}  // namespace privbox::jit
