// SPDX-License-Identifier: MIT
// The code of this process: the read-only executable segments of its loaded objects.
#pragma once

#include "../../base/box_and_domains.hpp"
#include "../../base/symbols.hpp"
#include "../common/address_map.hpp"
#include "../common/log.hpp"
#include "code_source.hpp"
#include "mappings.hpp"
#include "plugins.hpp"
#include "unloading.hpp"

namespace privbox::jit {

class ProcessCode final : public CodeSource {
 public:
  ProcessCode() {
    // The loader lists itself after the libraries that precede it in the search order, and
    // whatever dlopen adds comes later still.
    for (const link_map* map = _r_debug.r_map; map != nullptr; map = map->l_next) {
      if (map->l_addr != getauxval(AT_SYSINFO_EHDR)) permanent_.push_back(map);
      if (map->l_addr == _r_debug.r_ldbase) break;
    }
    for (const char* name : {"abort", "exit", "__assert_fail", "__stack_chk_fail", "__chk_fail",
                             "__fortify_fail", "__libc_fatal", "_ZSt9terminatev"}) {
      if (const u64 function = exported(name)) fatal_.push_back(function);
    }
  }

  Range code_at(u64 pc) override {
    if (last_code_.contains(pc)) return last_code_;
    const Object object = Object::at(pc);
    const u64 page = pc - pc % kPage;
    if (object.map == nullptr && moved_code.has(page)) return {page, page + kPage};
    Range code = object.segment(pc, PT_LOAD, PF_R | PF_W | PF_X, PF_R | PF_X);
    if (code.empty() || code.end >> 47 != 0) return {};  // a Mark has no room for such an address
    if (!is_permanent(object.map) && !admits_plugin(pc)) return {};
    for (const Range& changed : changing_.items()) {
      if (changed.contains(pc)) return {};
      if (changed.end <= pc) code.start = std::max(code.start, changed.end);
      if (changed.start > pc) code.end = std::min(code.end, changed.start);
    }
    return last_code_ = code;
  }

  bool is_readable(u64 address, u64 size) override {
    return Object::at(address).segment(address, PT_LOAD, PF_R, PF_R).contains(address, size) &&
           !is_changing({address, address + size});
  }

  bool is_constant(u64 address, u64 size) override {
    const Object object = Object::at(address);
    return (object.segment(address, PT_GNU_RELRO).contains(address, size) ||
            object.segment(address, PT_LOAD, PF_R | PF_W, PF_R).contains(address, size)) &&
           !is_changing({address, address + size});
  }

  u64 guess_target(u64 pc, u64 slot) override {
    if (!is_readable(slot, 8)) return 0;
    const u64 target = peek<u64>(slot);
    if (!may_link(pc, target) || !code_at(target).contains(target, 9)) return 0;
    const link_map* own = Object::at(pc).map;
    if (Object::at(target).map != own) return target;

    constexpr u8 kPush = 0x68;
    const u64 stub = past_endbr64(target);
    if (peek<u8>(stub) != kPush) return target;
    return exported(Symbols(*own).import_name(peek<u32>(stub + 1), slot));
  }

  bool may_link(u64 from, u64 to) override {
    const void* map = object_at(to);
    return map != nullptr && (is_permanent(map) || map == object_at(from));
  }

  bool is_fatal(u64 function) override { return std::ranges::count(fatal_, function) != 0; }

  void rely_on(u64 address, u64 size) override {
    for (const u64 page : {address / kPage, (address + size - 1) / kPage}) {
      if (page != last_page_) pages_read_[last_page_ = page] = true;
    }
    if (Plugin* plugin = plugin_at(address)) plugin->note_read(address, size);
  }

  void note_branch(u64 from, u64 to) override {
    Plugin* plugin = plugin_at(from);
    if (plugin == nullptr || plugin->range.contains(to)) return;
    const Plugin* other = plugins_.loaded_at(to);
    if (other != nullptr && std::ranges::count(plugin->needs, address_of(other->latch)) == 0) {
      plugin->needs.push_back(address_of(other->latch));
    }
  }

