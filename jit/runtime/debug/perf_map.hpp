// SPDX-License-Identifier: MIT
// /tmp/perf-PID.map, from which perf takes the names of code that belongs to no file.
#pragma once

#include <cxxabi.h>

#include "../../../base/report_file.hpp"
#include "../state/settings.hpp"
#include "../state/twin.hpp"
#include "function_names.hpp"

namespace privbox::jit {

class PerfMap {
 public:
  // perf sets PERF_BUILDID_DIR for the command that it starts.
  static bool is_wanted() {
    return switch_setting("PRIVBOX_PERF_MAP", setting("PERF_BUILDID_DIR") != nullptr);
  }

  // Appends the code that is new since the last call. Needs the runtime's lock.
  void update(const Twin& twin) {
    const std::span<const Mark> marks = twin.marks().items();
    if (marks.size() == marks_done_) return;
    if (marks_done_ == 0) create_file();
    Vector<char> lines;
    u32 start = marks[marks_done_].offset;
    std::string_view name = marks_done_ == 0 ? "privbox_doors" : "privbox_dispatch";
    const auto end_line = [&](u32 end) {
      if (end > start) add_line(lines, twin.base() + start, end - start, name);
      start = end;
    };
    for (const Mark& mark : marks.subspan(std::exchange(marks_done_, marks.size()))) {
      if (mark.pc_in != kPcInMark || mark.pc == 0) continue;
      const std::string_view next = names_.at(mark.pc);
      if (next == name) continue;
      end_line(mark.offset);
      name = next;
    }
    end_line(twin.code_end());
    if (file_.is_open()) file_.append(lines.data(), lines.size());
  }

  // perf shows the names as they stand. Demangling allocates, so it has to wait for exit().
  void demangle() const {
    if (!file_.is_open() || owner_ != system_call(SYS_getpid)) return;
    Vector<char> mangled;
    file_.with_descriptor([&](int fd) {
      const off_t size = std::max<off_t>(lseek(fd, 0, SEEK_END), 0);
      mangled.resize(size);
      if (pread(fd, mangled.data(), size, 0) != size) mangled.clear();
      return 0;
    });
    if (mangled.empty() || mangled.back() != '\n') return;
    Vector<char> readable;
    for (char *line = mangled.begin(), *end = nullptr; line != mangled.end(); line = end + 1) {
      end = static_cast<char*>(std::memchr(line, '\n', mangled.end() - line));
      *end = '\0';
      const char* name = std::strstr(line, " _Z");
      char* plain =
          name != nullptr ? abi::__cxa_demangle(name + 1, nullptr, nullptr, nullptr) : nullptr;
      readable.insert(readable.end(), line, plain != nullptr ? name + 1 : end);
      if (plain != nullptr) readable.insert(readable.end(), plain, plain + std::strlen(plain));
      readable.push_back('\n');
      std::free(plain);
    }
    file_.replace([&](int fd) { return write_all(fd, readable.data(), readable.size()); });
  }

 private:
  void create_file() {
    owner_ = system_call(SYS_getpid);
    const Text<40> path("/tmp/perf-", owner_, ".map");
    if (const i64 error = file_.create_private(path.data())) {
      complain("cannot create ", path.data(), ": ", error_text(error),
               ".\n  perf will not name boxed functions.");
    }
  }

  static void add_line(Vector<char>& lines, u64 address, u32 size, std::string_view name) {
    const Text<40> range(BareHex{address}, ' ', BareHex{size}, ' ');
    lines.insert(lines.end(), range.data(), range.data() + range.size());
    for (const char letter : name) lines.push_back(letter == '\n' ? '?' : letter);
    lines.push_back('\n');
  }

  FunctionNames names_;
  ReportFile file_;
  std::size_t marks_done_ = 0;
  i64 owner_ = 0;
};

}  // namespace privbox::jit
