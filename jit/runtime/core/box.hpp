// SPDX-License-Identifier: MIT
// A process's box: translates code and installs it, in the kernel and in the twin.
#pragma once

#include "../../discover/process_code.hpp"
#include "../../translate/translator.hpp"
#include "../interface/turns.hpp"
#include "../state/child_needs.hpp"
#include "../state/kernel.hpp"
#include "../state/twin.hpp"
#include "thunks.hpp"

namespace privbox::jit {

// The members that change it need the runtime's lock, and may call run_out_of_memory().
class Box {
 public:
  Box(Mode mode, const Tuning& tuning, const Box* inherited)
      : mode_(mode), inherited_(inherited), warm_up_(tuning.warm_up), pace_(tuning.pace) {
    if (pace_ != 0) translator_.options.limit = kMostInPacedImage;
    translator_.options.checks_keep_zero_flag = checks_keep_zero_flag();
    translator_.options.guards_data = tuning.guards_data;
    translator_.options.counts_system_calls = tuning.weighs;
    if (inherited != nullptr) code_.inherit(inherited->code_);
  }

  Failure open(ExitHandler handler) {
    const Image routines = translator_.first_image();
    const Image doors = DoorWriter(mode_, translator_.routines(), handler).write(doors_);
    if (Failure failure = twin_.write_code(doors)) return failure;
    return install(routines);
  }

  // Has the kernel make its copy, if that is still to do. Until then images go to the twin alone.
  Failure attach() {
    if (mode_ != Mode::kernel || is_attached_) return {};
    if (Failure failure = kernel::create(twin_.base())) return failure;
    is_attached_ = true;
    u32 inherited_end = PRIVBOX_CODE;
    if (std::exchange(was_attached_, true)) {
      if (Failure failure = kernel::inherit(inherited_end)) return failure;
    }
    if (Failure failure = twin_.for_each_image(load, inherited_end)) return failure;
    return inherited_end != PRIVBOX_CODE ? load(twin_.table_image()) : Failure{};
  }

  // In the child. Its parent's ticks would have each child optimise the same code.
  void note_fork() {
    is_attached_ = false;
    ticks_ = 0;
    translator_.abandon_optimising();
    child_needs_.note_fork();
  }

  // Translates a little of what earlier children had to.
  Failure prepare_for_fork() {
    child_needs_.open();
    const auto is_wanted = [this](u64 pc) {
      return code_.cannot_go_unnoticed(pc) && !code_.code_at(pc).empty() &&
             !translator_.has_entry(pc);
    };
    const u32 start = twin_.code_end();
    Failure failure;
    while (!failure && twin_.code_end() - start < kBytesBeforeFork &&
           bytes_for_children_ < kMostBytesForChildren) {
      const u64 pc = child_needs_.next(is_wanted);
      if (pc == 0) break;
      const u32 before = twin_.code_end();
      failure = translate(pc, kLazy);
      bytes_for_children_ += twin_.code_end() - before;
    }
    PagePool::release();  // or each fork would copy their page tables
    return failure;
  }

  // The box of the process that this one was forked from, or null.
  const Box* inherited() const { return inherited_; }
  Mode mode() const { return mode_; }
  const Twin& twin() const { return twin_; }
  const Doors& doors() const { return doors_; }
  u64 address(u32 offset) const { return twin_.base() + offset; }
  ProcessCode& code() { return code_; }
  const ProcessCode& code() const { return code_; }

  // Changes whenever translated code may have gone stale.
  u64 epoch() const { return epoch_.load(std::memory_order_relaxed); }

  bool is_return_site(u64 pc) const { return translator_.is_return_site(pc); }

  // How many instructions to translate ahead of need, at start-up and at a side exit.
  static constexpr u32 kEager = 8000;
  static constexpr u32 kLazy = 600;

