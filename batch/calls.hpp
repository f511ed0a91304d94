// SPDX-License-Identifier: MIT
// Back end `calls`: ordinary system calls, one after another. In a box they go through the gate.
#pragma once

#include "transfer.hpp"

namespace privbox::batch::core {

inline void transfer_by_calls(Direction direction, std::span<Transfer> group) {
  const i64 number = direction == Direction::send ? SYS_sendto : SYS_recvfrom;
  for (Transfer& one : group) {
    one.result = system_call(number, one.fd, address_of(one.data), one.size, flags_for(direction));
  }
}

}  // namespace privbox::batch::core
