// SPDX-License-Identifier: MIT
// A confined program shares its table of descriptors with the monitor, and must not close or
// replace one that the monitor relies on.
#pragma once

#include "log.hpp"

namespace privbox::monitor {

class Held {
 public:
  Held(Holds& holds, Thread& thread, int descriptor) : holds_(holds), thread_(thread) {
    holds.hold(thread, descriptor);
  }
  Held(const Held&) = delete;
  ~Held() { holds_.release(thread_); }

 private:
  Holds& holds_;
  Thread& thread_;
};

// A descriptor of the monitor's. The program shares the table, and may have had it held.
class Temporary {
 public:
  Temporary(Holds& holds, i64 number) : holds_(holds), number_(static_cast<int>(number)) {}
  Temporary(const Temporary&) = delete;
  ~Temporary() { reset(-EBADF); }

  void reset(i64 number) {
    if (number_ >= 0)
      holds_.while_none_held(number_, number_, [this] { return system_call(SYS_close, number_); });
    number_ = static_cast<int>(number);
  }

  // Or -errno.
  int get() const { return number_; }

 private:
  Holds& holds_;
  int number_;
};

inline i64 rule_confined_close(Call& call) {
  const int descriptor = call.integer(call.number == SYS_close ? 0 : 1);
  int& log = log_descriptor(call.monitor.confinement, call.thread);
  if (call.integer(0) == log) return -EBADF;
  return call.monitor.confinement.holds.while_none_held(descriptor, descriptor, [&] {
    if (descriptor == log) {
      const i64 moved = duplicate_log(log);
      if (moved < 0) return moved;
      system_call(SYS_close, std::exchange(log, static_cast<int>(moved)));
    }
    return system_call(call.number, call[0], call[1], call[2]);
  });
}

inline i64 rule_close_range(Call& call) {
  const u32 first = call[0];
  const u32 last = call[1];
  const u32 log = log_descriptor(call.monitor.confinement, call.thread);
  if ((call[2] & ~u64{CLOSE_RANGE_CLOEXEC}) != 0 || first > last) return -EINVAL;
  return call.monitor.confinement.holds.while_none_held(first, last, [&] {
    if (first < log) system_call(SYS_close_range, first, std::min(last, log - 1), call[2]);
    return last > log ? system_call(SYS_close_range, std::max(first, log + 1), last, call[2]) : 0;
  });
}

// Terminals and sockets, less what types into a terminal or takes one over.
inline i64 rule_confined_ioctl(Call& call) {
  constexpr u32 kCloneFile = 0x40049409;
  const u32 request = call[1];
  const bool is_terminal = (request >> 8 & 0xff) == 'T' && request != TIOCSTI &&
                           request != TIOCLINUX && request != TIOCCONS && request != TIOCSETD &&
                           request != TIOCVHANGUP && request != TIOCGPTPEER;
  const bool is_socket = request >> 8 == 0x89;
  return is_terminal || is_socket || request == kCloneFile ? call.impersonate() : -ENOTTY;
}

}  // namespace privbox::monitor
