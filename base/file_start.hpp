// SPDX-License-Identifier: MIT
// The start of a file, as much as exec looks at to tell a script.
#pragma once

#include "system.hpp"

namespace privbox::base {

class FileStart {
 public:
  explicit FileStart(i64 file) { system_call(SYS_pread64, file, bytes_, kSize, 0); }

  // Splits a #! line in place. False if there is none, or it names no whole interpreter.
  bool read_script_line(const char*& interpreter, const char*& argument) {
    if (std::memcmp(bytes_, "#!", 2) != 0) return false;
    char* name = bytes_ + 2 + std::strspn(bytes_ + 2, " \t");
    char* name_end = name + std::strcspn(name, " \t\n");
    if (name == name_end || name_end == bytes_ + kSize) return false;
    char* end = std::min(name + std::strcspn(name, "\n"), bytes_ + kSize - 1);
    while (end[-1] == ' ' || end[-1] == '\t') --end;
    *end = '\0';
    interpreter = name;
    argument = name_end + std::strspn(name_end, " \t");
    *name_end = '\0';
    return true;
  }

 private:
  static constexpr u64 kSize = 256;

  char bytes_[kSize + 1] = {};
};

}  // namespace privbox::base
