// SPDX-License-Identifier: MIT
#include "record.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <privbox/support.hpp>

#include "../blind_spots.hpp"
#include "../child.hpp"
#include "../error.hpp"
#include "../scratch_file.hpp"
#include "../symbols.hpp"

namespace privbox::cli {
namespace {

// The runtime names these variables, and stripping does not hide that.
bool links_privbox(const std::string& path) {
  const ObjectFile file(path);
  return file.has_constant("PRIVBOX_IMAGE") && file.has_constant("PRIVBOX_REPORT");
}

}  // namespace

Recording record(Launch launch, bool preload) {
  launch.mode = chosen_mode(launch, probe_support().offers_kernel_mode() ? "kernel" : "user");
  const std::string program = find_program(launch.command.front());
  preload = preload || !links_privbox(program);
  if (preload) {
    prepare_environment(launch);
  } else {
    setenv("PRIVBOX_MODE", launch.mode.c_str(), 1);
  }
  const ScratchFile report("PRIVBOX_REPORT");
  const BlindSpots spots;
  const int status = wait_for(start_child(launch.command));
  const bool has_daemon = has_survivors();
  Recording recording{read_reports(report.path), shell_status(status), {}};
  std::set<uint64_t> reported;
  for (const ProcessReport& process : recording.reports) reported.insert(process.pid);
  if (preload) recording.blind_spots = spots.unseen_programs(program, launch.everything);
  recording.blind_spots += spots.missing_reports(reported);
  if (has_daemon) {
    recording.blind_spots +=
        "Some of its processes still run. Once they have ended, use `privbox explain " +
        report.path + "`.\n";
  }
  if (!recording.reports.empty()) return recording;

  const std::string& name = launch.command.front();
  if (WIFSIGNALED(status)) {
    throw Error(kFailure, name + " wrote no report: it was killed (" + strsignal(WTERMSIG(status)) +
                              ").\n  A process writes it as it exits, so stop it in good order.");
  }
  std::string why = recording.blind_spots;
  if (!why.empty()) why.pop_back();
  if (why.empty() && launch.mode == "user") {
    why = "A process writes it as it ends by exit or _exit, if it has a box.";
  } else if (why.empty()) {
    why = "It had no box in mode " + launch.mode + ". `--mode user` gives it one on any kernel.";
  }
  throw Error(kFailure, name + " wrote no report, and ended with status " +
                            std::to_string(recording.status) + ".\n  " + why);
}

}  // namespace privbox::cli
