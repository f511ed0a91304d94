// SPDX-License-Identifier: MIT
// Mode `auto`: what a process may spend in the runtime, on side exits and on translating. The purse
// is filled by what the box gains and by a small share of the time that passes. Once it is empty,
// threads leave at their next side exit, and none enters until it is full again.
#pragma once

#include "../../../base/prices.hpp"
#include "clock.hpp"

namespace privbox::jit {

// All zeroes, as the child of a fork finds it, is an empty one. Threads use it without the lock; a
// lost update costs only speed.
class Purse {
 public:
  // A program that calls a tagged function has asked for a box, and starts with a full purse.
  bool admits(bool is_asked_for, const Prices& prices) {
    if (is_asked_for && !was_asked_for_) {
      was_asked_for_ = true;
      balance_ = full(prices);
    }
    if (!is_open_) pay(0, prices);
    return is_open_;
  }

  bool is_open() const { return is_open_; }

  // The first translations of a program that has asked for a box.
  bool translates_for_free() const { return was_asked_for_ && translated_ < kFreeBytes; }

  void pay_for_code(u64 bytes, const Prices& prices) {
    if (!translates_for_free()) pay(prices.translation_ns(static_cast<i64>(bytes)), prices);
    translated_ += bytes;
  }

  // A negative amount is a gain.
  void pay(i64 ns, const Prices& prices) {
    const i64 now = nanoseconds(CLOCK_MONOTONIC_COARSE);
    const i64 earned = std::min(now - paid_at_.exchange(now), kLongestGap) / kTimeOverShare;
    const i64 balance = std::min(balance_ + earned - ns, full(prices));
    balance_ = balance;
    if (balance < 0 || balance == full(prices)) is_open_ = balance >= 0;
  }

 private:
  static constexpr i64 kTimeOverShare = 32;
  // Of a longer time between two visits, the process has probably slept the rest.
  static constexpr i64 kLongestGap = 10'000'000;
  static constexpr u64 kFreeBytes = 16 << 20;

  // About the longest that a thread translates before its own work goes on.
  static i64 full(const Prices& prices) {
    return std::max<i64>(3'000'000, 512 * prices.side_exit_ns());
  }

  std::atomic<i64> balance_;
  std::atomic<i64> paid_at_;
  std::atomic<u64> translated_;
  std::atomic<bool> is_open_;
  std::atomic<bool> was_asked_for_;
};

}  // namespace privbox::jit
