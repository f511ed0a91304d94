// SPDX-License-Identifier: MIT
// The calls that start, end or restrict a process, and syscall(), which can be any call.
#include <linux/seccomp.h>

#include "batching.hpp"

namespace privbox::preload {
namespace {

// Its child runs no atfork handler, and would take the parent's ring and locks for its own.
void before_bare_fork() { end_batching("it starts a process without fork()"); }

// The watchdog must not keep a privilege that its thread gives up, and some of these calls need a
// process with one thread. It starts again at the next busy turn.
void before_restriction() { stop_watch(); }

// A socket is known by its number, which would name two things.
void before_unshare(long flags) {
  if ((flags & CLONE_FILES) != 0) end_batching("a thread takes descriptors of its own");
  before_restriction();
}

void before_seccomp(bool is_strict, const sock_fprog* filter) {
  before_restriction();
  if (is_strict || filter != nullptr) before_filter(is_strict ? nullptr : filter);
}

void before_prctl(int option, long mode, long filter) {
  if (option == PR_SET_SECCOMP) {
    before_seccomp(mode == SECCOMP_MODE_STRICT, pointer_to<sock_fprog>(filter));
  } else if (option != PR_SET_NAME && option != PR_GET_NAME && option != PR_SET_VMA) {
    before_restriction();
  }
}

void before_any_call(const Call& call) {
  const auto [number, a, b, c, d, e] = call.arguments;
  // clang-format off
  switch (number) {
    case SYS_sendmsg:
      share_sockets_in(pointer_to<msghdr>(b));
      [[fallthrough]];
    case SYS_write: case SYS_writev: case SYS_pwritev2: case SYS_sendto: case SYS_sendfile:
    case SYS_read: case SYS_readv: case SYS_preadv2: case SYS_recvfrom: case SYS_recvmsg:
    case SYS_recvmmsg: case SYS_shutdown: case SYS_connect: case SYS_dup: case SYS_fcntl:
    case SYS_ioctl: case SYS_setsockopt: case SYS_getsockopt:
      return stop_batching(a);
    case SYS_splice:
      return stop_batching(c);
    case SYS_pidfd_getfd:
      return stop_batching(b);
    case SYS_dup2: case SYS_dup3:
      stop_batching(a);
      return before_close(b);
    case SYS_close:
      return before_close(a);
    case SYS_close_range:
      return before_close_range(a, b);
    case SYS_sendmmsg: case SYS_vfork:
      return share_all_sockets();
    case SYS_fork: case SYS_clone: case SYS_clone3:
      return before_bare_fork();
    case SYS_io_uring_setup: case SYS_io_setup:
      return end_batching("it has asynchronous I/O of its own");
    case SYS_execve: case SYS_execveat: case SYS_exit: case SYS_exit_group: case SYS_kill:
    case SYS_tkill: case SYS_tgkill:
      return Process::deliver_all();
    case SYS_seccomp:
      // libseccomp probes with arguments that the kernel refuses.
      if (a == SECCOMP_SET_MODE_STRICT && b == 0) return before_seccomp(true, nullptr);
      if (a == SECCOMP_SET_MODE_FILTER) before_seccomp(false, pointer_to<sock_fprog>(c));
      return;
    case SYS_prctl:
      return before_prctl(a, b, c);
    case SYS_unshare:
      return before_unshare(a);
    case SYS_setns: case SYS_capset: case SYS_landlock_restrict_self:
    case SYS_setuid: case SYS_setreuid: case SYS_setresuid: case SYS_setgid: case SYS_setregid:
    case SYS_setresgid: case SYS_setgroups:
      return before_restriction();
    case SYS_gettid: case SYS_getrandom: case SYS_statx: case SYS_membarrier:
      return;
    default:
      return send_own();
  }
  // clang-format on
}

}  // namespace

#define PRIVBOX_SHARES(name) PRIVBOX_BEFORE(name, share_all_sockets())
#define PRIVBOX_MAY_END(name) PRIVBOX_BEFORE(name, deliver_everything())

// fork itself is seen by an atfork handler.
// clang-format off
PRIVBOX_SHARES(vfork) PRIVBOX_SHARES(posix_spawn) PRIVBOX_SHARES(posix_spawnp)
PRIVBOX_SHARES(system) PRIVBOX_SHARES(popen) PRIVBOX_SHARES(wordexp)
#if __GLIBC_PREREQ(2, 39)
PRIVBOX_SHARES(pidfd_spawn) PRIVBOX_SHARES(pidfd_spawnp)
#endif

PRIVBOX_MAY_END(execve) PRIVBOX_MAY_END(execveat) PRIVBOX_MAY_END(fexecve) PRIVBOX_MAY_END(execv)
PRIVBOX_MAY_END(execvp) PRIVBOX_MAY_END(execvpe) PRIVBOX_MAY_END(execl) PRIVBOX_MAY_END(execlp)
PRIVBOX_MAY_END(execle) PRIVBOX_MAY_END(_exit) PRIVBOX_MAY_END(_Exit) PRIVBOX_MAY_END(quick_exit)
PRIVBOX_MAY_END(abort) PRIVBOX_MAY_END(__assert_fail) PRIVBOX_MAY_END(raise) PRIVBOX_MAY_END(kill)
PRIVBOX_MAY_END(killpg) PRIVBOX_MAY_END(tgkill) PRIVBOX_MAY_END(sigqueue)
PRIVBOX_MAY_END(pthread_kill)

PRIVBOX_BEFORE(clone, before_bare_fork())
PRIVBOX_BEFORE(_Fork, before_bare_fork())
PRIVBOX_BEFORE(unshare, before_unshare(call.arguments[0]))
PRIVBOX_BEFORE(setns, before_restriction())
PRIVBOX_BEFORE(capset, before_restriction())
PRIVBOX_BEFORE(prctl, before_prctl(call.arguments[0], call.arguments[1], call.arguments[2]))
PRIVBOX_BEFORE(syscall, if (is_batching()) before_any_call(call))
// clang-format on

}  // namespace privbox::preload
