// SPDX-License-Identifier: MIT
// Exits, and the settings of a thread or of the process.
#pragma once

#include <asm/prctl.h>
#include <sys/prctl.h>

#include "confined/log.hpp"

namespace privbox::monitor {

inline i64 rule_exit(Call& call) {
  const bool thread_only =
      call.number == SYS_exit && (call.frame.own_thread || call.domain().program);
  if (thread_only && call.domain().program) {
    // A signal for the whole process must not end with the thread that took it.
    set_real_mask(call.thread, ~kTraps);
    if (call.thread.pending != 0) return kRestart;
  }
  call.frame.finish(thread_only ? Frame::End::thread_exit : Frame::End::exit, call.integer(0));
  return 0;
}

inline i64 rule_set_tid_address(Call& call) {
  call.frame.clear_tid = call[0];
  return system_call(SYS_gettid);
}

// The bases are registers of the caller's. All else here, boxes and vaults too, is refused.
inline i64 rule_arch_prctl(Call& call) {
  Context& context = call.frame.context;
  switch (call.integer(0)) {
    case ARCH_GET_FS: return call.write(call[1], context.fs) ? 0 : -EFAULT;
    case ARCH_GET_GS: return call.write(call[1], context.gs) ? 0 : -EFAULT;
    case ARCH_SET_FS:
    case ARCH_SET_GS:
      if (call[1] >= u64{1} << 47) return -EPERM;
      (call.integer(0) == ARCH_SET_FS ? context.fs : context.gs) = call[1];
      return 0;
    default: return -EINVAL;
  }
}

inline i64 rule_prlimit(Call& call) {
  const bool allowed = call.integer(0) == 0 && (call[2] == 0 || call.domain().program);
  return allowed ? call.impersonate() : -EPERM;
}

inline i64 rule_prctl(Call& call) {
  switch (call.integer(0)) {
    case PR_GET_NAME:
    case PR_GET_DUMPABLE:
    case PR_GET_NO_NEW_PRIVS:
    case PR_GET_TIMERSLACK:
    case PR_CAPBSET_READ: return call.impersonate();
    case PR_SET_NAME:
    case PR_SET_PDEATHSIG:
    case PR_GET_PDEATHSIG:
    case PR_SET_KEEPCAPS:
    case PR_GET_KEEPCAPS:
    case PR_SET_NO_NEW_PRIVS:
    case PR_SET_TIMERSLACK:
    case PR_SET_CHILD_SUBREAPER:
    case PR_GET_CHILD_SUBREAPER: return call.domain().program ? call.impersonate() : -EPERM;
    // Servers ask for this after setuid, and complain if it fails. It has no effect.
    case PR_SET_DUMPABLE: return call.domain().program ? 0 : -EPERM;
    default: return -EPERM;
  }
}

// It changes only threads that it could signal, and Landlock keeps those to confined ones.
inline i64 rule_scheduling(Call& call) {
  const bool has_kind = call.number == SYS_setpriority || call.number == SYS_ioprio_set;
  const int one_thread = call.number == SYS_ioprio_set ? 1 : 0;
  const int tid = call.integer(has_kind ? 1 : 0);
  const bool is_group =
      has_kind && (call.integer(0) == one_thread + 1 || call.integer(0) == one_thread + 2);
  if (!is_group && (tid <= 0 || system_call(SYS_tkill, tid, 0) != -EPERM))
    return call.impersonate();
  report_once(call.monitor.confinement,
              "changing how a process outside is scheduled. No flag allows it.");
  return -EPERM;
}

// A change of identity resets the process to the system's setting for core dumps.
inline i64 rule_credentials(Call& call) {
  const i64 result = call.impersonate();
  system_call(SYS_prctl, PR_SET_DUMPABLE, 0);
  return result;
}

// glibc goes on without these, or falls back to an older call.
inline i64 rule_absent(Call&) { return -ENOSYS; }

}  // namespace privbox::monitor
