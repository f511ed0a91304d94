// SPDX-License-Identifier: MIT
// Options of the form --name=value, as Google Benchmark has them.
#pragma once

#include <charconv>
#include <string_view>

namespace bench {

// False for another option, and for a value that is not a positive number.
inline bool parse_count(std::string_view argument, std::string_view option, int& value) {
  if (!argument.starts_with(option)) return false;
  const auto [end, error] =
      std::from_chars(argument.begin() + option.size(), argument.end(), value);
  return error == std::errc() && end == argument.end() && value > 0;
}

}  // namespace bench
