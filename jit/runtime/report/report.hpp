// SPDX-License-Identifier: MIT
// Writes what `privbox explain` reads: what was translated, into what, and where threads left.
// docs/run.md describes the lines.
#pragma once

#include <climits>

#include "../../../base/report_file.hpp"
#include "../core/box.hpp"
#include "../state/exit_log.hpp"
#include "../auto/ledger.hpp"

namespace privbox::jit {

inline constexpr std::array<const char*, kExitKinds> kExitNames = {
    "finished", "outside", "instruction", "system_call",  "address", "flags", "relink",
    "refused",  "forked",  "debugger",    "untranslated", "foreign", "signal"};

class Report {
 public:
  Report(const Box& box, const ExitLog& exits, const AddressMap<Account>& accounts,
         const Stats& stats, i64 pid) {
    add("process %ld %s %lu %lu %lu ", pid, name_of(box.mode()), stats.gate_calls, stats.side_exits,
        stats.translated_bytes);
    add_name(program_invocation_name);
    exits.for_each([this](u64 pc, Exit exit, u64 count) {
      add_object(pc);
      add("exit %lx %s %lu ", pc, kExitNames[static_cast<u8>(exit)], count);
      add_native_bytes(pc);
      add("\n");
    });
    accounts.for_each([this](u64 site, const Account& account) {
      add_object(site);
      add("auto %lx %lu %lu %lu\n", site, account.saved, account.spent, account.rests);
    });
    box.twin().for_each_instruction([&](u64 pc, u32 offset, u32 end) {
      add_object(pc);
      add("code %lx %x ", pc, offset);
      add_native_bytes(pc);
      add(" ");
      add_bytes(box.address(offset), end - offset);
      add("\n");
    });
    add("end\n");
  }

  void append_to(const ReportFile& file) const { file.append(text_.data(), text_.size()); }

 private:
  [[gnu::format(printf, 2, 3)]] void add(const char* format, ...) {
    std::array<char, 160> line;
    va_list arguments;
    va_start(arguments, format);
    const int length = std::vsnprintf(line.data(), line.size(), format, arguments);
    va_end(arguments);
    text_.insert(text_.end(), line.data(), line.data() + length);
  }

  void add_bytes(u64 address, u64 size) {
    if (size == 0) text_.push_back('-');
    for (const u8 byte : std::span(pointer_to<const u8>(address), size)) {
      text_.push_back("0123456789abcdef"[byte >> 4]);
      text_.push_back("0123456789abcdef"[byte & 15]);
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
    add("object %lx %lx %lx ", code_.start, code_.end, object.map->l_addr);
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
