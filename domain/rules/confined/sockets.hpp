// SPDX-License-Identifier: MIT
// A confined program has the network only if it was given it, and names only sockets that it could
// write.
#pragma once

#include <sys/un.h>

#include "../sockets.hpp"
#include "files.hpp"

namespace privbox::monitor {

inline i64 deny_network(Confinement& confinement) {
  report_once(confinement, "the network. To allow it: --network");
  return -EACCES;
}

inline i64 rule_confined_bind(Call& call) {
  const u64 size = static_cast<u32>(call[2]);
  if (size > sizeof(sockaddr_storage)) return -EINVAL;
  const i64 frozen = call.freeze(call[1], size);
  if (frozen < 0) return frozen;
  call[1] = frozen;
  sockaddr_storage storage{};
  std::memcpy(&storage, pointer_to<void>(frozen), std::min<u64>(size, sizeof(sockaddr_un)));
  const auto& local = reinterpret_cast<sockaddr_un&>(storage);
  if (local.sun_family != AF_UNIX && !call.domain().network)
    return deny_network(call.monitor.confinement);
  const i64 result = call.impersonate();
  if (result == -EACCES && local.sun_family == AF_UNIX)
    report_if_denied(call.monitor.confinement, AT_FDCWD, local.sun_path, true, true);
  return result;
}

// `address` is the caller's, and `use(address, size)` puts the checked one in its place.
template <class Use>
i64 call_with_address(Call& call, u64 address, u32 size, Use use) {
  if (size > sizeof(sockaddr_storage)) return -EINVAL;
  const i64 frozen = call.freeze(address, size);
  if (frozen < 0) return frozen;
  use(frozen, size);
  sockaddr_storage storage{};
  std::memcpy(&storage, pointer_to<void>(frozen), std::min<u64>(size, sizeof(sockaddr_un)));
  auto& local = reinterpret_cast<sockaddr_un&>(storage);
  // A socket that it inherited leads only where it led then.
  if (local.sun_family != AF_UNIX && size != 0 && !call.domain().network)
    return deny_network(call.monitor.confinement);
  if (local.sun_family != AF_UNIX || local.sun_path[0] == '\0') return call.impersonate();
  const Temporary file(call.monitor.confinement.holds, locate(AT_FDCWD, local.sun_path));
  if (file.get() < 0) return file.get();
  Writer(local.sun_path) << "/proc/thread-self/fd/" << file.get();
  const i64 staged = call.stage(&local, sizeof local);
  if (staged < 0) return staged;
  use(staged, sizeof local);
  return call_if_writable(call, file.get());
}

inline i64 rule_confined_address(Call& call) {
  const int index = call.number == SYS_connect ? 1 : 4;
  if (call[index] == 0) return call.impersonate();
  return call_with_address(call, call[index], call[index + 1], [&](u64 address, u32 size) {
    call[index] = address;
    call[index + 1] = size;
  });
}

inline i64 rule_confined_sendmsg(Call& call) {
  msghdr* header = freeze_message(call);
  if (header == nullptr) return -EFAULT;
  if (header->msg_name == nullptr) return call.impersonate();
  return call_with_address(call, address_of(header->msg_name), header->msg_namelen,
                           [&](u64 address, u32 size) {
                             header->msg_name = pointer_to<void>(address);
                             header->msg_namelen = size;
                           });
}

// One message at a time, which the call's contract allows.
inline i64 rule_sendmmsg(Call& call) {
  if (call.integer(2) == 0) return 0;
  const u64 first = call[1];
  call.number = SYS_sendmsg;
  call[2] = call[3];
  const i64 sent = call.domain().program ? rule_confined_sendmsg(call) : rule_sendmsg(call);
  if (sent < 0) return sent;
  return call.write(first + offsetof(mmsghdr, msg_len), static_cast<u32>(sent)) ? 1 : -EFAULT;
}

inline i64 rule_confined_socket(Call& call) {
  const int family = call.integer(0);
  const bool known =
      family == AF_UNIX || family == AF_INET || family == AF_INET6 || family == AF_NETLINK;
  if (!known) return -EAFNOSUPPORT;
  return family == AF_UNIX || call.domain().network ? call.impersonate()
                                                    : deny_network(call.monitor.confinement);
}

// TCP_ZEROCOPY_RECEIVE changes mappings.
inline i64 rule_confined_socket_option(Call& call) {
  return call.integer(1) == kTcpLevel && call.integer(2) == 35 ? -ENOPROTOOPT : call.impersonate();
}

}  // namespace privbox::monitor
