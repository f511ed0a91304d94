// SPDX-License-Identifier: MIT
// Each subcommand has a file of its own, and a function that adds it to the command line.
#pragma once

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "error.hpp"

namespace privbox::cli {

// The subcommand leaves the program's exit status in `status`.
void add_doctor(CLI::App& app, int& status);
void add_status(CLI::App& app, int& status);
void add_verify(CLI::App& app, int& status);

// What follows `--`. The option parser never sees it, so it stays as it was typed.
using Command = std::vector<std::string>;

inline const Command& require_command(const CLI::App& command, const Command& words,
                                      const std::string& usage) {
  const std::vector<std::string> extra = command.remaining();
  if (extra.empty() && !words.empty()) return words;
  throw Error(kUsage, (extra.empty() ? "no command" : "'" + extra.front() + "' is no option") +
                          ". Write: privbox " + usage + " -- COMMAND...");
}

void add_run(CLI::App& app, const Command& words);
void add_confine(CLI::App& app, const Command& words);
void add_explain(CLI::App& app, const Command& words, int& status);
void add_profile(CLI::App& app, const Command& words, int& status);

}  // namespace privbox::cli
