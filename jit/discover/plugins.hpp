// SPDX-License-Identifier: MIT
// What has been translated of the objects that can be unloaded. A box only grows, so to unload one
// adds nothing to it: a word shuts the object's entries. They open again if the same bytes come
// back to the same place.
#pragma once

#include "../common/log.hpp"
#include "code_source.hpp"
#include "profile.hpp"
#include "region.hpp"

namespace privbox::jit {

// One version of an object, at one address.
struct Plugin {
  Range range;
  // An entry adds this word to the address that it compares. It names the plug-in too.
  u64* latch = nullptr;
  u64 code_bytes = 0;
  bool is_being_revived = false;
  Vector<Range> read;  // by the translator, the program headers first
  Vector<u8> bytes;    // that were there
  Vector<u64> needs;   // the latches of other plug-ins, into whose translation this one's branches
  // The translator's, while the object is away.
  Translations known;
  Profile::Notes notes;

  bool is_loaded() const { return *latch == 0; }

  void note_read(u64 address, u64 size) {
    if (read.empty() || read.back().end != address) read.push_back({address, address});
    read.back().end += size;
    bytes.insert(bytes.end(), pointer_to<u8>(address), pointer_to<u8>(address + size));
  }

  // Of the object that lies at `range` now. Equal headers show that the rest can be read.
  bool is_unchanged() const {
    if (address_of(Object::at(range.start).headers.data()) != read[0].start) return false;
    const u8* expected = bytes.data();
    for (const Range piece : read) {
      const u64 size = piece.end - piece.start;
      if (std::memcmp(pointer_to<u8>(piece.start), expected, size) != 0) return false;
      expected += size;
    }
    return true;
  }
};

// A pointer to a Plugin lasts until the next add(), unload() or clear().
class Plugins {
 public:
  Plugin* loaded_at(u64 address) {
    const auto is_there = [&](const Plugin& plugin) {
      return plugin.range.contains(address) && plugin.is_loaded();
    };
    if (last_ < plugins_.size() && is_there(plugins_[last_])) return &plugins_[last_];
    for (last_ = 0; last_ < plugins_.size(); ++last_) {
      if (is_there(plugins_[last_])) return &plugins_[last_];
    }
    return nullptr;
  }

  Plugin& add(Range range) {
    Plugin& plugin = plugins_.push_back();
    plugin.range = range;
    plugin.latch = latches_.extend(1).data();
    latches_.commit(1);
    const std::span<const Elf64_Phdr> headers = Object::at(range.start).headers;
    plugin.note_read(address_of(headers.data()), headers.size_bytes());
    return plugin;
  }

  // Null if nothing of it was translated.
  Plugin* unload(u64 address) {
    if (loaded_at(address) == nullptr) return nullptr;
    __atomic_store_n(plugins_[last_].latch, kShut, __ATOMIC_RELAXED);
    // So the first of those that are away has been away the longest.
    Plugin plugin = take(last_);
    u32 away = 0;
    for (std::size_t index = plugins_.size(); index-- != 0;) {
      if (!plugins_[index].is_loaded() && ++away == kMostKept) wasted_ += take(index).code_bytes;
    }
    return &plugins_.push_back(std::move(plugin));
  }

  // Opens the entries of an earlier version of the object at `address`, and of those that it needs.
  // `is_trusted(range)` says whether an object lies just there, and `take_back` gets each plug-in.
  template <class IsTrusted, class TakeBack>
  void revive_at(u64 address, IsTrusted is_trusted, TakeBack take_back) {
    for (std::size_t index = plugins_.size(); index-- != 0;) {
      Plugin& plugin = plugins_[index];
      if (plugin.range.contains(address) && revive(plugin, is_trusted, take_back)) return;
    }
  }

  // So much code will never run again that the rest of the box is kept for the program itself.
  bool have_wasted_too_much() const { return wasted_ > kMostWasted; }

  // Once the table has none of their entries.
  void clear() { plugins_.clear(); }

 private:
  static constexpr u64 kShut = 0x5a5a'0000'0000'0000;  // turns no address into another
  static constexpr u32 kMostKept = 64;
  static constexpr u64 kMostWasted = 32 << 20;

  Plugin take(std::size_t index) {
    Plugin plugin = std::move(plugins_[index]);
    plugins_.remove_at(index);
    return plugin;
  }

  // What it needs comes second: only its own slots show that those objects cannot go meanwhile.
  template <class IsTrusted, class TakeBack>
  bool revive(Plugin& plugin, IsTrusted is_trusted, TakeBack take_back) {  // NOLINT(*-no-recursion)
    if (plugin.is_loaded()) return true;
    if (plugin.is_being_revived || loaded_at(plugin.range.start) != nullptr ||
        !is_trusted(plugin.range) || !plugin.is_unchanged()) {
      return false;
    }
    plugin.is_being_revived = true;
    std::size_t found = 0;
    for (const u64 latch : plugin.needs) {
      for (Plugin& other : plugins_) {
        if (address_of(other.latch) == latch && revive(other, is_trusted, take_back)) ++found;
      }
    }
    plugin.is_being_revived = false;
    if (found != plugin.needs.size()) return false;
    take_back(plugin);
    __atomic_store_n(plugin.latch, 0, __ATOMIC_RELAXED);
    return true;
  }

  Vector<Plugin> plugins_;
  Log<u64> latches_{0x40000};  // never used twice, since the entries stay
  std::size_t last_ = 0;
  u64 wasted_ = 0;
};

}  // namespace privbox::jit
