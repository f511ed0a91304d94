// SPDX-License-Identifier: MIT
// A domain uses only the descriptors that it, or a descendant, opened or was given. One that is in
// use stays open until the call ends, or its number could come to mean a file of the host's.
#pragma once

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <utility>

#include "../core/access.hpp"

namespace privbox::monitor {

inline constexpr int kIpLevel = 0;
inline constexpr int kTcpLevel = 6;
inline constexpr int kUdpLevel = 17;
inline constexpr int kIpv6Level = 41;

namespace descriptors {

inline constexpr u32 kLimit = 1 << 20;

// An entry is the owner's key, these two bits, and a count of users.
inline constexpr u32 kOwner = 0xf;
inline constexpr u32 kClosing = 0x10;
inline constexpr u32 kFolder = 0x20;  // only the monitor uses it
inline constexpr u32 kUser = 0x100;

inline std::atomic<u32>& highest() { return anchor.descriptors[kLimit]; }

inline bool is_stream(const Domain& domain, int descriptor) {
  return domain.standard_streams && descriptor >= 0 && descriptor <= 2;
}

// Passes on a failure.
inline i64 adopt(const Domain& domain, i64 descriptor, u32 kind = 0) {
  if (descriptor < 0) return descriptor;
  if (descriptor >= kLimit) {
    system_call(SYS_close, descriptor);
    return -EMFILE;
  }
  system_call(SYS_fcntl, descriptor, F_SETFD, FD_CLOEXEC);
  anchor.descriptors[descriptor] = domain.key | kind;
  for (u32 seen = highest(); seen < descriptor;) highest().compare_exchange_weak(seen, descriptor);
  return descriptor;
}

inline bool pin(const Domain& domain, int descriptor, u32 kind = 0) {
  if (static_cast<u32>(descriptor) >= kLimit) return false;
  std::atomic<u32>& entry = anchor.descriptors[descriptor];
  for (u32 seen = entry;;) {
    const int owner = static_cast<int>(seen & kOwner);
    if (owner == 0 || !domain.rules(owner) || (seen & (kClosing | kFolder)) != kind) return false;
    if (kind == kFolder && owner != domain.key) return false;
    if (entry.compare_exchange_weak(seen, seen + kUser)) return true;
  }
}

inline void unpin(int descriptor) {
  std::atomic<u32>& entry = anchor.descriptors[descriptor];
  const u32 left = entry -= kUser;
  if (left >= kUser || (left & kClosing) == 0) return;
  entry = 0;
  system_call(SYS_close, descriptor);
}

inline void close_all(int key) {
  for (u32 descriptor = 0; descriptor <= highest(); ++descriptor) {
    std::atomic<u32>& entry = anchor.descriptors[descriptor];
    u32 seen = entry;
    const auto is_open = [&] { return static_cast<int>(seen & (kOwner | kClosing)) == key; };
    // An ancestor may be using it, and must not find it under the key's next owner.
    while (is_open() && !entry.compare_exchange_weak(seen, (seen | kClosing) + kUser)) {
    }
    if (is_open()) unpin(static_cast<int>(descriptor));
  }
}

inline bool any_owned(u32 first, u32 last) {
  for (u32 descriptor = first; descriptor <= std::min(last, highest().load()); ++descriptor) {
    if (anchor.descriptors[descriptor] != 0) return true;
  }
  return false;
}

// For the host. False if a call is using it, which will close it when it ends.
inline bool take_back(u32 descriptor) {
  std::atomic<u32>& entry = anchor.descriptors[descriptor];
  for (u32 seen = entry;;) {
    const u32 next = seen < kUser && (seen & kClosing) == 0 ? 0 : seen | kClosing;
    if (entry.compare_exchange_weak(seen, next)) return next == 0;
  }
}

// In the child of a fork, where their threads are gone.
inline void forget_users() {
  for (u32 descriptor = 0; descriptor <= highest(); ++descriptor) {
    std::atomic<u32>& entry = anchor.descriptors[descriptor];
    if (entry < kUser) continue;
    entry = entry % kUser + kUser;
    unpin(static_cast<int>(descriptor));
  }
}

}  // namespace descriptors

// The descriptors of one call.
class Pins {
 public:
  explicit Pins(const Domain& domain) : domain_(domain) {}
  Pins(const Pins&) = delete;
  ~Pins() {
    while (count_ != 0) descriptors::unpin(pinned_[--count_]);
  }

  bool add(int descriptor, bool stream_will_do = true) {
    if (descriptors::pin(domain_, descriptor)) {
      pinned_[count_++] = descriptor;
      return true;
    }
    if (!PRIVBOX_DOMAIN_PROTECTS(descriptors) || domain_.is_host()) return true;
    return stream_will_do && descriptors::is_stream(domain_, descriptor);
  }

