// SPDX-License-Identifier: MIT
#include <iostream>

#include "child.hpp"
#include "commands.hpp"
#include "launch.hpp"
#include "preload/protocol.hpp"
#include "profile/print.hpp"
#include "scratch_file.hpp"

namespace privbox::cli {
namespace {

int profile(const Command& words) {
  prepare_environment({.command = words, .mode = "off", .profiled = true});
  const base::Host host = base::kThoroughProbe.measure();
  const ScratchFile samples;
  setenv(preload::kSamplesVariable, samples.path.c_str(), 1);
  const int status = wait_for(start_child(words));
  print_profile(std::cout, find_loops(samples.path), host);
  return shell_status(status);
}

}  // namespace

void add_profile(CLI::App& app, const Command& words, int& status) {
  auto* command =
      app.add_subcommand("profile", "Say which loops boxing or batching would speed up");
  command->footer("The program and its arguments follow `--`. It runs natively.");
  command->prefix_command();
  command->callback([command, &words, &status] {
    status = profile(require_command(*command, words, "profile"));
  });
}

}  // namespace privbox::cli
