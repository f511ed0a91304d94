// SPDX-License-Identifier: MIT
// How long replies may be held. A thread that computes or blocks between its calls gains nothing
// by holding, and its clients wait. Times are in ticks of the time stamp counter.
#pragma once

#include <algorithm>

#include "../base/types.hpp"

namespace privbox::batch::core {

class Pacing {
 public:
  // About a millisecond.
  static constexpr base::u64 kOverdue = 2'500'000;

  void begin_group(base::u64 now) {
    since_ = now;
    writes_ = 0;
  }

  void count_write() { ++writes_; }

  // Whether the group has to go now. That counts against the thread, unless it was busy writing.
  bool is_due(base::u64 now) {
    const base::u64 age = now - since_;
    if (age < kOverdue) return false;
    was_slow_ = writes_ < kWritesOfBusyThread || age >= 2 * kOverdue;
    if (was_slow_) debt_ += kDebtForDelay;
    return true;
  }

  void begin_turn() {
    debt_ -= std::min<base::u32>(debt_, 1);
    was_slow_ = false;
  }

  // Not in the rest of a slow turn. After a few in a row, only one turn in sixteen holds.
  bool may_hold() const { return !was_slow_ && debt_ < kMostDebt; }

 private:
  static constexpr base::u32 kWritesOfBusyThread = 8;
  static constexpr base::u32 kDebtForDelay = 16;
  static constexpr base::u32 kMostDebt = 64;

  base::u64 since_ = 0;
  base::u32 writes_ = 0;
  base::u32 debt_ = 0;
  bool was_slow_ = false;
};

}  // namespace privbox::batch::core
