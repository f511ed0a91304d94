// SPDX-License-Identifier: MIT
// The targets that are worth trying before an indirect branch goes through the table.
#pragma once

#include "../discover/code_source.hpp"
#include "../discover/profile.hpp"

namespace privbox::jit {

struct Guesses {
  std::array<u64, 4> likeliest{};
  u32 count = 0;
  bool complete = false;  // no other target has been seen to be hot

  std::span<const u64> targets() const { return std::span(likeliest).first(count); }
  bool is_last(u64 target) const { return complete && target == likeliest[count - 1]; }
};

inline Guesses guess_cases(std::span<const u64> cases, const Profile& profile) {
  Guesses guesses;
  for (const u64 target : cases) {
    if (!profile.heat_of(target).is_hot() || std::ranges::count(guesses.targets(), target) != 0) {
      continue;
    }
    if (guesses.count == guesses.likeliest.size()) return {};
    u32 place = guesses.count++;
    for (; place != 0 &&
           profile.heat_of(guesses.likeliest[place - 1]).is_rarer(profile.heat_of(target), 1);
         --place) {
      guesses.likeliest[place] = guesses.likeliest[place - 1];
    }
    guesses.likeliest[place] = target;
  }
  guesses.complete = guesses.count != 0;
  return guesses;
}

// A guess destroys the flags, so the only jumps that get one are switches and tail calls by a slot.
inline Guesses guess(const Instruction& branch, Heat heat, const Profile& profile,
                     CodeSource& source) {
  if (!branch.is_call() && branch.target == 0) {
    return guess_cases(profile.cases_of(branch.pc), profile);
  }
  const u64 target = branch.is_call() ? profile.last_target(branch.pc) : branch.target;
  if (profile.heat_of(target).is_rarer(heat, 3) || !source.may_link(branch.pc, target)) return {};
  return {{target}, 1, !branch.is_call()};
}

}  // namespace privbox::jit
