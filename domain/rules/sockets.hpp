// SPDX-License-Identifier: MIT
// A library's sockets: TCP and UDP, if it has the network, and nothing that names a path or a
// descriptor.
#pragma once

#include "descriptors.hpp"

namespace privbox::monitor {

inline constexpr int kIpLevel = 0;
inline constexpr int kTcpLevel = 6;
inline constexpr int kUdpLevel = 17;
inline constexpr int kIpv6Level = 41;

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
    return std::find(options.begin(), options.end(), option) != options.end();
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

}  // namespace privbox::monitor
