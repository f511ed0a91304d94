// SPDX-License-Identifier: MIT
#include <fstream>
#include <iostream>

#include "blind_spots.hpp"
#include "child.hpp"
#include "commands.hpp"
#include "launch.hpp"
#include "preload/protocol.hpp"
#include "profile/print.hpp"
#include "scratch_file.hpp"

namespace privbox::cli {
namespace {

// Of this process and the children that it has waited for. 0 if the kernel does not count them.
uint64_t reads_and_writes() {
  std::ifstream counts("/proc/self/io");
  uint64_t total = 0;
  uint64_t count = 0;
  for (std::string name; counts >> name >> count;) {
    if (name == "syscr:" || name == "syscw:") total += count;
  }
  return total;
}

// Those of stdio, or of a library with system calls of its own.
std::string unseen_calls(uint64_t counted_by_kernel, const std::vector<Loop>& loops) {
  uint64_t seen = 0;
  for (const Loop& loop : loops) seen += loop.calls;
  if (counted_by_kernel < 2 * seen + kFewestCalls) return {};
  return "Privbox cannot see most of its system calls: the kernel counted " +
         std::to_string(counted_by_kernel) + " reads and writes, and glibc's wrappers " +
         counted(seen, "call") + ".\n";
}

int profile(const Command& words) {
  prepare_environment({.command = words, .mode = "off", .profiled = true});
  const base::Host host = base::kThoroughProbe.measure();
  const std::string program = find_program(words.front());
  const ScratchFile samples(preload::kSamplesVariable);
  const BlindSpots spots;
  const uint64_t before = reads_and_writes();
  const int status = wait_for(start_child(words));
  const uint64_t counted_by_kernel = reads_and_writes() - before;
  const std::vector<Loop> loops = find_loops(samples.path);
  std::string unseen = spots.unseen_programs(program, false);
  unseen += unseen_calls(counted_by_kernel, loops);
  if (has_survivors()) {
    unseen += "Some of its processes still run. Keep a server in the foreground.\n";
  }
  print_profile(std::cout, loops, host, unseen);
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
