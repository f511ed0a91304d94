// SPDX-License-Identifier: MIT
// Starts a program that was not rebuilt, with the preloaded library.
#pragma once

#include <string>
#include <vector>

namespace privbox::cli {

struct Launch {
  std::vector<std::string> command;
  std::string mode;  // empty: PRIVBOX_MODE, or auto
  bool everything = false;
  bool batched = false;
  bool profiled = false;  // sample its system calls instead
};

// The file that the shell would run for `name`. Throws Error with the shell's status if none.
std::string find_program(const std::string& name);

// The mode that was named, or PRIVBOX_MODE, or the fallback. Throws Error if it is unknown.
std::string chosen_mode(const Launch& launch, const char* fallback);

// Checks that the program can be boxed, and sets this process's environment for it. Throws Error.
void prepare_environment(const Launch& launch);

// Replaces this process. Throws Error.
[[noreturn]] void execute(const std::vector<std::string>& command);

}  // namespace privbox::cli
