// SPDX-License-Identifier: MIT
// Takes the monitor's keys and memory, and puts its parts together.
//
//   | arena: the threads' slots | Monitor | Tables | Descriptors, under key 0 | Own |
//                               |<------------------ kStateSize ------------------->|
#pragma once

#include <cpuid.h>
#include <sys/auxv.h>
#include <sys/resource.h>

#include <new>

#include "checks.hpp"

namespace privbox::monitor {

inline constexpr u64 kTablesAt = round_up(sizeof(Monitor), kPage);
inline constexpr u64 kDescriptorsAt = kTablesAt + round_up(sizeof(Tables), kPage);
inline constexpr u64 kOwnAt = kStateSize - round_up(sizeof(Own), kPage);
static_assert(kDescriptorsAt + sizeof(Descriptors) <= kOwnAt);

inline i64 take_keys(Error& error) {
  int keys[3];
  for (int index = 0; index < 3; ++index) {
    keys[index] = static_cast<int>(system_call(SYS_pkey_alloc, 0, 0));
    if (keys[index] >= 0) continue;
    while (index != 0) system_call(SYS_pkey_free, keys[--index]);
    return fail(error, Cause::out_of_keys, "the monitor needs three protection keys");
  }
  anchor.keys = {keys[0], keys[1], keys[2]};
  anchor.host_rights = no_access(anchor.keys.monitor) | no_access(anchor.keys.arguments);
  return 0;
}

inline i64 measure_vectors(Error& error) {
  constexpr u32 kKnownState = 0x800ff;  // up to AVX-512, and APX
  u32 registers[4] = {};
  asm volatile("xgetbv" : "=a"(registers[0]), "=d"(registers[1]) : "c"(0));
  anchor.vector_mask = registers[0] & kKnownState;
  __cpuid_count(0xd, 9, registers[0], registers[1], registers[2], registers[3]);
  anchor.pkru_offset = registers[1];
  if (anchor.pkru_offset + 12 <= Context::kVectorBytes) return 0;
  return unsupported(error, "this CPU has more register state than the monitor knows");
}

// How far the host's first stack can grow.
inline Range stack_room() {
  u64 limits[2] = {};
  system_call(SYS_getrlimit, RLIMIT_STACK, limits);
  const u64 top = getauxval(AT_RANDOM);
  return {top - std::clamp(limits[0], u64{120} << 20, u64{1} << 36) - kSlotSize, top};
}

inline void describe_host(Domain& host, Tail* tails) {
  host.rights = anchor.host_rights;
  host.family = ~0U;
  host.ownable = ~(kTraps | kUnblockable | signal_bit(__SIGRTMIN) | signal_bit(__SIGRTMIN + 1));
  host.network = host.standard_streams = true;
  host.files = Files::all;
  host.tails = tails;
}

// Null if it fails.
inline Monitor* make_monitor(const Policy& policy, int log_descriptor, const Upcalls& upcalls,
                             Error& error) {
  if (take_keys(error) != 0) return nullptr;
  // Far from the libraries, which need free pages within reach of a jump.
  constexpr u64 kFar = u64{1} << 44;
  const u64 hint = kFar + page_of(address_of(&anchor) * 0x9e3779b1 % kFar);
  const u64 reserved = reserve(kSlotSize + kArenaSize + kStateSize, 0, hint);
  const u64 arena = round_up(reserved, kSlotSize);
  const u64 state = arena + kArenaSize;
  const u64 views = map_keyed(kMaxThreads * sizeof(View), anchor.keys.constants);
  const u64 tails = map_keyed(kMaxThreads * sizeof(Tail), 0);
  const u64 low_page = map_keyed(kPage, 0, MAP_32BIT);
  if (reserved == 0 || views == 0 || tails == 0 || low_page == 0 ||
      !tag(state, kStateSize, kReadWrite, anchor.keys.monitor) ||
      !tag(state + kDescriptorsAt, kOwnAt - kDescriptorsAt, kReadWrite, 0) ||
      system_call(SYS_madvise, state + kOwnAt, kStateSize - kOwnAt, MADV_WIPEONFORK) != 0 ||
      system_call(SYS_getrandom, &secret, sizeof secret, 0) != sizeof secret) {
    fail(error, Cause::out_of_memory, "the monitor needs 8 GiB of address space");
    return nullptr;
  }
  system_call(SYS_madvise, arena, kArenaSize + kStateSize, MADV_NOHUGEPAGE);
  anchor.arena = arena;
  anchor.views = pointer_to<View>(views);
  if (measure_vectors(error) != 0) return nullptr;

  Tables& tables = *pointer_to<Tables>(state + kTablesAt);
  Own& own = *pointer_to<Own>(state + kOwnAt);
  own.pid = system_call(SYS_getpid);
  for (int key = 0; key < kKeys; ++key) tables.domains[key].seats = tables.seats[key];
  describe_host(tables.domains[0], pointer_to<Tail>(tails));
  return new (pointer_to<void>(state))
      Monitor{tables,
              own,
              *pointer_to<Descriptors>(state + kDescriptorsAt),
              Regions(tables.regions, state + kStateSize + kSlotSize, stack_room()),
              Interceptor(own.lock, low_page),
              Confinement{policy, own.holds, log_descriptor},
              upcalls};
}

}  // namespace privbox::monitor