  u64 latch_of(u64 pc) override {
    const Plugin* plugin = plugin_at(pc);
    return plugin != nullptr ? address_of(plugin->latch) : 0;
  }

  // Whether the code at `pc` may be read by a thread that is not running it.
  bool cannot_go_unnoticed(u64 pc) {
    const void* map = object_at(pc);
    return map != nullptr && (is_permanent(map) || plugins_.loaded_at(pc) != nullptr);
  }

  // Whether any translation was made from bytes in `range`.
  bool is_relied_on(Range range) const {
    bool found = false;
    pages_read_.for_each([&](u64 page, bool /*read*/) {
      found |= range.overlaps({page * kPage, (page + 1) * kPage});
    });
    return found;
  }

  void note_all_forgotten() {
    pages_read_ = {};
    last_page_ = 0;
    plugins_.clear();
  }

  void note_translated(u64 pc, u64 code_bytes) {
    if (Plugin* plugin = plugins_.loaded_at(pc)) plugin->code_bytes += code_bytes;
  }

  // Shuts the entries of the object that starts at `start`. Null if it has none.
  Plugin* unload(u64 start) {
    last_code_ = {};
    return plugins_.unload(start);
  }

  // If the object at `pc` was here before, `take_back` gets what was translated then.
  template <class TakeBack>
  void revive(u64 pc, TakeBack take_back) {
    const auto is_trusted = [this](Range range) {
      const Range object = object_range(range.start);
      return object.start == range.start && object.end == range.end && !is_changing(range) &&
             UnloadWatch::watch(range.start);
    };
    plugins_.revive_at(pc, is_trusted, take_back);
  }

  void inherit(const ProcessCode& parent) { changing_.append(parent.changing_.items()); }

  // From now on, treats `range` as memory that the program rewrites. False if that is no news.
  bool note_changing(Range range) {
    for (const Range& changed : changing_.items()) {
      if (changed.contains(range.start, range.end - range.start)) return false;
    }
    const std::span<Range> all = changing_.items();
    if (!all.empty() && all.back().start <= range.end && range.start <= all.back().end) {
      all.back() = {std::min(all.back().start, range.start), std::max(all.back().end, range.end)};
    } else {
      changing_.append({&range, 1});
    }
    last_code_ = {};
    return true;
  }

 private:
  bool is_permanent(const void* map) const {
    return map == vdso_ || std::ranges::count(permanent_, map) != 0;
  }

  bool admits_plugin(u64 pc) {
    if (plugins_.loaded_at(pc) != nullptr) return true;
    return !plugins_.have_wasted_too_much() && UnloadWatch::watch(pc);
  }

  // Null in an object that stays. The object must be watched.
  Plugin* plugin_at(u64 address) {
    if (last_permanent_.contains(address)) return nullptr;
    if (Plugin* plugin = plugins_.loaded_at(address)) return plugin;
    const Range object = object_range(address);
    if (object.empty()) return nullptr;
    if (!is_permanent(object_at(address))) return &plugins_.add(object);
    last_permanent_ = object;
    return nullptr;
  }

  // What lazy binding will probably choose. The translated code checks, so scopes are simplified.
  u64 exported(std::string_view name) const {
    if (name.empty()) return 0;
    for (const link_map* map : permanent_) {
      if (const u64 function = Symbols(*map).function(name)) return function;
    }
    return 0;
  }

  bool is_changing(Range range) const {
    return std::ranges::any_of(changing_.items(),
                               [&](Range changed) { return changed.overlaps(range); });
  }

  Vector<const link_map*> permanent_ = vector_with_room<const link_map*>(64);
  const void* vdso_ = object_at(getauxval(AT_SYSINFO_EHDR));
  Vector<u64> fatal_ = vector_with_room<u64>(8);
  Log<Range> changing_{0x10000};
  Plugins plugins_;
  AddressMap<bool> pages_read_;  // by number
  Range last_code_;
  Range last_permanent_;
  u64 last_page_ = 0;
};

}  // namespace privbox::jit
