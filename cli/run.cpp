// SPDX-License-Identifier: MIT
#include "commands.hpp"
#include "launch.hpp"

namespace privbox::cli {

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
    execute(launch->command);
  });
}

}  // namespace privbox::cli
