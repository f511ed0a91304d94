// SPDX-License-Identifier: MIT
// Runs a command to its end, and collects the reports of its processes.
#pragma once

#include "../launch.hpp"
#include "report.hpp"

namespace privbox::cli {

struct Recording {
  std::vector<ProcessReport> reports;
  int status;               // as a shell would give it
  std::string blind_spots;  // a line for each thing that the reports leave out
};

// A program that links Privbox runs as it is, unless `preload` is set. Throws Error.
Recording record(Launch launch, bool preload);

}  // namespace privbox::cli
