// SPDX-License-Identifier: MIT
// What a back end does: a group of sends or of receives, in order, none of which blocks.
#pragma once

#include <sys/socket.h>

#include <span>

#include "../base/system.hpp"

namespace privbox::batch::core {

using namespace base;

inline constexpr u32 kLargestGroup = 256;

enum class Direction : u8 { send, receive };

struct Transfer {
  int fd;
  u32 size;
  char* data;
  i64 result;  // the bytes moved, or -errno
};

constexpr int flags_for(Direction direction) {
  return direction == Direction::send ? MSG_DONTWAIT | MSG_NOSIGNAL : MSG_DONTWAIT;
}

// Whether the same transfer may succeed later.
constexpr bool is_temporary(i64 result) {
  return result == -EAGAIN || result == -EINTR || result == -ENOMEM || result == -ENOBUFS;
}

}  // namespace privbox::batch::core