  // `pc` must lie in code().
  Failure translate(u64 pc, u32 budget) {
    if (translator_.has_entry(pc)) return {};
    while (translator_.is_writing_optimised()) {
      if (Failure failure = optimise_a_little()) return failure;
    }
    code_.revive(pc, [this](Plugin& plugin) { translator_.take_back(plugin); });
    if (translator_.has_entry(pc)) return {};
    translator_.options.budget = budget;
    const u32 start = twin_.code_end();
    const Failure failure = install(translator_.translate(pc));
    code_.note_translated(pc, twin_.code_end() - start);
    if (twin_.code_end() - start > kLargeImage) PagePool::release();
    return failure;
  }

  // For a thread that has come to `pc` and found no entry. An event loop may find none again, or
  // have its turn cut short.
  Failure translate_on_demand(u64 pc) {
    if (translator_.has_entry(pc)) return {};
    if (pace_ != 0 && turn.is_in_loop) {
      turn.was_cut_short = turn.translated >= pace_;
      if (turn.was_cut_short) return {};
      if (translator_.is_writing_optimised()) return optimise_a_little();
    }
    child_needs_.report(pc);
    const u32 start = twin_.code_end();
    const Failure failure = translate(pc, kLazy);
    turn.translated += twin_.code_end() - start;
    return failure;
  }

  Failure forget_translations() {
    epoch_.fetch_add(1, std::memory_order_relaxed);
    code_.note_all_forgotten();
    ticks_ = 0;
    rounds_ /= 2;
    return install(translator_.forget_all());
  }

  Failure distrust(Range range) {
    const bool is_stale = code_.note_changing(range) && code_.is_relied_on(range);
    return is_stale ? forget_translations() : Failure{};
  }

  void forget_object(Range object) {
    if (!object.empty()) translator_.abandon_optimising();
    if (Plugin* plugin = code_.unload(object.start)) translator_.set_aside(*plugin);
  }

  // A tick is a function call or a turn of a loop, in code that is not optimised.
  u32 ticks_per_exit() const { return std::min<u64>(warm_up_ << rounds_, kMaxTicksPerExit); }

  // Each round takes twice the ticks of the one before, which bounds the time and the space.
  // Forgetting all code takes half of the rounds back, so that what replaces it is optimised too.
  Failure note_ticks(u64 pc) {
    if (translator_.is_optimising()) return optimise_a_little();
    ticks_ += ticks_per_exit();
    if (ticks_ < warm_up_ << rounds_) return {};
    Profile& profile = translator_.profile();
    const bool has_news = profile.promote(std::exchange(ticks_, 0));
    // An earlier round may have passed over this code, as one that could be unloaded.
    if (!has_news && (!profile.heat_of(pc).is_hot() || profile.find(pc)->optimised)) return {};
    rounds_ = std::min(rounds_ + 1, kMaxRounds);
    translator_.begin_optimising(optimised_for_ = pc);
    return optimise_a_little();
  }

  Failure keep_flags_across_calls() {
    if (std::exchange(translator_.options.flags_cross_calls, true)) return {};
    return forget_translations();
  }

  // A wild pointer is rare. Many failures mean a base that is negative and an address that is not.
  Failure note_failed_check() {
    if (++failed_checks_ != kMostFailedChecks) return {};
    translator_.options.checks_bases = false;
    return forget_translations();
  }

  // These return the address of a thunk, or 0 if there can be none.
  u64 step_thunk(u64 pc) {
    const Range code = code_.code_at(pc);
    if (code.empty()) return 0;
    Bytes bytes{};
    std::memcpy(bytes.data(), pointer_to<void>(pc), std::min(sizeof bytes, code.end - pc));
    // Plug-ins that take turns at one address keep a thunk each.
    constexpr u64 kMixer = 0x9e3779b97f4a7c15;
    const u64 key = pc | (bytes[0] * kMixer + bytes[1]) * kMixer >> 49 << 47;
    return thunk(key, bytes,
                 [&](ThunkWriter&& writer) { return std::move(writer).step(pc, code.end); });
  }
  u64 clone_thunk(u64 pc, const void* alive) {
    return thunk(~pc, {}, [&](ThunkWriter&& writer) { return std::move(writer).clone(pc, alive); });
  }

