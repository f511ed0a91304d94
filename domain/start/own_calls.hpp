// SPDX-License-Identifier: MIT
// Hooks the SYSCALL instructions that the host has outside glibc, or names one that it cannot.
// Seccomp would bind the host's children too, and Syscall User Dispatch reaches no new thread.
#pragma once

#include <optional>

#include "hooks.hpp"

namespace privbox::monitor {

inline constexpr char kOwnCallRemedy[] =
    " makes a system call that the monitor must see and cannot hook. Make it with syscall()";

class OwnCalls {
 public:
  // `code` is in place, and under key 0.
  OwnCalls(Regions& regions, const Code& code) : regions_(regions), code_(code) {}

  // Needs the lock. Returns 0, or the address of a call that is left open. `describe()` gives the
  // code's Functions.
  template <class Describe>
  u64 hook_all(Range part, Describe describe) {
    std::optional<Functions> functions;
    const u64 end = std::min(part.end, code_.span.end) - code_.span.start;
    const auto is_candidate = [this](const u8* call) {
      const u64 site = address_of(call);
      return !is_ours(site) &&
             (may_be_call(code_, site) || judge_moves(code_, site) != Likeness::none);
    };
    for (u64 at = part.start - code_.span.start;
         (at = find_opcode(code_.bytes, end, at, 5, 5, 2, is_candidate)) < end; at += 2) {
      if (!functions) functions.emplace(describe());
      if (!secure(code_.span.start + at, *functions)) return code_.span.start + at;
    }
    return 0;
  }

 private:
  // A NOP that has 32 bits to say something with.
  struct [[gnu::packed]] Mark {
    u8 opcode[3] = {0x0f, 0x1f, 0x80};
    u32 value;

    bool is_at(const void* place) const { return std::memcmp(place, this, sizeof *this) == 0; }
  };

  // Privbox's own calls know of domains.
  bool is_ours(u64 site) const {
    return is_between(site, label::start, label::end) ||
           (code_.span.contains(site + 2, sizeof(Mark)) &&
            Mark{.value = kOwnCallMark}.is_at(pointer_to<void>(site + 2)));
  }

  // The host may make the same code executable again.
  bool has_hook(u64 site) const {
    const u64 first = site - std::min(CallFlow::kLongestLead, site - code_.span.start);
    for (u64 at = first; at + kJumpSize <= site; ++at) {
      u8 head[sizeof(Mark)];
      if (peek<u8>(at) == kJumpOpcode &&
          read_memory(head, at + kJumpSize + peek<i32>(at + 1), sizeof head) &&
          Mark{.value = static_cast<u32>(site)}.is_at(head)) {
        return true;
      }
    }
    return false;
  }

  bool is_harmless(u64 site, Range function) {
    function.end = std::min(function.end, code_.span.end);
    if (!flow_ || flow_->function().start != function.start || !flow_->function().contains(site)) {
      flow_.emplace(code_, function);
    }
    return flow_->is_harmless(site);
  }

  // False if the bytes are a call that needs a hook and has none. The cheap questions come first.
  bool secure(u64 site, const Functions& functions) {
    const Range function = functions.around(site);
    const bool described = code_.span.contains(function.start);
    Instruction call;
    if (described && call.sweep(code_, function.start, site) &&
        (call.mnemonic != ZYDIS_MNEMONIC_SYSCALL || call.span.end != site + 2 ||
         is_harmless(site, function))) {
      return true;
    }
    const Likeness likeness = judge_moves(code_, site);
    if ((!call.span.contains(site) && likeness == Likeness::none) || has_hook(site)) return true;
    // A table must not be rewritten.
    const u64 located = locate_instruction(code_, functions, site);
    if (located == 0) return likeness != Likeness::strong;
    if (!call.decode(code_, located) || call.mnemonic != ZYDIS_MNEMONIC_SYSCALL) return true;
    if (is_harmless(located, described ? function : called_before(code_, site))) return true;
    const Range room = flow_->room_before(located);
    return !room.empty() && regions_.have_room() && hook(room, call.span);
  }

  // The stub runs all from the room up to the call, and then the hook if the number wants it.
  bool hook(Range room, Range call) {
    const auto write = [&](Stub& out) {
      const Mark mark{.value = static_cast<u32>(call.end - 2)};
      out.bytes(&mark, sizeof mark);
      Instruction each;
      for (u64 at = room.start; at < call.start && each.decode(code_, at); at = each.span.end) {
        u8* copy = out.bytes(pointer_to<u8>(at), each.length);
        const u64 operand = each.relative_operand();
        if (operand != 0) out.relative(copy + each.raw.disp.offset, operand);
      }
      select_by_number(out);
      finish_hook(out, call, label::own_call_hook);
    };
    return divert(regions_, room, 0, write);
  }

  Regions& regions_;
  Code code_;
  std::optional<CallFlow> flow_;  // of the last function, from before any hook changed it
};

// Needs the lock. For code that is in place, of a loaded object or of none.
inline u64 hook_own_calls(Regions& regions, Range part) {
  const link_map* object = object_at(part.start);
  if (object == object_at(anchor.restorer) || object == object_at(_r_debug.r_brk)) return 0;
  const HostSegment segment(part.start);
  const bool is_code = (segment.flags & PF_X) != 0;
  return OwnCalls(regions, is_code ? segment.code() : Code{part, pointer_to<u8>(part.start)})
      .hook_all(part, [&] { return Functions(segment); });
}

// Needs the lock. For code that is being loaded from this offset of a file.
inline u64 hook_own_calls(Regions& regions, Range part, int file, u64 offset) {
  return OwnCalls(regions, {part, pointer_to<u8>(part.start)}).hook_all(part, [&] {
    return Functions(file, offset, part.start);
  });
}

}  // namespace privbox::monitor