  bool add_folder() {
    if (!descriptors::pin(domain_, domain_.folder, descriptors::kFolder)) return false;
    pinned_[count_++] = domain_.folder;
    return true;
  }

 private:
  const Domain& domain_;
  int pinned_[3] = {};
  int count_ = 0;
};

// One of the monitor's own, for the length of a call.
class Descriptor {
 public:
  explicit Descriptor(i64 number = -EBADF) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { reset(-EBADF); }

  void reset(i64 number) {
    if (number_ >= 0) system_call(SYS_close, number_);
    number_ = number;
  }

  // Or -errno.
  int get() const { return static_cast<int>(number_); }
  i64 release() { return std::exchange(number_, -EBADF); }

 private:
  i64 number_;
};

inline i64 rule_pass(Call& call) { return call.impersonate(); }
inline i64 rule_adopt(Call& call) { return descriptors::adopt(call.domain(), call.impersonate()); }

// It is pinned, and the last user closes it.
inline i64 rule_close(Call& call) {
  if (!descriptors::pin(call.domain(), call.integer(0))) return -EBADF;
  anchor.descriptors[call.integer(0)] |= descriptors::kClosing;
  descriptors::unpin(call.integer(0));
  return 0;
}

// A free number cannot be the target: the host may be about to get it.
inline i64 rule_dup_onto(Call& call) {
  Pins pins(call.domain());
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
  if (static_cast<u32>(std::max(pair[0], pair[1])) >= descriptors::kLimit) return -EMFILE;
  if (!call.write(call[call.number == SYS_socketpair ? 3 : 0], pair)) return -EFAULT;
  descriptors::adopt(call.domain(), first.release());
  descriptors::adopt(call.domain(), second.release());
  return 0;
}

inline i64 rule_socket(Call& call) {
  const int type = call.integer(1) & 0xf;
  const bool internet = call.integer(0) == AF_INET || call.integer(0) == AF_INET6;
  const int protocol = call.integer(2);
  const bool plain = (type == SOCK_STREAM && (protocol == 0 || protocol == kTcpLevel)) ||
                     (type == SOCK_DGRAM && (protocol == 0 || protocol == kUdpLevel));
  return call.domain().network && internet && plain ? rule_adopt(call) : -EACCES;
}

// The address of a Unix socket is a path.
inline i64 rule_address(Call& call) {
  int family = 0;
  socklen_t size = sizeof family;
  if (const i64 error =
          system_call(SYS_getsockopt, call[0], SOL_SOCKET, SO_DOMAIN, &family, &size)) {
    return error;
  }
  return family == AF_UNIX ? -EACCES : call.impersonate();
}

inline i64 rule_sendto(Call& call) {
  return call[4] != 0 ? rule_address(call) : call.impersonate();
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

// Returns the frozen header, or null.
inline msghdr* freeze_message(Call& call) {
  msghdr header{};
  if (!call.read(call[1], header)) return nullptr;
  header.msg_iov = freeze_vector(call, address_of(header.msg_iov), header.msg_iovlen);
  if (header.msg_iov == nullptr || is_foreign(call, header.msg_name, header.msg_namelen))
    return nullptr;
  const i64 frozen = call.stage(&header, sizeof header);
  if (frozen < 0) return nullptr;
  call[1] = frozen;
  return pointer_to<msghdr>(frozen);
}

// Control data could name any descriptor of the process.
inline i64 rule_sendmsg(Call& call) {
  const msghdr* header = freeze_message(call);
  if (header == nullptr) return -EFAULT;
  if (header->msg_controllen != 0) return -EPERM;
  return header->msg_name != nullptr ? rule_address(call) : call.impersonate();
}

// Other options name a descriptor, map pages, hold a pointer or set up the firewall.
inline i64 rule_socket_option(Call& call) {
  const int option = call.integer(2);
  const auto is_among = [option](std::initializer_list<int> options) {
    return std::ranges::find(options, option) != options.end();
  };
  bool plain = false;
  switch (call.integer(1)) {
    case SOL_SOCKET:
      plain = (option >= SO_REUSEADDR && option <= SO_SNDTIMEO_OLD) ||
              is_among({SO_ACCEPTCONN, SO_PROTOCOL, SO_DOMAIN});
      break;
    // Up to IP_FREEBIND, IPV6_V6ONLY and TCP_USER_TIMEOUT.
    case kIpLevel: plain = option <= 15; break;
    case kIpv6Level: plain = option >= 16 && option <= 26; break;
    case kTcpLevel: plain = option <= 18; break;
    default: break;
  }
  return plain ? call.impersonate() : -ENOPROTOOPT;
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
