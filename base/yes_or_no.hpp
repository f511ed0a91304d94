// SPDX-License-Identifier: MIT
// The spellings of a setting that is on or off.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

namespace privbox::base {

inline constexpr const char* kYesOrNoRemedy = "Use 1, yes, true or on; or 0, no, false or off.";

// In either case, whatever the locale. Empty if the text is neither, which the caller must refuse.
constexpr std::optional<bool> yes_or_no(std::string_view text) {
  const auto is = [text](std::string_view word) {
    return std::ranges::equal(text, word, {}, [](char letter) -> char {
      return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    });
  };
  if (is("1") || is("yes") || is("true") || is("on")) return true;
  if (is("0") || is("no") || is("false") || is("off")) return false;
  return std::nullopt;
}

}  // namespace privbox::base
