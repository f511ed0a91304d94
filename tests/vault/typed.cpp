// SPDX-License-Identifier: MIT
#include "typed.hpp"

#include <algorithm>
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
PRIVCALL_BIND(last_number, [] { return true; });
