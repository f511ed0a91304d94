// SPDX-License-Identifier: MIT
// The base rules: what becomes of each system call after the filters. One that is not listed is
// denied.
#pragma once

#include <array>

#include "confined/clone.hpp"
#include "confined/exec.hpp"
#include "confined/sockets.hpp"
#include "library_threads.hpp"
#include "memory.hpp"
#include "process.hpp"
#include "readiness.hpp"
#include "signals.hpp"

namespace privbox::monitor {

using Handler = i64(Call&);

struct Rule {
  const char* name = nullptr;
  Handler* library = nullptr;  // for a privbox::domain; null denies
  Handler* program = nullptr;  // for `privbox confine`
  u8 descriptors = 0;          // a bit for each argument that a library must own
  PathArguments paths{};
};

// The program may have macros of these names.
#pragma push_macro("RULE")
#pragma push_macro("BOTH")
#pragma push_macro("FREE")
#pragma push_macro("ON_DESCRIPTOR")
#pragma push_macro("PROGRAM")
#pragma push_macro("DENY")
#pragma push_macro("SYS_fchmodat2")
#undef RULE
#undef BOTH
#undef FREE
#undef ON_DESCRIPTOR
#undef PROGRAM
#undef DENY

// Debian 12's headers end before it.
#ifndef SYS_fchmodat2
#define SYS_fchmodat2 452
#endif

// clang-format off
inline constexpr std::array<Rule, kCalls> kRules = [] {
  std::array<Rule, kCalls> rules{};
  constexpr Handler* pass = &rule_pass;
  constexpr Handler* deny = nullptr;
  constexpr signed char kNever = PathArgument::kNever;
  constexpr PathArgument kPath{0};
  constexpr PathArgument kName{0, -1, kNever};
  constexpr PathArgument kPathAt{1, 0};
  constexpr PathArgument kNameAt{1, 0, kNever};
#define RULE(name, ...) rules[SYS_##name] = {#name, __VA_ARGS__};
#define BOTH(name, handler) RULE(name, handler, handler)
#define FREE(name) RULE(name, pass, pass)
#define ON_DESCRIPTOR(name) RULE(name, pass, pass, 1)
#define PROGRAM(name) RULE(name, deny, pass)
#define DENY(name) RULE(name, deny, deny)

  // Harmless: the kernel reaches memory with the caller's keys.
  FREE(getpid) FREE(getppid) FREE(gettid) FREE(getuid) FREE(geteuid) FREE(getgid) FREE(getegid)
  FREE(getresuid) FREE(getresgid) FREE(getgroups) FREE(getpgrp) FREE(getpgid) FREE(getsid)
  FREE(uname) FREE(sysinfo) FREE(times) FREE(getrusage) FREE(getrlimit) FREE(getpriority)
  FREE(time) FREE(gettimeofday) FREE(clock_gettime) FREE(clock_getres) FREE(getitimer)
  FREE(nanosleep) FREE(clock_nanosleep) FREE(pause) FREE(restart_syscall) FREE(sched_yield)
  FREE(futex) FREE(getrandom) FREE(getcpu) FREE(membarrier) FREE(capget)
  FREE(sched_getaffinity) FREE(sched_getparam) FREE(sched_getscheduler) FREE(sched_getattr)
  FREE(sched_get_priority_max) FREE(sched_get_priority_min) FREE(sched_rr_get_interval)
  RULE(poll, &rule_poll, pass) RULE(select, &rule_select, pass) PROGRAM(futex_waitv)
  RULE(ppoll, &rule_with_mask<3, &rule_poll>, &rule_with_mask<3>)
  RULE(pselect6, &rule_with_mask<5, &rule_select>, &rule_with_mask<5>)

  // Memory.
  RULE(mmap, &rule_library_mmap, &rule_mmap)
  BOTH(munmap, &rule_munmap) BOTH(mremap, &rule_mremap) BOTH(madvise, &rule_madvise)
  BOTH(mprotect, &rule_mprotect) BOTH(pkey_mprotect, &rule_mprotect) BOTH(brk, &rule_brk)
  FREE(msync) PROGRAM(mincore) PROGRAM(mlock) PROGRAM(mlock2) PROGRAM(munlock) PROGRAM(munlockall)
  PROGRAM(get_mempolicy)

  // Descriptors.
  ON_DESCRIPTOR(read) ON_DESCRIPTOR(write) ON_DESCRIPTOR(readv)
  ON_DESCRIPTOR(pread64) ON_DESCRIPTOR(pwrite64) ON_DESCRIPTOR(preadv)
  ON_DESCRIPTOR(preadv2) ON_DESCRIPTOR(lseek)
  ON_DESCRIPTOR(fsync) ON_DESCRIPTOR(fdatasync) ON_DESCRIPTOR(flock)
  ON_DESCRIPTOR(ftruncate) ON_DESCRIPTOR(fallocate) ON_DESCRIPTOR(fadvise64)
  ON_DESCRIPTOR(readahead) ON_DESCRIPTOR(sync_file_range) ON_DESCRIPTOR(getdents)
  ON_DESCRIPTOR(getdents64) ON_DESCRIPTOR(fgetxattr) ON_DESCRIPTOR(flistxattr)
  ON_DESCRIPTOR(epoll_wait) ON_DESCRIPTOR(timerfd_settime) ON_DESCRIPTOR(timerfd_gettime)
  RULE(fstat, pass, &rule_look_at_descriptor, 1) RULE(fstatfs, pass, &rule_look_at_descriptor, 1)
  RULE(writev, &rule_write_vector, pass, 1) RULE(pwritev, &rule_write_vector, pass, 1)
  RULE(pwritev2, &rule_write_vector, pass, 1)
  RULE(epoll_pwait, &rule_with_mask<4>, &rule_with_mask<4>, 1)
  RULE(epoll_pwait2, &rule_with_mask<4>, &rule_with_mask<4>, 1)
  RULE(epoll_ctl, pass, pass, 0b101) RULE(sendfile, pass, pass, 0b11) RULE(tee, pass, pass, 0b11)
  RULE(splice, pass, pass, 0b101) RULE(copy_file_range, pass, pass, 0b101)
  RULE(close, &rule_close, &rule_confined_close, 1)
  RULE(close_range, deny, &rule_close_range)
  RULE(dup, &rule_adopt, pass, 1)
  RULE(dup2, &rule_dup_onto, &rule_confined_close, 1)
  RULE(dup3, &rule_dup_onto, &rule_confined_close, 1)
  RULE(fcntl, &rule_fcntl, pass, 1)
  RULE(ioctl, &rule_ioctl, &rule_confined_ioctl, 1)
  RULE(pipe, &rule_pair, pass) RULE(pipe2, &rule_pair, pass) RULE(socketpair, &rule_pair, pass)
  RULE(eventfd, &rule_adopt, pass) RULE(eventfd2, &rule_adopt, pass)
  RULE(epoll_create, &rule_adopt, pass) RULE(epoll_create1, &rule_adopt, pass)
  RULE(timerfd_create, &rule_adopt, pass) RULE(memfd_create, &rule_adopt, pass)
  PROGRAM(inotify_init) PROGRAM(inotify_init1) PROGRAM(inotify_rm_watch)
  PROGRAM(sync) PROGRAM(syncfs)

  // Sockets.
  RULE(socket, &rule_socket, &rule_confined_socket)
  RULE(accept, &rule_adopt, pass, 1) RULE(accept4, &rule_adopt, pass, 1)
  RULE(bind, &rule_address, &rule_confined_bind, 1)
  RULE(connect, &rule_address, &rule_confined_address, 1)
  RULE(sendto, &rule_sendto, &rule_confined_address, 1)
  RULE(sendmsg, &rule_sendmsg, &rule_confined_sendmsg, 1)
  RULE(sendmmsg, &rule_sendmmsg, &rule_sendmmsg, 1)
  RULE(setsockopt, &rule_socket_option, pass, 1)
  RULE(getsockopt, &rule_socket_option, &rule_confined_socket_option, 1)
  ON_DESCRIPTOR(listen) ON_DESCRIPTOR(shutdown) ON_DESCRIPTOR(getsockname)
  ON_DESCRIPTOR(getpeername) ON_DESCRIPTOR(recvfrom) ON_DESCRIPTOR(recvmsg) ON_DESCRIPTOR(recvmmsg)

  // Paths.
  constexpr Handler* path = &rule_path;
  constexpr Handler* either = &rule_path_or_descriptor;
  constexpr Handler* confined = &rule_confined_path;
  constexpr Handler* look = &rule_look;
  constexpr Handler* metadata = &rule_confined_metadata;
  constexpr Handler* inspection = &rule_confined_inspection;
  RULE(open, &rule_open, confined, 0, {kPath, {}})
  RULE(creat, &rule_open, confined, 0, {kPath, {}})
  RULE(openat, &rule_open, confined, 0, {kPathAt, {}})
  RULE(stat, path, look, 0, {kPath, {}})
  RULE(lstat, path, look, 0, {kName, {}})
  RULE(statfs, path, look, 0, {kPath, {}})
  RULE(newfstatat, either, look, 0, {{1, 0, 3}, {}})
  RULE(statx, either, look, 0, {{1, 0, 2}, {}})
  RULE(access, path, &rule_confined_access, 0, {kPath, {}})
  RULE(faccessat, path, &rule_confined_access, 0, {kPathAt, {}})
  RULE(faccessat2, path, &rule_confined_access, 0, {{1, 0, 3}, {}})
  RULE(readlink, path, &rule_confined_readlink, 0, {kName, {}})
  RULE(readlinkat, path, &rule_confined_readlink, 0, {kNameAt, {}})
  RULE(truncate, path, confined, 0, {kPath, {}})
  RULE(mkdir, path, confined, 0, {kName, {}})
  RULE(mkdirat, path, confined, 0, {kNameAt, {}})
  RULE(rmdir, path, confined, 0, {kName, {}})
  RULE(unlink, path, confined, 0, {kName, {}})
  RULE(unlinkat, path, confined, 0, {kNameAt, {}})
  RULE(symlink, path, confined, 0, {{1, -1, kNever}, {}})
  RULE(symlinkat, path, confined, 0, {{2, 1, kNever}, {}})
  RULE(link, path, confined, 0, {kName, {1, -1, kNever}})
  RULE(linkat, path, confined, 0, {kNameAt, {3, 2, kNever}})
  RULE(rename, path, confined, 0, {kName, {1, -1, kNever}})
  RULE(renameat, path, confined, 0, {kNameAt, {3, 2, kNever}})
  RULE(renameat2, path, confined, 0, {kNameAt, {3, 2, kNever}})
  RULE(mknod, deny, confined, 0, {kName, {}})
  RULE(mknodat, deny, confined, 0, {kNameAt, {}})
  RULE(chmod, path, metadata, 0, {kPath, {}})
  RULE(fchmodat, path, metadata, 0, {kPathAt, {}})
  RULE(utimensat, either, metadata, 0, {{1, 0, 3}, {}})
  RULE(utime, path, metadata, 0, {kPath, {}})
  RULE(utimes, path, metadata, 0, {kPath, {}})
  RULE(futimesat, deny, metadata, 0, {kPathAt, {}})
  RULE(chown, deny, metadata, 0, {kPath, {}})
  RULE(lchown, deny, metadata, 0, {kName, {}})
  RULE(fchownat, deny, metadata, 0, {{1, 0, 4}, {}})
  RULE(setxattr, deny, metadata, 0, {kPath, {}})
  RULE(lsetxattr, deny, metadata, 0, {kName, {}})
  RULE(removexattr, deny, metadata, 0, {kPath, {}})
  RULE(lremovexattr, deny, metadata, 0, {kName, {}})
  RULE(fchmod, &rule_fchmod, &rule_confined_descriptor, 1)
  RULE(fchown, deny, &rule_confined_descriptor)
  RULE(fsetxattr, deny, &rule_confined_descriptor)
  RULE(fremovexattr, deny, &rule_confined_descriptor)
  RULE(getcwd, &rule_getcwd, pass)
  RULE(getxattr, deny, inspection, 0, {kPath, {}})
  RULE(lgetxattr, deny, inspection, 0, {kName, {}})
  RULE(listxattr, deny, inspection, 0, {kPath, {}})
  RULE(llistxattr, deny, inspection, 0, {kName, {}})
  RULE(inotify_add_watch, deny, inspection, 0, {{1}, {}})
  RULE(chdir, deny, look, 0, {kPath, {}}) RULE(fchdir, deny, &rule_look_at_descriptor) PROGRAM(umask)

  // Signals.
  BOTH(rt_sigaction, &rule_sigaction) BOTH(rt_sigprocmask, &rule_sigprocmask)
  BOTH(sigaltstack, &rule_sigaltstack)
  RULE(kill, &rule_library_kill, pass) RULE(tkill, &rule_library_kill, pass)
  RULE(tgkill, &rule_library_kill, pass)
  RULE(alarm, &rule_library_timer, pass) RULE(setitimer, &rule_library_timer, pass)
  RULE(rt_sigqueueinfo, deny, &rule_queue_signal) RULE(rt_tgsigqueueinfo, deny, &rule_queue_signal)
  RULE(pidfd_send_signal, deny, &rule_queue_signal) RULE(rt_sigpending, pass, &rule_sigpending)
  RULE(rt_sigsuspend, deny, &rule_with_mask<0>) RULE(rt_sigtimedwait, deny, &rule_sigtimedwait)
  RULE(signalfd, deny, &rule_signalfd) RULE(signalfd4, deny, &rule_signalfd)
  PROGRAM(timer_create) PROGRAM(timer_settime) PROGRAM(timer_gettime) PROGRAM(timer_getoverrun)
  PROGRAM(timer_delete)

  // Threads and processes.
  RULE(clone, &rule_library_clone, &rule_program_clone)
  RULE(fork, deny, &rule_program_clone) RULE(vfork, deny, &rule_program_clone)
  RULE(execve, deny, &rule_exec) RULE(execveat, deny, &rule_exec)
  BOTH(exit, &rule_exit) BOTH(exit_group, &rule_exit) BOTH(set_tid_address, &rule_set_tid_address)
  BOTH(arch_prctl, &rule_arch_prctl) BOTH(prctl, &rule_prctl) BOTH(prlimit64, &rule_prlimit)
  PROGRAM(wait4) PROGRAM(waitid) PROGRAM(pidfd_open) PROGRAM(setsid) PROGRAM(setpgid)
  PROGRAM(setrlimit) PROGRAM(ioprio_get) PROGRAM(setgroups) PROGRAM(capset)
  RULE(setpriority, deny, &rule_scheduling) RULE(ioprio_set, deny, &rule_scheduling)
  RULE(sched_setaffinity, deny, &rule_scheduling) RULE(sched_setparam, deny, &rule_scheduling)
  RULE(sched_setscheduler, deny, &rule_scheduling)
  RULE(setuid, deny, &rule_credentials) RULE(setgid, deny, &rule_credentials)
  RULE(setreuid, deny, &rule_credentials) RULE(setregid, deny, &rule_credentials)
  RULE(setresuid, deny, &rule_credentials) RULE(setresgid, deny, &rule_credentials)
  RULE(setfsuid, deny, &rule_credentials) RULE(setfsgid, deny, &rule_credentials)

  // Callers have a way to do without these.
  BOTH(clone3, &rule_absent) BOTH(rseq, &rule_absent) BOTH(set_robust_list, &rule_absent)
  BOTH(openat2, &rule_absent) BOTH(fchmodat2, &rule_absent) BOTH(io_setup, &rule_absent)

  // Known to get around keys or filters. They are listed for their names.
  DENY(ptrace) DENY(process_vm_readv) DENY(process_vm_writev) DENY(process_madvise)
  DENY(pidfd_getfd) DENY(userfaultfd) DENY(perf_event_open) DENY(bpf) DENY(vmsplice)
  DENY(io_uring_setup) DENY(io_uring_enter) DENY(io_uring_register) DENY(seccomp)
  DENY(pkey_alloc) DENY(pkey_free) DENY(remap_file_pages) DENY(shmget) DENY(shmat) DENY(shmdt)
  DENY(personality) DENY(modify_ldt) DENY(set_thread_area) DENY(unshare) DENY(setns) DENY(chroot)
  DENY(mount) DENY(umount2) DENY(pivot_root) DENY(add_key) DENY(request_key) DENY(keyctl)
  DENY(_sysctl) DENY(open_by_handle_at) DENY(name_to_handle_at) DENY(mlockall) DENY(kcmp)
  DENY(init_module) DENY(finit_module) DENY(kexec_load) DENY(reboot) DENY(iopl) DENY(ioperm)

#pragma pop_macro("RULE")
#pragma pop_macro("BOTH")
#pragma pop_macro("FREE")
#pragma pop_macro("ON_DESCRIPTOR")
#pragma pop_macro("PROGRAM")
#pragma pop_macro("DENY")
#pragma pop_macro("SYS_fchmodat2")
  return rules;
}();
// clang-format on

inline const PathArguments& paths_of(const Call& call) { return kRules[call.number].paths; }

// The kernel reads 32 bits of a descriptor. A filter must not be shown more.
inline void narrow_descriptors(Call& call) {
  const Rule& rule = kRules[call.number];
  if (rule.name == nullptr) return;
  u32 places = rule.descriptors | (call.number == SYS_mmap ? 1 << 4 : 0);
  if (call.number == SYS_dup2 || call.number == SYS_dup3) places |= 2;
  for (const PathArgument& where : {rule.paths.first, rule.paths.second}) {
    if (where.directory >= 0) places |= 1U << where.directory;
  }
  for (; places != 0; places &= places - 1) {
    call[__builtin_ctz(places)] = static_cast<i64>(call.integer(__builtin_ctz(places)));
  }
}

inline i64 apply_rules(Call& call) {
  const Rule& rule = kRules[call.number];
  const bool program = call.domain().program;
  Handler* handler = program ? rule.program : rule.library;
  if (handler == nullptr) {
    report_call(call.monitor.confinement, rule.name, call.number);
    return rule.name != nullptr ? -EPERM : -ENOSYS;
  }
  Pins pins(call.monitor.descriptors, call.domain());
  for (u32 left = program ? 0 : rule.descriptors; left != 0; left &= left - 1) {
    if (!pins.add(call.integer(__builtin_ctz(left)))) return -EBADF;
  }
  return handler(call);
}

// Needs the lock. The delegate lets through what no rule and no filter would touch.
inline void update_passing_calls(Interceptor& interceptor, Domains& domains) {
  CallSet pass{};
  for (u32 number = 0; number < kCalls; ++number) {
    const Rule& rule = kRules[number];
    const bool passes = anchor.confines ? rule.program == &rule_pass
                                        : rule.library == &rule_pass && rule.descriptors == 0;
    if (passes) pass[number / 64] |= u64{1} << number % 64;
  }
  for (int key = 0; key < kKeys; ++key) {
    const Domain& domain = domains.at(key);
    for (u32 index = 0; domain.id != 0 && index < domain.filter_count; ++index) {
      const i64 number = domain.filters[index].number;
      if (number == kAnyCall) pass = {};
      if (number != kAnyCall) pass[number / 64] &= ~(u64{1} << number % 64);
    }
  }
  interceptor.let_pass(pass);
}

}  // namespace privbox::monitor
