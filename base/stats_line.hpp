// SPDX-License-Identifier: MIT
// The line that a process appends to PRIVBOX_STATS. Each part that is linked fills in its fields.
#pragma once

#include "report_file.hpp"

namespace privbox::base {

struct BoxFigures {
  const char* mode = "off";
  u64 gate_calls = 0;
  u64 side_exits = 0;
  u64 translated_bytes = 0;
  u64 startup_us = 0;
};

struct BatchFigures {
  const char* back_end = "off";
  u64 calls = 0;
};

class StatsLine {
 public:
  void open() {
    if (!is_wanted()) file_.open("PRIVBOX_STATS", O_APPEND);
  }

  bool is_wanted() const { return file_.is_open(); }

  // Async-signal-safe. In the child of a vfork, `pid` is not the one whose counts these are.
  void write(i64 pid) const {
    if (!is_wanted()) return;
    const BoxFigures boxed = box != nullptr ? box(pid) : BoxFigures{};
    const BatchFigures batched = batch != nullptr ? batch(pid) : BatchFigures{};
    const Text<320> line(R"({"mode":")", boxed.mode, R"(","gate_calls":)", boxed.gate_calls,
                         R"(,"side_exits":)", boxed.side_exits, R"(,"translated_bytes":)",
                         boxed.translated_bytes, R"(,"startup_us":)", boxed.startup_us,
                         R"(,"pid":)", pid, R"(,"batch":")", batched.back_end,
                         R"(","batched_calls":)", batched.calls, "}\n");
    file_.append(line.data(), line.size());
  }

  // The box's runtime writes the line where it is linked, since it also sees _exit.
  BoxFigures (*box)(i64 pid) = nullptr;
  BatchFigures (*batch)(i64 pid) = nullptr;

 private:
  ReportFile file_;
};

constinit inline StatsLine stats_line;

}  // namespace privbox::base
