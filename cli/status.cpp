// SPDX-License-Identifier: MIT
#include <iostream>

#include "commands.hpp"
#include "status_report.hpp"

namespace privbox::cli {

void add_status(CLI::App& app, int& /*status*/) {
  auto* command = app.add_subcommand("status", "Show a process's box and vault, with their counts");
  auto* pid = command->add_option("PID", "The process")->required();
  command->callback([pid] {
    const std::string& text = pid->results().front();
    if (text.empty() || text.size() > 10 ||
        text.find_first_not_of("0123456789") != std::string::npos) {
      throw Error(kUsage, "status: '" + text + "' is not a process id.");
    }
    try {
      print_status(std::cout, "/proc/" + text);
    } catch (const std::runtime_error& error) {
      throw Error(kFailure, error.what());
    }
  });
}

}  // namespace privbox::cli
