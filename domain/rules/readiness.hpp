// SPDX-License-Identifier: MIT
// A library polls only its own descriptors. Any other is as if it were not open.
#pragma once

#include <poll.h>
#include <sys/select.h>

#include <climits>
#include <span>

#include "descriptors.hpp"

namespace privbox::monitor {

inline bool watch(Descriptors& descriptors, const Domain& domain, int descriptor) {
  return is_stream(domain, descriptor) || descriptors.pin(domain, descriptor);
}

inline void unwatch(Descriptors& descriptors, const Domain& domain, int descriptor) {
  if (!is_stream(domain, descriptor)) descriptors.unpin(descriptor);
}

// The kernel will be able to write copies, so the time that is left must not land on a later one.
inline bool prepare_wait(Call& call, int timeout) {
  if (call.number != SYS_pselect6) call[5] = 0;
  if (call.number == SYS_poll) call[3] = call[4] = 0;
  if (call.number == SYS_poll) call[timeout] = static_cast<u32>(call[timeout]);
  return !is_foreign(call, pointer_to<void>(call[timeout]), sizeof(timespec));
}

inline i64 rule_poll(Call& call) {
  constexpr int kNeverOpen = INT_MAX;
  const u64 theirs = call[0];
  const u32 count = call[1];
  const u64 size = count * sizeof(pollfd);
  if (!prepare_wait(call, 2)) return -EFAULT;
  if (count == 0) return call.impersonate();
  char* room = call.make_room(2 * size);
  if (room == nullptr) return -EINVAL;
  if (!call.read(theirs, room, size)) return -EFAULT;
  const std::span asked(reinterpret_cast<pollfd*>(room), count);
  pollfd* const given = asked.data() + count;
  for (u32 index = 0; index < count; ++index) {
    given[index] = asked[index];
    if (asked[index].fd >= 0 && !watch(call.monitor.descriptors, call.domain(), asked[index].fd))
      given[index].fd = kNeverOpen;
  }
  call[0] = address_of(given);
  const i64 result = call.impersonate(Call::Copies::writable);
  for (u32 index = 0; index < count; ++index) {
    asked[index].revents = given[index].revents;
    if (given[index].fd >= 0 && given[index].fd != kNeverOpen)
      unwatch(call.monitor.descriptors, call.domain(), given[index].fd);
  }
  return result < 0 || copy_out(call.thread, call.domain(), theirs, room, size) ? result : -EFAULT;
}

inline i64 rule_select(Call& call) {
  if (call.integer(0) < 0) return -EINVAL;
  if (!prepare_wait(call, 4)) return -EFAULT;
  // As Linux does, it reads no further than there could be descriptors.
  call[0] =
      std::min<u32>(call[0], std::max<u32>(call.monitor.descriptors.highest() + 1, FD_SETSIZE));
  const int count = call.integer(0);
  const u64 size = round_up(count, 64) / 8;
  const u64 theirs[] = {call[1], call[2], call[3]};
  char* const any = call.make_room(4 * size);
  if (any == nullptr) return -ENOMEM;
  for (int set = 0; set < 3; ++set) {
    char* copy = any + (set + 1) * size;
    call[set + 1] = theirs[set] != 0 && size != 0 ? address_of(copy) : 0;
    if (call[set + 1] != 0 && !call.read(theirs[set], copy, size)) return -EFAULT;
    for (u64 at = 0; at < size; ++at) any[at] |= copy[at];
  }
  const auto is_asked = [any](int number) { return (any[number / 8] >> number % 8 & 1) != 0; };
  int watched = 0;
  while (watched < count &&
         (!is_asked(watched) || watch(call.monitor.descriptors, call.domain(), watched)))
    ++watched;
  const i64 result = watched == count ? call.impersonate(Call::Copies::writable) : -EBADF;
  while (watched-- != 0) {
    if (is_asked(watched)) unwatch(call.monitor.descriptors, call.domain(), watched);
  }
  for (int set = 0; set < 3 && result >= 0; ++set) {
    if (theirs[set] != 0 &&
        !copy_out(call.thread, call.domain(), theirs[set], any + (set + 1) * size, size)) {
      return -EFAULT;
    }
  }
  return result;
}

}  // namespace privbox::monitor
