// SPDX-License-Identifier: MIT
// Writes what `privbox explain` reads: what was translated, into what, and where threads left.
// docs/run.md describes the lines.
#pragma once

#include <climits>

#include "../../../base/report_file.hpp"
#include "../auto/ledger.hpp"
#include "../core/box.hpp"
#include "../state/exit_log.hpp"

namespace privbox::jit {

inline constexpr std::array<const char*, kExitKinds> kExitNames = {
    "finished", "outside", "instruction", "system_call",  "address", "flags", "relink",
    "refused",  "forked",  "debugger",    "untranslated", "foreign", "signal"};

class Report {
 public:
  Report(const Box& box, const ExitLog& exits, const AddressMap<Account>& accounts,
         const Stats& stats, i64 pid) {
    add("process ", pid, " ", name_of(box.mode()), " ", stats.gate_calls, " ", stats.side_exits,
        " ", stats.translated_bytes, " ");
    add_name(program_invocation_name);
    exits.for_each([this](u64 pc, Exit exit, u64 count) {
      add_object(pc);
      add("exit ", BareHex{pc}, " ", kExitNames[static_cast<u8>(exit)], " ", count, " ");
      add_native_bytes(pc);
      add("\n");
    });
    accounts.for_each([this](u64 site, const Account& account) {
      add_object(site);
      add("auto ", BareHex{site}, " ", account.saved, " ", account.spent, " ", account.rests, "\n");
    });
    box.twin().for_each_instruction([&](u64 pc, u32 offset, u32 end) {
      add_object(pc);
      add("code ", BareHex{pc}, " ", BareHex{offset}, " ");
      add_native_bytes(pc);
      add(" ");
      add_bytes(box.address(offset), end - offset);
      add("\n");
    });
    add("end\n");
  }

  void append_to(const ReportFile& file) const { file.append(text_.data(), text_.size()); }

 private:
  template <class... Parts>
  void add(Parts... parts) {
    const Text<160> line(parts...);
    text_.insert(text_.end(), line.data(), line.data() + line.size());
  }

  void add_bytes(u64 address, u64 size) {
    if (size == 0) text_.push_back('-');
    for (const u8 byte : std::span(pointer_to<const u8>(address), size)) {
      text_.push_back(kHexDigits[byte >> 4]);
      text_.push_back(kHexDigits[byte & 15]);
    }
  }

  // In hex, since a file's name can hold a line break.
  void add_name(const char* name) {
    add_bytes(address_of(name), std::strlen(name));
    add("\n");
  }

  void add_native_bytes(u64 pc) {
    add_bytes(pc, code_.contains(pc) ? std::min<u64>(15, code_.end - pc) : 0);
  }

  void add_object(u64 pc) {
    if (code_.contains(pc)) return;
    const Object object = Object::at(pc);
    code_ = object.segment(pc, PT_LOAD, PF_R | PF_X, PF_R | PF_X);
    if (code_.empty() || std::exchange(listed_[code_.start], true)) return;
    add("object ", BareHex{code_.start}, " ", BareHex{code_.end}, " ", BareHex{object.map->l_addr},
        " ");
    std::array<char, PATH_MAX> program{};
    const bool is_program = object.map == _r_debug.r_map;
    if (is_program) {
      system_call(SYS_readlink, address_of("/proc/self/exe"), address_of(program.data()),
                  program.size() - 1);
    }
    add_name(is_program ? program.data() : object.map->l_name);
  }

  Vector<char> text_;
  AddressMap<bool> listed_;
  Range code_;
};

}  // namespace privbox::jit
