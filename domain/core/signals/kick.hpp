// SPDX-License-Identifier: MIT
// Signals that the monitor sends within its process.
#pragma once

#include "numbers.hpp"

namespace privbox::monitor {

// Wakes a thread so that it looks at its domain again.
inline constexpr int kKickSignal = SIGFPE;
inline constexpr int kKickMark = 0x70627864;

inline bool is_kick(const siginfo_t& info) {
  return info.si_signo == kKickSignal && info.si_code == SI_QUEUE && info.si_errno == kKickMark;
}

inline i64 send_to_thread(i64 tid, const siginfo_t& info) {
  return system_call(SYS_rt_tgsigqueueinfo, system_call(SYS_getpid), tid, info.si_signo, &info);
}

inline i64 kick(i64 tid, int number = kKickSignal) {
  siginfo_t info{};
  info.si_signo = number;
  info.si_code = SI_QUEUE;
  info.si_errno = kKickMark;
  return send_to_thread(tid, info);
}

}  // namespace privbox::monitor