 private:
  using Bytes = std::array<u64, 2>;  // as many as any instruction has

  // Good for as long as its address holds the same bytes.
  struct Thunk {
    u64 address;
    Bytes bytes;
  };

  static constexpr u32 kLargeImage = 32 * kPage;
  static constexpr u32 kBytesBeforeFork = 32 * kPage;
  static constexpr u32 kMostBytesForChildren = 16 << 20;
  static constexpr u64 kMaxTicksPerExit = 50000;
  static constexpr u32 kMaxRounds = 30;
  static constexpr u64 kMostFailedChecks = 1000;
  static constexpr u32 kMostInPacedImage = 800;  // instructions
  static constexpr u32 kOptimisedInAStep = 1500;
  static constexpr u32 kStepAsBytes = 24 << 10;  // of a first translation, which take as long

  // The program runs on between steps, in the code that it has.
  Failure optimise_a_little() {
    // The instructions are read twice, and a debugger may have put a breakpoint in one since.
    const bool is_debugged = debugger::is_attached();
    if (is_debugged) {
      translator_.abandon_optimising();
      translator_.begin_optimising(optimised_for_);
    }
    turn.translated += kStepAsBytes;
    if (!translator_.optimise_some(is_debugged ? INT64_MAX : kOptimisedInAStep)) return {};
    const u32 start = twin_.code_end();
    const Failure failure = install(translator_.finish_optimising());
    code_.note_translated(optimised_for_, twin_.code_end() - start);
    if (!failure) translator_.redirect_loops();
    PagePool::release();
    return failure;
  }

  static Failure load(const Image& image) { return kernel::load(&image.header(), image.size()); }

  Failure install(const std::optional<Image>& image) {
    return image ? install(*image) : fail(ENOEXEC, "a function is too large to translate");
  }

  Failure install(const Image& image) {
    if (image.header().start + image.header().code_size > Twin::kThunks) {
      return fail(E2BIG, "the box is full: it holds ", Twin::kThunks >> 20, " MiB of code");
    }
    // The twin's code comes first: a thread can fall into it as soon as the kernel has the image.
    if (Failure failure = twin_.write_code(image)) return failure;
    Failure failure;
    if (is_attached_) {
      failure = load(image);
    } else if (mode_ == Mode::user && translator_.options.guards_data) {
      failure = twin_.verify(image);
    }
    if (!failure) twin_.publish(image);
    return failure;
  }

  template <class Write>
  u64 thunk(u64 key, Bytes bytes, Write write) {
    const Thunk* known = thunks_.find(key);
    if (known != nullptr && known->bytes == bytes) return known->address;
    if (next_thunk_ == PRIVBOX_SIZE) return 0;
    const std::optional<Image> image = write(ThunkWriter(next_thunk_, doors_));
    const bool is_written = image && !twin_.write_code(*image);
    const u64 start = is_written ? address(std::exchange(next_thunk_, next_thunk_ + kPage)) : 0;
    thunks_[key] = {start, bytes};
    return start;
  }

  Mode mode_;
  const Box* inherited_;
  Twin twin_;
  Doors doors_{};
  ProcessCode code_;
  Translator translator_{code_, context_tls_offset()};
  AddressMap<Thunk> thunks_;
  ChildNeeds child_needs_;
  u32 bytes_for_children_ = 0;
  bool is_attached_ = false;
  bool was_attached_ = false;  // in an ancestor, so the kernel holds the start of this code
  u64 warm_up_;
  u64 pace_;
  u64 optimised_for_ = 0;  // where the thread was that began the round
  u64 ticks_ = 0;
  u64 failed_checks_ = 0;
  u32 rounds_ = 0;
  u32 next_thunk_ = Twin::kThunks;
  std::atomic<u64> epoch_ = 0;
};

}  // namespace privbox::jit
