// SPDX-License-Identifier: MIT
// The life of a domain and of shared memory: keys, rights and seats.
#pragma once

#include <sys/time.h>

#include <ctime>

#include "../protocol/home.hpp"
#include "../rules/paths.hpp"
#include "regions.hpp"
#include "threads.hpp"

namespace privbox::monitor {

// A handle is a key, and a serial number that no later holder of the key has.
inline u64 make_id(int key) { return ++the().serial * kKeys + key; }
inline int key_of(u64 id) { return static_cast<int>(id % kKeys); }

inline Domain* find_child(const Domain& parent, u64 id) {
  Domain& domain = the().domains[key_of(id)];
  return id != 0 && domain.id == id && domain.parent == &parent ? &domain : nullptr;
}

// Needs the lock. A thread that still runs with rights to a key keeps it from being reused.
inline int take_key(Error& error) {
  u32 usable = the().spare_keys & ~the().lost_keys;
  for_each_thread([&](const Thread& thread) {
    const u32 rights = thread.view->rights;
    for (int key = 1; key < kKeys && (rights & no_access(0)) != 0; ++key) {
      if ((rights & no_access(key)) == 0) usable &= ~(1U << key);
    }
  });
  const i64 key = usable != 0 ? __builtin_ctz(usable) : system_call(SYS_pkey_alloc, 0, 0);
  if (key < 0) {
    return static_cast<int>(fail(error, Cause::out_of_keys,
                                 "no protection key is left: a process has 12 for its domains and "
                                 "their shared memory. Destroy one of them first"));
  }
  the().spare_keys &= ~(1U << key);
  return static_cast<int>(key);
}

// Needs the lock. A domain has the keys of its descendants, and what they own.
inline void update_rights() {
  u32 families[kKeys] = {};
  for (int key = 1; key < kKeys; ++key) {
    const Domain* owner = the().shares[key].owner;
    if (the().domains[key].id != 0) owner = &the().domains[key];
    for (; owner != nullptr; owner = owner->parent) families[owner->key] |= 1U << key;
  }
  for (int key = 1; key < kKeys; ++key) {
    Domain& domain = the().domains[key];
    if (domain.id == 0) continue;
    u32 cleared = domain.granted | no_access(the().public_key);
    for (int other = 1; other < kKeys; ++other) {
      if ((families[key] >> other & 1) != 0) cleared |= both_bits(other);
    }
    domain.family = families[key];
    domain.rights = ~cleared;
  }
}

// Needs the lock.
inline void release_key(int key) {
  the().shares[key] = {};
  the().domains[key].id = 0;
  for (Domain& domain : the().domains) domain.granted &= ~both_bits(key);
  update_rights();
  regions::unmap_all(key);
  the().spare_keys |= 1U << key;
}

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
inline i64 create_domain(Domain& parent, const Options& options, Error& error) {
  if (check_options(parent, options, error) != 0) return -1;
  Files files = options.parent_files ? parent.files : Files::none;
  Descriptor folder;
  if (options.folder != nullptr || files == Files::folder) {
    files = Files::folder;
    const char* path = options.folder != nullptr ? options.folder : "/";
    folder.reset(open_for(parent, AT_FDCWD, path, O_PATH | O_DIRECTORY));
    if (folder.get() < 0) {
      return fail(error, Cause::not_found, "cannot open the folder (",
                  strerrordesc_np(-folder.get()), "): ", path);
    }
  }

  const Locked locked(big_lock());
  if (parent.dead) return fail(error, Cause::ended, "the parent has ended");
  const int key = take_key(error);
  if (key < 0) return -1;
  const u64 heap_size = round_up(options.heap_size, kPage);
  const u64 tails = regions::map_fixed(key, kMaxThreads * sizeof(Tail));
  const u64 home = regions::map_fixed(key, inside::kHomeSize + heap_size, kPage);
  if (tails == 0 || home == 0) {
    release_key(key);
    return fail(error, Cause::out_of_memory, "there is no room for the domain's heap");
  }
  Domain& domain = the().domains[key];
  domain.key = key;
  domain.parent = &parent;
  domain.granted = 0;
  domain.network = options.network;
  domain.standard_streams = options.standard_streams;
  domain.files = files;
  domain.ownable = signals_of(options);
  domain.deferred.set = 0;
  domain.folder =
      static_cast<int>(descriptors::adopt(domain, folder.release(), descriptors::kFolder));
  domain.home = home;
  domain.heap_size = heap_size;
  domain.stack_size = round_up(options.stack_size, kPage);
  domain.tails = pointer_to<Tail>(tails);
  domain.filter_count = 0;
  std::fill_n(domain.actions, kSignals, Action{});
  std::fill_n(domain.seats, the().thread_count.load(), Seat{});
  for_each_thread([key](Thread& thread) { thread.alternate[key] = {}; });
  auto* facts = new (pointer_to<void>(home)) inside::Home{};
  facts->heap_size = heap_size;
  facts->tls_image = the().tls_image;
  facts->tls_size = the().tls_size;
  system_call(SYS_getrandom, facts->random, sizeof facts->random, 0);
  domain.canary = facts->random[0] & ~u64{0xff};
  domain.id = make_id(key);
  update_rights();
  domain.dead = false;
  return static_cast<i64>(domain.id);
}

// A stack, and above it thread variables in the layout of the host's.
inline bool make_seat(const Domain& domain, Seat& seat) {
  constexpr u64 kGuard = u64{1} << 20;
  const u64 tls_size = round_up(the().tls_size, kPage);
  const Locked locked(big_lock());
  const u64 stack = regions::map_fixed(domain.key, domain.stack_size + tls_size + kPage, kGuard);
  if (stack == 0) return false;
  seat.stack_top = stack + domain.stack_size;
  return true;
}

inline void renew_variables(const Domain& domain, Seat& seat) {
  seat.fs = seat.stack_top + round_up(the().tls_size, kPage);
  std::memset(pointer_to<void>(seat.fs), 0, kPage);
  std::memcpy(pointer_to<void>(seat.fs - the().tls_size), pointer_to<void>(the().tls_image),
              the().tls_size);
  u64* control = pointer_to<u64>(seat.fs);
  control[0] = control[2] = seat.fs;
  control[5] = domain.canary;
}

// From now on nothing runs in it or below it. Returns their keys.
inline u32 end_family(Domain& domain, u64 id) {
  const Locked locked(big_lock());
  if (domain.id != id || domain.is_host()) return 0;
  const u32 family = domain.family;
  for (Domain& member : the().domains) {
    if (member.id != 0 && domain.rules(member.key)) member.dead = true;
  }
  for_each_thread([family](const Thread& thread) {
    if ((thread.inside & family) != 0) kick(thread.tid);
  });
  return family;
}

// Waiting is no reason to keep others waiting in settle().
inline void doze(Thread& thread) {
  const timespec moment{0, 200000};
  intercept(thread);
  system_call(SYS_nanosleep, &moment, 0);
}

// Returns when every thread that runs in the domain has its new rights and filters.
inline void settle(Thread& caller, const Domain& domain) {
  const u64 edition = ++the().edition;
  for (bool late = true; late;) {
    late = false;
    for_each_thread([&](const Thread& thread) {
      const bool in_host = (thread.view->rights & no_access(0)) == 0;
      if (&thread == &caller || (thread.inside & domain.family) == 0) return;
      if (in_host || thread.armed >= edition) return;
      late = true;
      kick(thread.tid);
    });
    if (late) doze(caller);
  }
}

inline void end_domain(Domain& domain, u64 id) { end_family(domain, id); }

// Needs the lock. What the owner has left on its way would end the host.
inline void give_signal_to_host(int number) {
  const itimerval never{};
  if (number == SIGALRM) system_call(SYS_setitimer, ITIMER_REAL, &never, 0);
  the().signal_owner[number] = 0;
  if (number != SIGCHLD) tell_kernel(number, {kIgnore});
  tell_kernel(number, the().host().actions[number]);
}

inline i64 destroy_domain(Thread& caller, Domain& domain, u64 id) {
  const bool from_within = (caller.inside & domain.family) != 0;
  for (u32 busy = end_family(domain, id); busy != 0 && !from_within;) {
    const u32 family = std::exchange(busy, 0);
    for_each_thread([&](const Thread& thread) { busy |= thread.inside & family; });
    if (busy == 0) break;
    doze(caller);
    busy = end_family(domain, id);
  }
  if (from_within) return -EBUSY;
  const Locked locked(big_lock());
  if (domain.id != id) return 0;
  const u32 family = domain.family;
  for (int number = 1; number < kSignals; ++number) {
    if ((family >> the().signal_owner[number] & 1) == 0) continue;
    give_signal_to_host(number);
  }
  for (int key = 1; key < kKeys; ++key) {
    if ((family >> key & 1) != 0) descriptors::close_all(key);
  }
  // Children first, so that no parent is missing from a chain.
  for (u32 left = family; left != 0;) {
    for (int key = 1; key < kKeys; ++key) {
      const Domain& member = the().domains[key];
      if ((left >> key & 1) == 0 || (member.id != 0 && member.family != 1U << key)) continue;
      release_key(key);
      left &= ~(1U << key);
    }
  }
  return 0;
}

// Returns the id.
inline i64 make_shared(Domain& owner, u64 size, u64& address, Error& error) {
  if (size == 0 || size >= kUserEnd) return fail(error, Cause::invalid, "no memory has that size");
  const Locked locked(big_lock());
  const int key = take_key(error);
  if (key < 0) return -1;
  address = regions::map_fixed(key, round_up(size, kPage), kPage);
  if (address == 0) {
    release_key(key);
    return fail(error, Cause::out_of_memory, "there is no room for the shared memory");
  }
  the().shares[key] = {make_id(key), &owner};
  update_rights();
  return static_cast<i64>(the().shares[key].id);
}

// Needs the lock.
inline bool owns_shared(const Domain& domain, u64 id) {
  return id != 0 && the().shares[key_of(id)].id == id && the().shares[key_of(id)].owner == &domain;
}

inline i64 drop_shared(const Domain& owner, u64 id) {
  const Locked locked(big_lock());
  if (!owns_shared(owner, id)) return -EINVAL;
  release_key(key_of(id));
  return 0;
}

inline i64 grant(const Domain& owner, u64 child_id, u64 id, Access access, Error& error) {
  const Locked locked(big_lock());
  Domain* child = find_child(owner, child_id);
  if (child == nullptr || !owns_shared(owner, id)) {
    return fail(error, Cause::invalid, "only the maker of both a domain and memory can share it");
  }
  child->granted &= ~both_bits(key_of(id));
  if (access == Access::read) child->granted |= no_access(key_of(id));
  if (access == Access::write) child->granted |= both_bits(key_of(id));
  update_rights();
  return 0;
}

}  // namespace privbox::monitor
