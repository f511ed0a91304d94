// SPDX-License-Identifier: MIT
// Mode `auto`: each thread keeps an account for each tagged function, of the crossings that the box
// saves it and of what the sandbox costs. A function in deficit runs natively for a while.
#pragma once

#include <algorithm>
#include <span>

#include "../../../base/prices.hpp"
#include "../../common/context.hpp"
#include "clock.hpp"

namespace privbox::jit {

// A seccomp filter must allow getpid at start-up already, and may forbid getppid.
inline Prices measure_prices() {
  return Prices::on(HostProbe{.null_call = SYS_getpid, .clock_ns = nanoseconds}.measure());
}

struct Account {
  u64 site = 0;  // the code that enters the box for this function
  u64 saved = 0;
  u64 spent = 0;
  u64 rests = 0;
  i64 balance = 0;
  i64 rests_until = 0;
};

enum class Verdict : u8 { gains, loses, rests };

class Ledger {
 public:
  std::span<const Account> accounts() const { return std::span(accounts_).first(used_); }

  // With `site` 0 the account stays the same.
  bool admits(u64 site, const Prices& prices) {
    settle(prices);
    if (site != 0) select(site);
    Account& account = accounts_[current_];
    if (account.rests_until != 0 && nanoseconds(CLOCK_MONOTONIC_COARSE) < account.rests_until) {
      return false;
    }
    account.rests_until = 0;
    book(0, prices.entry_ns());
    return !must_rest(prices);
  }

  // On what has run since the last entry or verdict.
  Verdict judge(const Prices& prices) {
    const bool gained = settle(prices);
    if (must_rest(prices)) return Verdict::rests;
    return gained ? Verdict::gains : Verdict::loses;
  }

  // What has been gained beyond the credit that an account may keep.
  i64 take_surplus() { return std::exchange(surplus_, 0); }

  // For a reason that the account does not show.
  void note_rest() { ++accounts_[current_].rests; }

  // The child of a fork is still in the functions that its parent was in.
  void clear() {
    for (Account& account : accounts_) account = {account.site};
    surplus_ = 0;
  }

  void give_ticks(u32 ticks) { ticks_given_ = context.ticks_left = ticks; }

 private:
  static constexpr i64 kRest = 250'000'000;
  static constexpr i64 kMaxDebt = 50'000;
  static constexpr i64 kFreeEntries = 64;
  static constexpr i64 kCreditOverDebt = 32;

  // The functions that find no room share the last account.
  void select(u64 site) {
    current_ = std::ranges::find(accounts(), site, &Account::site) - accounts().begin();
    if (current_ == accounts_.size()) {
      --current_;
    } else if (current_ == used_) {
      accounts_[used_++].site = site;
    }
  }

  bool settle(const Prices& prices) {
    const u32 ticks = std::exchange(ticks_given_, context.ticks_left) - context.ticks_left;
    const i64 saved = std::exchange(context.recent_calls, 0) * prices.saving_ns();
    book(saved, Prices::ticks_ns(ticks));
    return saved >= Prices::ticks_ns(ticks);
  }

  void book(i64 saved, i64 spent) {
    Account& account = accounts_[current_];
    account.saved += saved;
    account.spent += spent;
    account.balance += saved - spent;
  }

  bool must_rest(const Prices& prices) {
    Account& account = accounts_[current_];
    const i64 max_debt = std::max(kMaxDebt, kFreeEntries * prices.entry_ns());
    const i64 surplus = std::max<i64>(account.balance - kCreditOverDebt * max_debt, 0);
    account.balance -= surplus;
    surplus_ += surplus;
    if (account.balance >= -max_debt) return false;
    ++account.rests;
    account.balance = 0;
    account.rests_until = nanoseconds(CLOCK_MONOTONIC_COARSE) + kRest;
    return true;
  }

  std::array<Account, 16> accounts_{};
  i64 surplus_ = 0;
  u32 used_ = 0;
  u32 current_ = 0;
  u32 ticks_given_ = 0;
};

}  // namespace privbox::jit
