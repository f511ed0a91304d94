// SPDX-License-Identifier: MIT
// What `privbox explain` and `profile` learn as a run goes on, to tell afterwards what they missed.
// A record is a RollKind, a text and a NUL.
#pragma once

#include "report_file.hpp"

namespace privbox::base {

inline constexpr const char* kRollVariable = "PRIVBOX_RUN_ROLL";

enum class RollKind : char {
  boxed = 'b',    // the process with this id has used its box, and owes a report
  started = 's',  // the program at this path is about to start
  unheard = 'u',  // the same, without the variables that say where to report
};

class Roll {
 public:
  void open() { file_.open(kRollVariable, O_APPEND); }
  bool is_open() const { return file_.is_open(); }

  void note_boxed() {
    if (!is_open()) return;
    const i64 pid = system_call(SYS_getpid);
    if (noted_.exchange(pid) == pid) return;
    const Text<24> record(static_cast<char>(RollKind::boxed), pid);
    file_.append(record.data(), record.size() + 1);
  }

  // `link` is the program's entry in /proc/self/fd.
  [[gnu::noinline]] void note_program(RollKind kind, const char* link) const {
    std::array<char, PATH_MAX> record{static_cast<char>(kind)};
    const i64 length =
        system_call(SYS_readlink, address_of(link), address_of(&record[1]), record.size() - 2);
    if (length > 0) file_.append(record.data(), length + 2);
  }

 private:
  ReportFile file_;
  std::atomic<i64> noted_ = 0;
};

constinit inline Roll roll;

}  // namespace privbox::base
