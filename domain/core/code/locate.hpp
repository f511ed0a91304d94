// SPDX-License-Identifier: MIT
// Tells instructions from tables among the code. That bytes decode proves nothing: a function must
// lead to them, or at least hold them while no code takes their address.
#pragma once

#include <algorithm>

#include "functions.hpp"

namespace privbox::monitor {

// Visits each byte that `announces` a 32-bit displacement, and where the next four would lead.
template <class Announces, class Visit>
void for_each_displacement(const Code& code, Announces announces, Visit visit) {
  for (u64 at = 0; at + 5 <= code.span.size(); ++at) {
    if (!announces(code.bytes[at])) continue;
    visit(code.span.start + at,
          code.span.start + at + 5 + peek<i32>(address_of(code.bytes + at + 1)));
  }
}

inline bool is_referred_to(const Code& code, const Functions& functions, Range place) {
  constexpr u64 kLongestImmediate = 4;  // which may follow the displacement
  bool found = false;
  const auto check = [&](u64 site, u64 target) {
    if (found || !Range{place.start - kLongestImmediate, place.end}.contains(target)) return;
    // What cannot be decoded counts.
    Instruction instruction;
    found = !instruction.sweep(code, functions.around(site).start, site) ||
            place.contains(instruction.relative_operand());
  };
  for_each_displacement(
      code, [](u8 modrm) { return (modrm & 0xc7) == 0x05; }, check);
  return found;
}

// For code without unwind tables: from the last place before `address` that is called.
inline Range called_before(const Code& code, u64 address) {
  constexpr u64 kLongestFunction = u64{1} << 20;
  u64 start = 0;
  for_each_displacement(
      code, [](u8 opcode) { return opcode == 0xe8; },
      [&](u64, u64 target) {
        if (address - target < kLongestFunction) start = std::max(start, target);
      });
  return code.span.contains(start) ? Range{start, address + 1} : Range{};
}

// For code that nothing calls directly: from the XSAVE that an XRSTOR undoes.
inline Range saved_before(const Code& code, u64 address) {
  constexpr u64 kReach = 128;
  const u64 at = address - code.span.start;
  const u8* restore = code.bytes + at;
  if (at + 3 > code.span.size() || restore[0] != 0x0f || restore[1] != 0xae) return {};
  const u8 save[] = {0x0f, 0xae, static_cast<u8>(restore[2] & ~0x08)};
  for (u64 back = sizeof save; back <= std::min(at, kReach); ++back) {
    if (std::memcmp(restore - back, save, sizeof save) == 0) return {address - back, address + 1};
  }
  return {};
}

// Where the instruction starts that holds `address`, or 0 if that may be data.
inline u64 locate_instruction(const Code& code, const Functions& functions, u64 address) {
  Range function = functions.around(address);
  const bool described = code.span.contains(function.start);
  if (!described) function = saved_before(code, address);
  if (function.empty()) function = called_before(code, address);
  if (function.empty()) return 0;
  function.end = std::min(function.end, code.span.end);
  Range last;  // of the instructions that start no later
  bool has_data = false;
  follow_flow(code, function, function.start, [&](const Instruction& instruction) {
    const u64 operand = instruction.relative_operand();
    has_data = has_data || (operand != function.start && function.contains(operand));
    if (instruction.span.start <= address && instruction.span.start > last.start)
      last = instruction.span;
  });
  if (has_data || last.start == 0) return 0;
  if (last.contains(address)) return last.start;
  // A case of a switch, or a landing pad.
  Instruction instruction;
  const bool is_code = described && instruction.sweep(code, last.end, address) &&
                       !is_referred_to(code, functions, {last.end, function.end});
  return is_code ? instruction.span.start : 0;
}

}  // namespace privbox::monitor
