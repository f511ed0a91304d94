// SPDX-License-Identifier: MIT
// What `privbox run` asked for. The program never sees the variables that carried it.
#pragma once

#include <array>
#include <climits>
#include <cstring>
#include <string_view>

#include "next.hpp"

namespace privbox::preload {

struct Request {
  bool everything = false;
  bool profiled = false;
  std::array<char, PATH_MAX> library{};
  std::array<char, 64> run_entry{};  // "PRIVBOX_RUN=..."; empty if nothing was asked
};

const Request& request();

inline bool sets(const char* entry, std::string_view name) {
  return std::strncmp(entry, name.data(), name.size()) == 0 && entry[name.size()] == '=';
}

// From now on, boxes the threads that make many system calls.
void watch_system_calls(bool only_for_gain);

// For `privbox profile`.
void start_sampling();

}  // namespace privbox::preload
