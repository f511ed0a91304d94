// SPDX-License-Identifier: MIT
// A domain uses only the descriptors that it, or a descendant, opened or was given.
#pragma once

#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include "../core/call.hpp"

namespace privbox::monitor {

inline i64 rule_pass(Call& call) { return call.impersonate(); }
inline i64 rule_adopt(Call& call) {
  return call.monitor.descriptors.adopt(call.domain(), call.impersonate());
}

inline i64 rule_close(Call& call) {
  return call.monitor.descriptors.close(call.domain(), call.integer(0)) ? 0 : -EBADF;
}

// A free number cannot be the target: the host may be about to get it.
inline i64 rule_dup_onto(Call& call) {
  Pins pins(call.monitor.descriptors, call.domain());
  if (!pins.add(call.integer(1), false)) return -EBADF;
  if (call.number == SYS_dup2 && call.integer(0) == call.integer(1)) return call.integer(1);
  return system_call(SYS_dup3, call[0], call[1], O_CLOEXEC);
}

// The kernel's answer goes to the monitor first, where no other thread can change it.
inline i64 rule_pair(Call& call) {
  int pair[2];
  i64 result = -EPERM;
  if (call.number != SYS_socketpair) {
    result = system_call(SYS_pipe2, pair, call.number == SYS_pipe2 ? call[1] : 0);
  } else if (const int type = call.integer(1) & 0xf;
             call.integer(0) == AF_UNIX && (type == SOCK_STREAM || type == SOCK_SEQPACKET)) {
    result = system_call(SYS_socketpair, AF_UNIX, call[1], call[2], pair);
  }
  if (result != 0) return result;
  Descriptor first(pair[0]);
  Descriptor second(pair[1]);
  if (static_cast<u32>(std::max(pair[0], pair[1])) >= Descriptors::kLimit) return -EMFILE;
  if (!call.write(call[call.number == SYS_socketpair ? 3 : 0], pair)) return -EFAULT;
  call.monitor.descriptors.adopt(call.domain(), first.release());
  call.monitor.descriptors.adopt(call.domain(), second.release());
  return 0;
}

// A call with a frozen argument can read those of all threads, so no pointer in it may lead there.
inline bool is_foreign(const Call& call, const void* data, u64 size) {
  return size != 0 && touches_arena(address_of(data), size) &&
         !call.is_frozen(address_of(data), size);
}

// Returns the frozen vector, or null.
inline iovec* freeze_vector(Call& call, u64 address, u64 count) {
  const i64 frozen = count <= UIO_MAXIOV ? call.freeze(address, count * sizeof(iovec)) : -1;
  if (frozen < 0) return nullptr;
  auto* pieces = pointer_to<iovec>(frozen);
  const auto leads_there = [&](iovec piece) {
    return is_foreign(call, piece.iov_base, piece.iov_len);
  };
  return std::any_of(pieces, pieces + count, leads_there) ? nullptr : pieces;
}

inline i64 rule_write_vector(Call& call) {
  if (call.frozen_start() == call.frozen_end() || call[2] == 0) return call.impersonate();
  call[1] = address_of(freeze_vector(call, call[1], call[2]));
  return call[1] != 0 ? call.impersonate() : -EFAULT;
}

inline i64 rule_fcntl(Call& call) {
  switch (call.integer(1)) {
    case F_DUPFD:
    case F_DUPFD_CLOEXEC: return rule_adopt(call);
    // The host's children get nothing of a domain's.
    case F_SETFD: return 0;
    case F_SETFL: return (call[2] & O_ASYNC) != 0 ? -EPERM : call.impersonate();
    case F_GETFD:
    case F_GETFL:
    case F_GETLK:
    case F_SETLK:
    case F_SETLKW:
    case F_OFD_GETLK:
    case F_OFD_SETLK:
    case F_OFD_SETLKW:
    case F_GETPIPE_SZ:
    case F_SETPIPE_SZ:
    case F_ADD_SEALS:
    case F_GET_SEALS: return call.impersonate();
    default: return -EPERM;
  }
}

inline i64 rule_ioctl(Call& call) {
  switch (static_cast<u32>(call[1])) {
    case TCGETS:
    case TIOCGWINSZ:
    case TIOCOUTQ:
    case FIONREAD:
    case FIONBIO:
    case FIOCLEX: return call.impersonate();
    default: return -ENOTTY;
  }
}

}  // namespace privbox::monitor
