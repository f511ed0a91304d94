// SPDX-License-Identifier: MIT
// What `explain` and `profile` could not see of a run, so that they do not take it for nothing.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "../base/roll.hpp"
#include "scratch_file.hpp"

namespace privbox::cli {

// Make it before the command starts, and ask it after the command has ended.
class BlindSpots {
 public:
  // These give a sentence for each, on a line of its own. `program` is the command's own.
  [[nodiscard]] std::string unseen_programs(const std::string& program,
                                            bool boxes_everything) const;
  [[nodiscard]] std::string missing_reports(const std::set<uint64_t>& reported) const;

 private:
  [[nodiscard]] std::set<std::string> records(base::RollKind kind) const;

  ScratchFile roll_{base::kRollVariable};
};

}  // namespace privbox::cli
