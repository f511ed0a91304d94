// SPDX-License-Identifier: MIT
// What the first translation of some code learns by running: how often each block is entered, and
// where indirect branches go. Threads update it without locks; a lost count costs only speed.
#pragma once

#include "../common/address_map.hpp"
#include "instruction.hpp"

namespace privbox::jit {

// A hot block stops counting once it is optimised, so only counts of one round can be compared.
struct Heat {
  u32 round = 0;  // in which it became hot, or 0
  u32 count = 0;
  bool busy = false;  // enough for its calls to be worth inlining

  bool is_hot() const { return round != 0; }

  // Whether this ran less than once for every `factor` runs of `other`.
  bool is_rarer(Heat other, u64 factor) const {
    if (!is_hot() || round > other.round) return true;
    return round == other.round && count * factor < other.count;
  }
};

class Profile {
 public:
  struct Block {
    u64 counter = 0;  // its address
    Heat heat;
    Role role = Role::none;
    bool optimised = false;
  };

  struct Cases {
    u32 first = 0;
    u32 count = 0;
  };

  // By address. Their words are never used for others, since a thread may still be in the old code.
  struct Notes {
    AddressMap<Block> blocks;
    AddressMap<u64> call_sites;
    AddressMap<Cases> switches;

    void move_to(Notes& other, u64 start, u64 end) {
      blocks.move_to(other.blocks, start, end);
      call_sites.move_to(other.call_sites, start, end);
      switches.move_to(other.switches, start, end);
    }
  };

  const Block* find(u64 pc) const { return notes_.blocks.find(pc); }

  Heat heat_of(u64 pc) const {
    const Block* block = find(pc);
    return block != nullptr ? block->heat : Heat{};
  }

  u64 add_counter(u64 pc, Role role) {
    notes_.blocks[pc] = {new_word(), {}, role};
    return find(pc)->counter;
  }

  void note_entrance(u64 pc) {
    if (find(pc) != nullptr) notes_.blocks[pc].role = std::max(find(pc)->role, Role::entrance);
  }

  // The address of the word in which the indirect call at `pc` leaves its target.
  u64 add_call_site(u64 pc) { return notes_.call_sites[pc] = new_word(); }

  u64 last_target(u64 pc) const {
    const u64* word = notes_.call_sites.find(pc);
    return word != nullptr ? read(*word) : 0;
  }

  // The calls for one switch come in a row.
  void add_case(u64 jump, u64 target) {
    Cases& cases = notes_.switches[jump];
    if (cases.first + cases.count != targets_.size()) cases = {static_cast<u32>(targets_.size())};
    targets_.push_back(target);
    ++cases.count;
  }

  std::span<const u64> cases_of(u64 jump) const {
    const Cases* cases = notes_.switches.find(jump);
    if (cases == nullptr) return {};
    return std::span(targets_).subspan(cases->first, cases->count);
  }

  // The address of the word in which system calls are counted.
  u64 system_calls() {
    if (system_calls_ == 0) system_calls_ = new_word();
    return system_calls_;
  }

  // For good, since optimised code counts no calls.
  bool has_called_often() const { return has_called_often_; }

  // Begins a round, after so many ticks. False if no more blocks have become hot.
  bool promote(u64 ticks) {
    bool any = false;
    ++round_;
    const u64 calls = __atomic_exchange_n(pointer_to<u64>(system_calls()), 0, __ATOMIC_RELAXED);
    has_called_often_ |= calls > ticks / kTicksPerCall;
    notes_.blocks.for_each([&](u64 /*pc*/, Block& block) {
      const u64 count = read(block.counter);
      const u64 least = ticks / (block.role == Role::block ? kTicksPerHotBlock : kTicksPerHotHead);
      if (block.optimised || (count <= least && !block.heat.is_hot())) return;
      any |= !block.heat.is_hot();
      block.heat = {round_, static_cast<u32>(std::min<u64>(count, UINT32_MAX)),
                    count > ticks / kTicksPerBusyBlock};
    });
    return any;
  }

  // A loop whose counter is negative goes through the table, so that must have a new entry for it.
  void note_optimised(u64 pc, bool has_entry) {
    if (find(pc) == nullptr) return;
    Block& block = notes_.blocks[pc];
    block.optimised = true;
    if (has_entry) __atomic_store_n(pointer_to<u64>(block.counter), u64{1} << 63, __ATOMIC_RELAXED);
  }

  template <class Visit>
  void for_each_block(Visit visit) const {
    notes_.blocks.for_each(visit);
  }

  Notes& notes() { return notes_; }

 private:
  static constexpr u64 kTicksPerHotBlock = 50000;
  static constexpr u64 kTicksPerHotHead = 5000;
  static constexpr u64 kTicksPerBusyBlock = 2000;
  static constexpr u64 kTicksPerCall = 300;
  static constexpr u64 kWordsAtOnce = 8192;

  static u64 read(u64 word) { return __atomic_load_n(pointer_to<u64>(word), __ATOMIC_RELAXED); }

  u64 new_word() {
    if (words_.empty() || words_.back().size() == kWordsAtOnce) {
      words_.push_back(vector_with_room<u64>(kWordsAtOnce));
    }
    return address_of(&words_.back().push_back());
  }

  Notes notes_;
  Vector<u64> targets_;
  Vector<Vector<u64>> words_;
  u64 system_calls_ = 0;
  u32 round_ = 0;
  bool has_called_often_ = false;
};

}  // namespace privbox::jit
