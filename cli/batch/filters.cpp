// SPDX-License-Identifier: MIT
// A filter that the program installs was written for its own calls, and may kill it for ours.
#include <linux/audit.h>
#include <linux/seccomp.h>

#include "batching.hpp"

namespace privbox::preload {
namespace {

// Runs the filter. One that looks at the call's arguments, or computes, counts as a refusal.
bool always_allows(const sock_fprog& filter, u32 number) {
  u32 value = 0;
  for (u64 at = 0; at < filter.len; ++at) {
    const sock_filter step = filter.filter[at];
    switch (step.code) {
      case BPF_LD | BPF_W | BPF_ABS:
        if (step.k > offsetof(seccomp_data, arch)) return false;
        value = step.k == offsetof(seccomp_data, nr) ? number : AUDIT_ARCH_X86_64;
        break;
      case BPF_JMP | BPF_JA: at += step.k; break;
      case BPF_JMP | BPF_JEQ: at += value == step.k ? step.jt : step.jf; break;
      case BPF_JMP | BPF_JGT: at += value > step.k ? step.jt : step.jf; break;
      case BPF_JMP | BPF_JGE: at += value >= step.k ? step.jt : step.jf; break;
      case BPF_JMP | BPF_JSET: at += (value & step.k) != 0 ? step.jt : step.jf; break;
      default: return step.code == BPF_RET && step.k == SECCOMP_RET_ALLOW;
    }
  }
  return false;
}

// clang-format off
constexpr std::array kCallsOfBatching = {
    SYS_sendto, SYS_recvfrom, SYS_getsockopt, SYS_setsockopt, SYS_fcntl, SYS_connect, SYS_shutdown,
    SYS_poll, SYS_futex, SYS_mmap, SYS_munmap, SYS_getpid, SYS_gettid,
    // To put a signal off.
    SYS_rt_sigprocmask, SYS_rt_sigaction, SYS_rt_tgsigqueueinfo, SYS_tgkill,
    // For the watchdog's thread.
    SYS_clone, SYS_clone3, SYS_mprotect, SYS_madvise, SYS_brk, SYS_set_robust_list, SYS_rseq,
    SYS_exit};

constexpr std::array kCallsOfUring = {
    SYS_io_uring_setup, SYS_io_uring_register, SYS_io_uring_enter, SYS_openat, SYS_read, SYS_close,
    SYS_prctl, SYS_wait4};
// clang-format on

}  // namespace

void before_filter(const sock_fprog* filter) {
  if (!is_batching() || !owns_memory()) return;
  const auto is_allowed = [filter](u32 number) {
    return filter != nullptr && filter->filter != nullptr && always_allows(*filter, number);
  };
  expects_filter = true;
  Process::deliver_all();
  const bool allows_batching = std::ranges::all_of(kCallsOfBatching, is_allowed);
  if (Process::choice() == Choice::uring &&
      !(allows_batching && std::ranges::all_of(kCallsOfUring, is_allowed))) {
    report_failure(Choice::uring, fail(EPERM, "its own seccomp filter may forbid io_uring"));
    end_process(1);
  }
  if (!allows_batching) end_batching("its seccomp filter may forbid the calls that batching makes");
}

}  // namespace privbox::preload
