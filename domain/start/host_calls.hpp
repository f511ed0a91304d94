// SPDX-License-Identifier: MIT
// The host is trusted, and its system calls are not intercepted. But it must not make unscanned
// code, install a handler or free a domain's descriptor behind the monitor's back, so its calls for
// that come here.
#pragma once

#include <sys/personality.h>
#include <sys/shm.h>

#include "host_threads.hpp"
#include "own_calls.hpp"

namespace privbox::monitor {

// Needs the lock. As load_code over readable pages, and hooks the code's own system calls.
inline i64 load_host_code(Regions& regions, Range pages, int descriptor, u64 offset) {
  const Range range = find_code_pages(descriptor, offset, pages);
  offset += range.start - pages.start;
  const Loaded loaded = load_code(regions, range, 0, descriptor, offset);
  if (loaded.refused_at != 0 && descriptor >= 0) {
    char path[kMaxPath];
    real_path(descriptor, path);
    say("cannot load ", path, ": its bytes at offset ",
        Hex{offset + loaded.refused_at - range.start}, " could change protection keys. ",
        kCodeRemedy, ".");
  }
  if (loaded.error != 0) return loaded.error;
  const u64 open = descriptor >= 0 ? hook_own_calls(regions, range, descriptor, offset)
                                   : hook_own_calls(regions, range);
  if (open == 0) return 0;
  protect_pages(range.start, range.size(), PROT_READ);
  say("new code at offset ", Hex{offset + open - range.start}, kOwnCallRemedy, ".");
  return -EACCES;
}

// What the host maps later is under key 0, and domains cannot read it.
inline i64 host_code(Monitor& monitor, const CallPacket& call) {
  const u64* arguments = call.arguments;
  const u64 size = round_up(arguments[1], kPage);
  if (!is_protection(arguments[2])) return -EINVAL;
  if (writes_and_runs(arguments[2])) return -EACCES;
  const Locked locked(monitor.lock);
  if (!monitor.regions.have_room()) return -ENOMEM;
  if (call.number != SYS_mmap) {
    if (!is_page_range(arguments[0], size)) return -EINVAL;
    if (size == 0) return 0;
    const i64 result =
        load_host_code(monitor.regions, {arguments[0], arguments[0] + size}, kInPlace, 0);
    if (result != -ENOMEM || system_call(SYS_mprotect, arguments[0], size, PROT_READ) != 0)
      return result;
    return load_host_code(monitor.regions, {arguments[0], arguments[0] + size}, kInPlace, 0);
  }
  const int descriptor = (arguments[3] & MAP_ANONYMOUS) != 0 ? -1 : static_cast<int>(arguments[4]);
  if ((arguments[3] & MAP_SHARED) != 0) return -EACCES;
  if (descriptor >= 0) {
    struct stat status {};
    if (const i64 error = check_code_file(descriptor, arguments[5])) return error;
    system_call(SYS_fstat, descriptor, &status);
    if (!monitor.mapped_files.add({status.st_dev, status.st_ino})) return -ENOMEM;
  }
  const i64 mapped =
      system_call(SYS_mmap, arguments[0], size, PROT_READ, arguments[3], descriptor, arguments[5]);
  if (mapped < 0) return mapped;
  const i64 result =
      load_host_code(monitor.regions, {word(mapped), mapped + size}, descriptor, arguments[5]);
  if (result != 0 && (arguments[3] & MAP_FIXED) == 0) system_call(SYS_munmap, mapped, size);
  return result != 0 ? result : mapped;
}

inline i64 host_signal_stack(const stack_t* wanted, stack_t* old) {
  if (host_thread == nullptr) return system_call(SYS_sigaltstack, wanted, old);
  stack_t& own = host_thread->alternate[0];
  const stack_t before = described(own, address_of(&wanted));
  const i64 result = wanted != nullptr ? set_alternate(own, *wanted, address_of(&wanted)) : 0;
  if (result == 0 && old != nullptr) *old = before;
  return result;
}

inline i64 host_action(Monitor& monitor, int number, const Action* wanted, Action* old) {
  const BoxServices* box = box_services;
  Action action = wanted != nullptr ? *wanted : Action{};
  if (box != nullptr) action = box->wrap_action(number, action);
  Action before;
  const i64 result = monitor.dispositions.set_action(nullptr, monitor.domains.host(), number,
                                                     wanted != nullptr ? &action : nullptr, before);
  if (result == 0 && old != nullptr) *old = box != nullptr ? box->unwrap_action(before) : before;
  return result;
}

// It has handlers and descriptors of its own, and is about to exec.
inline bool is_hosts_vfork(Own& own) {
  const i64 pid = own.pid;
  return pid != 0 && pid != system_call(SYS_getpid);
}

constexpr bool is_closing(i64 number) {
  return number == SYS_close || number == SYS_close_range || number == SYS_dup2 ||
         number == SYS_dup3;
}

// The number would come to mean a file of the host's, so a domain loses it first.
inline i64 host_close(Own& own, Descriptors& descriptors, const CallPacket& call) {
  const bool replaces = call.number == SYS_dup2 || call.number == SYS_dup3;
  const bool is_range = call.number == SYS_close_range;
  const u32 first = call.arguments[replaces ? 1 : 0];
  const u32 last = is_range ? call.arguments[1] : first;
  if (replaces && first == static_cast<u32>(call.arguments[0])) return kLetThrough;
  if (is_range && (call.arguments[2] & ~u64{CLOSE_RANGE_UNSHARE}) != 0) return kLetThrough;
  if (!descriptors.any_owned(first, last)) return kLetThrough;
  const Raised raised;
  if (is_hosts_vfork(own)) return kLetThrough;
  if (!is_range) return descriptors.take_back(first) ? kLetThrough : (replaces ? -EBUSY : 0);
  u32 from = first;
  for (u32 number = first; number <= std::min(last, descriptors.highest()); ++number) {
    if (descriptors.take_back(number)) continue;
    if (from < number) system_call(SYS_close_range, from, number - 1, call.arguments[2]);
    from = number + 1;
  }
  return from <= last ? system_call(SYS_close_range, from, last, call.arguments[2]) : 0;
}

inline i64 host_call(Monitor& monitor, const CallPacket& call) {
  constexpr u32 kQuery = 0xffffffff;
  const u64* arguments = call.arguments;
  switch (call.number) {
    case SYS_shmat: return (arguments[2] & SHM_EXEC) != 0 ? -EACCES : kLetThrough;
    case SYS_personality: {
      const u32 persona = arguments[0];
      return persona != kQuery && (persona & READ_IMPLIES_EXEC) != 0 ? -EINVAL : kLetThrough;
    }
    case SYS_rt_sigaction:
      if (arguments[3] != sizeof(Action::mask)) return -EINVAL;
      break;
    case SYS_sigaltstack: break;
    default:
      if (!takes_protection(call.number) || (arguments[2] & PROT_EXEC) == 0) return kLetThrough;
  }
  const Raised raised;
  if (takes_protection(call.number)) return host_code(monitor, call);
  if (is_hosts_vfork(monitor.own)) return kLetThrough;
  if (call.number == SYS_sigaltstack) {
    return host_signal_stack(pointer_to<stack_t>(arguments[0]), pointer_to<stack_t>(arguments[1]));
  }
  return host_action(monitor, static_cast<int>(arguments[0]), pointer_to<Action>(arguments[1]),
                     pointer_to<Action>(arguments[2]));
}

}  // namespace privbox::monitor
