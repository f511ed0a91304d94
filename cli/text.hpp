// SPDX-License-Identifier: MIT
#pragma once

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>

namespace privbox::cli {

inline std::string hex(uint64_t value) { return (std::ostringstream() << std::hex << value).str(); }

// Names come from other people's files, and must not steer the terminal.
inline std::string printable(std::string text) {
  for (char& letter : text) {
    if (static_cast<unsigned char>(letter) < ' ' || letter == '\x7f') letter = '?';
  }
  return text;
}

inline std::string decimal(double value, int places) {
  return (std::ostringstream() << std::fixed << std::setprecision(places) << value).str();
}

// A ratio of 1.05 is "+5.0%".
inline std::string gain(double ratio) {
  return (ratio >= 1 ? "+" : "") + decimal(100 * (ratio - 1), 1) + "%";
}

inline std::string counted(uint64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

}  // namespace privbox::cli
