// SPDX-License-Identifier: MIT
// Takes a system call through the filters, from the caller's own up to the host's, and then to the
// rules. Each filter runs on the calling thread, in the domain that installed it.
#pragma once

#include "../rules/table.hpp"
#include "run.hpp"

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
  run_in(next.call.monitor, next.call.thread, frame, filter.entry, &packet, sizeof packet,
         filter.object);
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
  }
  return apply_rules(next.call);
}

inline i64 add_filter(Monitor& monitor, const Domain& parent, u64 id, const Filter& filter,
                      Error& error) {
  const Locked locked(monitor.lock);
  Domain* domain = monitor.domains.find_child(parent, id);
  if (domain == nullptr) return fail(error, Cause::invalid, "only a domain's maker can filter it");
  if (filter.number < kAnyCall || filter.number >= kCalls || filter.number == SYS_rt_sigreturn) {
    return fail(error, Cause::invalid, "that is no system call that a filter can have");
  }
  if (domain->filter_count == kMaxFilters) {
    return fail(error, Cause::out_of_memory, "a domain can have 128 filters");
  }
  domain->filters[domain->filter_count] = filter;
  ++domain->filter_count;
  update_passing_calls(monitor.interceptor, monitor.domains);
  return 0;
}

// `own` is the filter's domain, and `filtering` its call.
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

}  // namespace privbox::monitor
