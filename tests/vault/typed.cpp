// SPDX-License-Identifier: MIT
#include "typed.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <numeric>
#include <privbox/privcall.hpp>
#include <stdexcept>

#include "workloads.hpp"

PRIVCALL_BIND(negate, [](int value) { return -value; });
PRIVCALL_BIND(choose, [](float left, double right, bool first) { return first ? left : right; });
PRIVCALL_BIND(swap_pair, [](Pair pair) { return Pair{pair.second, pair.first}; });
PRIVCALL_BIND(sum, [](std::span<const int> items) {
  return std::reduce(items.begin(), items.end(), 0L);
});
PRIVCALL_BIND(fill_first_half, [](std::span<char> text, char letter) {
  std::fill_n(text.begin(), text.size() / 2, letter);
});
PRIVCALL_BIND(throw_secret, [] { throw std::runtime_error("hunter2"); });
PRIVCALL_BIND(run_workload, [](unsigned index, std::span<char> out) {
  return workloads().at(index).run().copy(out.data(), out.size());
});
PRIVCALL_BIND(add_up, [](const Record& record) { return record.pairs[1].second + record.whole; });

// Fills the thread's cache in malloc too, which only the thread's end gives back.
PRIVCALL_BIND(grow_in_thread, [] {
  static thread_local std::vector<std::string> blocks;
  static thread_local unsigned calls;
  std::vector<std::string> cached;
  for (std::size_t size = 16; size < 1024; size += 2) cached.emplace_back(size, 'x');
  blocks.emplace_back(1 << 20, 'x');
  return ++calls * 100 + blocks.size();
});

template <class Clock>
bool waits_for_a_held_lock() {
  std::timed_mutex lock;
  const std::lock_guard held(lock);
  const auto deadline = Clock::now() + std::chrono::milliseconds(50);
  const auto is_recent = [](auto time) { return time.time_since_epoch() > std::chrono::hours(1); };
  return is_recent(deadline) && !lock.try_lock_until(deadline) && Clock::now() >= deadline;
}

PRIVCALL_BIND(waits_until_its_deadline, [](bool steady) {
  return steady ? waits_for_a_held_lock<std::chrono::steady_clock>()
                : waits_for_a_held_lock<std::chrono::system_clock>();
});
PRIVCALL_BIND(last_number, [] { return true; });
