// SPDX-License-Identifier: MIT
// The C++ privcalls of the vault under test.
#pragma once

#include <array>
#include <privbox/vault.hpp>

struct Pair {
  long first;
  long second;
};

// None of this is a pointer or a bool.
struct Record {
  enum class Kind : short { plain } kind;
  unsigned short low : 4, high : 12;
  char name[4092];
  std::array<Pair, 2> pairs;
  union {
    long whole;
    int halves[2];
  };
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
inline constexpr Call<108, long(Record)> add_up;
inline constexpr Call<109, unsigned()> grow_in_thread;
inline constexpr Call<110, bool(bool)> waits_until_its_deadline;
inline constexpr Call<PRIVCALL_LIMIT - 1, bool()> last_number;
