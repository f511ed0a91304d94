// SPDX-License-Identifier: MIT
// What a process writes to PRIVBOX_REPORT. docs/run.md describes the lines.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace privbox::cli {

using Bytes = std::string;

struct CodeSegment {
  uint64_t start;
  uint64_t end;
  uint64_t bias;  // from the file's addresses to the process's
  std::string path;
};

struct ExitSite {
  uint64_t pc;
  std::string kind;
  uint64_t count;
  Bytes native;
};

// What mode auto reckoned for a tagged function.
struct Weighing {
  uint64_t site;
  uint64_t saved_ns;
  uint64_t spent_ns;
  uint64_t rests;
};

struct Translation {
  uint64_t offset;
  Bytes native;  // starts with the instruction
  Bytes translated;
};

struct ProcessReport {
  uint64_t pid = 0;
  std::string mode;
  uint64_t gate_calls = 0;
  uint64_t side_exits = 0;
  uint64_t translated_bytes = 0;
  std::string program;
  std::vector<CodeSegment> segments;
  std::vector<ExitSite> exits;
  std::vector<Weighing> weighings;
  std::map<uint64_t, Translation> code;  // the latest translation of each address
};

// Throws Error, which names the line at fault.
std::vector<ProcessReport> read_reports(const std::string& path);

}  // namespace privbox::cli
