// SPDX-License-Identifier: MIT
// Making a domain and destroying one, which involves every part of the monitor.
#pragma once

#include <ctime>
#include <new>

#include "../rules/paths.hpp"

namespace privbox::monitor {

// Has a bit that no parent has, if one of them is no signal that a domain can own.
inline u64 signals_of(const Options& options) {
  u64 set = 0;
  for (const int number : options.owned_signals) {
    if (number != 0) set |= signal_bit(number > 0 && number < kSignals ? number : SIGKILL);
  }
  return set;
}

// A child has nothing that its parent lacks.
inline i64 check_options(const Domain& parent, const Options& options, Error& error) {
  constexpr u64 kSmallest = u64{64} << 10;
  constexpr u64 kLargest = u64{1} << 44;
  if (std::min(options.heap_size, options.stack_size) < kSmallest ||
      std::max(options.heap_size, options.stack_size) > kLargest) {
    return fail(error, Cause::invalid, "heap_size and stack_size go from 64 KiB to 16 TiB");
  }
  if (options.folder != nullptr && options.parent_files) {
    return fail(error, Cause::invalid, "give a domain a folder or its parent's files, not both");
  }
  if ((signals_of(options) & ~parent.ownable) != 0) {
    return fail(error, Cause::invalid,
                "owned_signals takes signals that the parent may own, and no faults");
  }
  if ((options.network && !parent.network) ||
      (options.standard_streams && !parent.standard_streams)) {
    return fail(error, Cause::invalid, "a domain cannot give its child what it lacks itself");
  }
  return 0;
}

// `options.folder` is the monitor's copy. Returns the id.
inline i64 create_domain(Monitor& monitor, Domain& parent, const Options& options, Error& error) {
  if (check_options(parent, options, error) != 0) return -1;
  Files files = options.parent_files ? parent.files : Files::none;
  Descriptor folder;
  if (options.folder != nullptr || files == Files::folder) {
    files = Files::folder;
    const char* path = options.folder != nullptr ? options.folder : "/";
    folder.reset(open_for(monitor.descriptors, monitor.mapped_files, parent, AT_FDCWD, path,
                          O_PATH | O_DIRECTORY));
    if (folder.get() < 0) {
      return fail(error, Cause::not_found, "cannot open the folder (",
                  strerrordesc_np(-folder.get()), "): ", path);
    }
  }

  const Locked locked(monitor.lock);
  if (parent.dead) return fail(error, Cause::ended, "the parent has ended");
  const int key = monitor.domains.take_key(error);
  if (key < 0) return -1;
  const u64 heap_size = round_up(options.heap_size, kPage);
  const u64 tails = monitor.regions.map_fixed(key, kMaxThreads * sizeof(Tail));
  const u64 home = monitor.regions.map_fixed(key, kHomeSize + heap_size, kPage);
  if (tails == 0 || home == 0) {
    monitor.domains.release_key(key);
    return fail(error, Cause::out_of_memory, "there is no room for the domain's heap");
  }
  Domain& domain = monitor.domains.at(key);
  domain.key = key;
  domain.parent = &parent;
  domain.granted = 0;
  domain.network = options.network;
  domain.standard_streams = options.standard_streams;
  domain.files = files;
  domain.ownable = signals_of(options);
  domain.deferred.set = 0;
  domain.folder =
      static_cast<int>(monitor.descriptors.adopt(domain, folder.release(), Descriptors::kFolder));
  domain.home = home;
  domain.heap_size = heap_size;
  domain.stack_size = round_up(options.stack_size, kPage);
  domain.tails = pointer_to<Tail>(tails);
  domain.filter_count = 0;
  domain.callback_count = 0;
  std::fill_n(domain.actions, kSignals, Action{});
  std::fill_n(domain.seats, monitor.threads.count(), Seat{});
  monitor.threads.for_each([key](Thread& thread) { thread.alternate[key] = {}; });
  auto* facts = new (pointer_to<void>(home)) Home{};
  facts->heap_size = heap_size;
  facts->tls_image = anchor.tls_image;
  facts->tls_size = anchor.tls_size;
  system_call(SYS_getrandom, facts->random, sizeof facts->random, 0);
  domain.canary = facts->random[0] & ~u64{0xff};
  monitor.domains.open(domain);
  return static_cast<i64>(domain.id);
}

// Waiting is no reason to keep others waiting in settle().
inline void doze(Interceptor& interceptor, Thread& thread) {
  const timespec moment{0, 200000};
  interceptor.intercept(thread);
  system_call(SYS_nanosleep, &moment, 0);
}

// Returns when every thread that runs in the domain has its new rights and filters.
inline void settle(Threads& threads, Interceptor& interceptor, Thread& caller,
                   const Domain& domain) {
  const u64 edition = interceptor.new_edition();
  for (bool late = true; late;) {
    late = false;
    threads.for_each([&](const Thread& thread) {
      const bool in_host = (thread.view->rights & no_access(0)) == 0;
      if (&thread == &caller || (thread.inside & domain.family) == 0) return;
      if (in_host || thread.armed >= edition) return;
      late = true;
      kick(thread.tid);
    });
    if (late) doze(interceptor, caller);
  }
}

inline i64 destroy_domain(Monitor& monitor, Thread& caller, Domain& domain, u64 id) {
  const bool from_within = (caller.inside & domain.family) != 0;
  for (u32 busy = monitor.domains.end_family(domain, id); busy != 0 && !from_within;) {
    const u32 family = std::exchange(busy, 0);
    monitor.threads.for_each([&](const Thread& thread) { busy |= thread.inside & family; });
    if (busy == 0) break;
    doze(monitor.interceptor, caller);
    busy = monitor.domains.end_family(domain, id);
  }
  if (from_within) return -EBUSY;
  const Locked locked(monitor.lock);
  if (domain.id != id) return 0;
  const u32 family = domain.family;
  monitor.dispositions.take_back(family);
  for (int key = 1; key < kKeys; ++key) {
    if ((family >> key & 1) != 0) monitor.descriptors.close_all(key);
  }
  // Children first, so that no parent is missing from a chain.
  for (u32 left = family; left != 0;) {
    for (int key = 1; key < kKeys; ++key) {
      const Domain& member = monitor.domains.at(key);
      if ((left >> key & 1) == 0 || (member.id != 0 && member.family != 1U << key)) continue;
      monitor.domains.release_key(key);
      left &= ~(1U << key);
    }
  }
  return 0;
}

}  // namespace privbox::monitor
