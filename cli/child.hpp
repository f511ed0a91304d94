// SPDX-License-Identifier: MIT
// A command that this process watches, and outlives.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace privbox::cli {

// Until the child is waited for, it gets the signals that are sent to this process, and ends with
// it. Throws Error.
pid_t start_child(const std::vector<std::string>& command);

// Returns the status as waitpid gives it.
int wait_for(pid_t child);

// After wait_for: whether processes that the child started are still running.
bool has_survivors();

int shell_status(int wait_status);

}  // namespace privbox::cli
