// SPDX-License-Identifier: MIT
#include "report.hpp"

#include <cstring>
#include <fstream>
#include <string_view>

#include "../error.hpp"
#include "../fields.hpp"

namespace privbox::cli {
namespace {

constexpr std::size_t kLongestLine = 1 << 20;

class Parser {
 public:
  // A braced list is evaluated in order.
  void add(Fields fields) {
    const std::string_view kind = fields.word();
    if (kind == "process") {
      require_end();
      ProcessReport& process = processes.emplace_back();
      process.pid = fields.decimal();
      process.mode = fields.keyword();
      process.gate_calls = fields.decimal();
      process.side_exits = fields.decimal();
      process.translated_bytes = fields.decimal();
      process.program = fields.bytes();
      open_ = true;
    } else if (!open_) {
      throw Malformed("a report starts with a `process` line");
    } else if (kind == "object") {
      processes.back().segments.push_back(
          {fields.hex(), fields.hex(), fields.hex(), fields.bytes()});
    } else if (kind == "exit") {
      processes.back().exits.push_back(
          {fields.hex(), fields.keyword(), fields.decimal(), fields.bytes()});
    } else if (kind == "auto") {
      processes.back().weighings.push_back(
          {fields.hex(), fields.decimal(), fields.decimal(), fields.decimal()});
    } else if (kind == "code") {
      const uint64_t pc = fields.hex();
      processes.back().code[pc] = {fields.hex(), fields.bytes(), fields.bytes()};
    } else if (kind == "end") {
      open_ = false;
    } else {
      throw Malformed("the line is of no known kind");
    }
  }

  void require_end() const {
    if (open_) throw Malformed("the report is truncated");
  }

  std::vector<ProcessReport> processes;

 private:
  bool open_ = false;
};

// Without what an editor may add: a byte order mark, a carriage return, spaces at the end.
std::string_view trimmed(std::string_view line) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  return line.substr(0, line.find_last_not_of(" \t\r") + 1);
}

}  // namespace

std::vector<ProcessReport> read_reports(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  Parser parser;
  std::string line(kLongestLine, '\0');
  std::size_t number = 1;
  try {
    for (; file.peek() != EOF; ++number) {
      file.getline(line.data(), static_cast<std::streamsize>(line.size()));
      if (file.fail()) throw Malformed("this is not a report");
      const std::string_view text =
          trimmed({line.data(), static_cast<std::size_t>(file.gcount() - (file.eof() ? 0 : 1))});
      if (text.empty()) continue;
      if (file.eof() && text != "end") {
        throw Malformed(number > 1 ? "the report is truncated" : "this is not a report");
      }
      parser.add(Fields(text));
    }
    parser.require_end();
  } catch (const Malformed& fault) {
    throw Error(kFailure, path + ", line " + std::to_string(number) + ": " + fault.what() +
                              ".\n  Write a new one: run the program with PRIVBOX_REPORT=FILE.");
  }
  if (!file.is_open() || file.bad()) {
    throw Error(kUsage, "cannot read " + path + ": " + std::strerror(errno) + ".");
  }
  return std::move(parser.processes);
}

}  // namespace privbox::cli
