// SPDX-License-Identifier: MIT
// The C++ privcalls of the vault under test.
#pragma once

#include <privbox/vault.hpp>

struct Pair {
  long first;
  long second;
};

using privbox::vault::Call;

inline constexpr Call<100, int(int)> negate;
inline constexpr Call<101, double(float, double, bool)> choose;
inline constexpr Call<102, Pair(Pair)> swap_pair;
inline constexpr Call<103, long(std::span<const int>)> sum;
inline constexpr Call<104, void(std::span<char>, char)> fill_first_half;
inline constexpr Call<105, void()> throw_secret;
inline constexpr Call<106, unsigned(unsigned, std::span<char>)> run_workload;
inline constexpr Call<107, void()> never_bound;
inline constexpr Call<PRIVCALL_LIMIT - 1, bool()> last_number;
