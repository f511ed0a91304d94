// SPDX-License-Identifier: MIT
// Sums the samples of a run into the loops that made its system calls.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace privbox::cli {

struct Loop {
  std::vector<std::string> stack;  // outermost first; it ends at the function that has the loop
  uint64_t threads = 0;
  uint64_t calls = 0;
  uint64_t cpu_ns = 0;
  uint64_t user_ns = 0;
  uint64_t waits = 0;      // with epoll, that returned events
  uint64_t ready = 0;      // those events
  uint64_t transfers = 0;  // the calls that read or wrote a non-blocking stream socket
  std::map<std::string, uint64_t> calls_by_site;
};

// The busiest first. Threads with the same loop count as one.
std::vector<Loop> find_loops(const std::string& samples_path);

}  // namespace privbox::cli
