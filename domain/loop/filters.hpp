// SPDX-License-Identifier: MIT
// Takes a system call through the filters, from the caller's own up to the host's, and then to the
// rules. Each filter runs on the calling thread, in the domain that installed it.
#pragma once

#include "../rules/table.hpp"
#include "../core/domains.hpp"

namespace privbox::monitor {

// A call, and the filter that it is to meet next.
struct Filtering {
  Call& call;
  Domain* domain;
  u32 index;
};

inline i64 run_filter(Filtering next, const Filter& filter) {
  Domain& installer = *next.domain->parent;
  Frame frame(installer, installer.id);
  frame.filtering = &next;
  narrow_descriptors(next.call);
  CallPacket packet = next.call;
  run_in(next.call.thread, frame, filter.entry, &packet, sizeof packet, filter.object);
  return frame.end == Frame::End::returned && frame.value != kRestart ? frame.value : -EPERM;
}

inline i64 pass_on(Filtering next) {
  for (; !next.domain->is_host(); next.domain = next.domain->parent, next.index = 0) {
    while (next.index < next.domain->filter_count) {
      const Filter& filter = next.domain->filters[next.index++];
      if (filter.number == next.call.number || filter.number == kAnyCall) {
        return run_filter(next, filter);
      }
    }
    if (!PRIVBOX_DOMAIN_PROTECTS(nesting)) break;
  }
  return apply_rules(next.call);
}

inline i64 add_filter(const Domain& parent, u64 id, const Filter& filter, Error& error) {
  const Locked locked(big_lock());
  Domain* domain = find_child(parent, id);
  if (domain == nullptr) return fail(error, Cause::invalid, "only a domain's maker can filter it");
  if (filter.number < kAnyCall || filter.number >= kCalls || filter.number == SYS_rt_sigreturn) {
    return fail(error, Cause::invalid, "that is no system call that a filter can have");
  }
  if (domain->filter_count == kMaxFilters) {
    return fail(error, Cause::out_of_memory, "a domain can have 128 filters");
  }
  domain->filters[domain->filter_count] = filter;
  ++domain->filter_count;
  update_passing_calls();
  return 0;
}

// What a filter can ask. `own` is its domain, and `filtering` its call.

inline i64 proceed(Thread& thread, const Domain& own, const Filtering& filtering, u64 address) {
  Call call = filtering.call;
  if (!copy_in(thread, own, static_cast<CallPacket*>(&call), address, sizeof(CallPacket))) {
    return -EFAULT;
  }
  if (call.frame.end != Frame::End::running || call.domain().dead) return -EPERM;
  if (word(call.number) >= kCalls || call.number == SYS_rt_sigreturn) return -ENOSYS;
  // What the rest of the way freezes is gone afterwards, so a filter can go on asking.
  const u64 frozen = thread.frozen;
  const i64 result = pass_on({call, filtering.domain, filtering.index});
  call.floor = frozen;
  call.thaw();
  return result;
}

inline i64 freeze_for_filter(Thread& thread, const Domain& own, Call& call, const Request& asked) {
  const i64 frozen = asked.d != 0 ? call.freeze_text(asked.a, std::min(asked.c, kMaxPath))
                                  : call.freeze(asked.a, asked.c);
  if (frozen < 0) return frozen;
  const char* data = pointer_to<char>(frozen);
  if (!copy_out(thread, own, asked.b, data, asked.d != 0 ? std::strlen(data) + 1 : asked.c)) {
    return -EFAULT;
  }
  return PRIVBOX_DOMAIN_PROTECTS(freeze) ? frozen : static_cast<i64>(asked.a);
}

inline i64 stage_for_filter(Thread& thread, const Domain& own, Call& call, const Request& asked) {
  char* room = call.make_room(asked.b);
  if (room == nullptr) return -E2BIG;
  return copy_in(thread, own, room, asked.a, asked.b) ? static_cast<i64>(word(room)) : -EFAULT;
}

}  // namespace privbox::monitor
