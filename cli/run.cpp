// SPDX-License-Identifier: MIT
#include <iostream>

#include "commands.hpp"
#include "launch.hpp"
#include "preload/program_file.hpp"

namespace privbox::cli {
namespace {

void tell_of_own_start(const Launch& launch) {
  const std::string mode = chosen_mode(launch, "auto");
  const std::string path = find_program(launch.command.front());
  if ((mode == "kernel" || mode == "user") && preload::ProgramFile(path.c_str()).has_own_start()) {
    std::cerr << "privbox: cannot see the system calls of " << path
              << ": it has its own entry point, as Go's programs do.\n"
                 "  Only a program that starts through glibc is boxed.\n";
  }
}

}  // namespace

void add_run(CLI::App& app, const Command& words) {
  auto* command = app.add_subcommand("run", "Box or batch a program that was not rebuilt");
  command->footer("The program and its arguments follow `--`.");
  command->prefix_command();
  auto launch = std::make_shared<Launch>();
  command->add_option("--mode", launch->mode, "auto, kernel, user or off");
  command->add_flag("--all", launch->everything,
                    "Box all of it, not only the loops that make many system calls");
  command->add_flag("--batch", launch->batched,
                    "Send an epoll server's replies together. It needs no patched kernel");
  command->callback([command, launch, &words] {
    launch->command = require_command(*command, words, "run [--mode MODE] [--all] [--batch]");
    prepare_environment(*launch);
    tell_of_own_start(*launch);
    execute(launch->command);
  });
}

}  // namespace privbox::cli
