// SPDX-License-Identifier: MIT
// Finds the loops that make many system calls, by timing the user code between glibc's wrappers. A
// thread enters the box when that time is short, and leaves when it grows long again. No timer and
// no signal is involved, so a thread that only computes is never disturbed.
#include <pthread.h>
#include <sys/syscall.h>

#include <algorithm>
#include <privbox.hpp>

#include "../../base/prices.hpp"
#include "request.hpp"
#include "sampler.hpp"

namespace privbox::preload {
namespace {

using jit::u32;
using jit::u64;

// Reading the clock is not free, so a thread times one window of calls and then rests.
constexpr u32 kWindow = 32;
constexpr u32 kRestWhileNative = 96;
constexpr u32 kRestWhileHot = 2016;  // boxed, or waiting for mode `auto` to afford it
constexpr u32 kSlowWindowsToLeave = 3;

// Where a box was asked for, gain or not: the user time between calls under which a thread enters.
constexpr base::i64 kNullCallsPerGapOnRequest = 400;

std::atomic<u64> longest_gap;  // in TSC ticks; 0 while nothing is watched

struct Pace {
  u32 resting;
  u32 calls;
  u32 slow_windows;
  u64 returned_at;
  u64 user_time;
};

constinit thread_local Pace pace [[gnu::tls_model("initial-exec")]] = {};

u64 ticks() { return base::HostProbe::cycles(); }

// Such a child has its parent's TLS, where glibc keeps the parent's id, and the runtime its state.
bool is_child_of_vfork() {
  clockid_t clock = 0;
  pthread_getcpuclockid(pthread_self(), &clock);
  return ~(clock >> 3) != jit::system_call(SYS_gettid);
}

[[gnu::noinline]] void judge_window() {
  const u64 gap = pace.user_time / kWindow;
  const u64 limit = longest_gap.load(std::memory_order_relaxed);
  // The margin covers the sandbox's own cost, so that a thread does not go back and forth.
  const u32 slow_windows = gap > 2 * limit ? pace.slow_windows + 1 : 0;
  if (inside()) {
    if (slow_windows >= kSlowWindowsToLeave && !is_child_of_vfork())
      jit::leave_box<jit::kLeaveOutside>();
  } else if (gap <= limit && !is_child_of_vfork()) {
    jit::enter_box();
  }
  pace = {inside() || gap <= limit ? kRestWhileHot : kRestWhileNative, 0, slow_windows, 0, 0};
}

// All their arguments are integers or pointers, so a few longs stand for any of them.
template <class... Longs>
[[gnu::noinline]] long timed_call(long (*wrapper)(Longs...), const char* name, Longs... arguments) {
  if (longest_gap.load(std::memory_order_relaxed) == 0) {
    const long first = std::array{arguments...}[0];
    pace.resting = request().profiled ? jit::opaque(&take_sample)(name, first) : kRestWhileNative;
    return wrapper(arguments...);
  }
  if (pace.returned_at != 0) pace.user_time += ticks() - pace.returned_at;
  const bool window_ends = ++pace.calls > kWindow;
  if (window_ends) judge_window();
  const long result = wrapper(arguments...);
  if (!window_ends) pace.returned_at = ticks();
  return result;
}

template <class Name, class... Longs>
[[gnu::noinline]] long timed(Longs... arguments) {
  auto* wrapper = reinterpret_cast<long (*)(Longs...)>(Next<Name>::get());
  return timed_call(wrapper, Name::get(), arguments...);
}

// This is on the path of each boxed system call, so it makes no frame.
template <class Name, class... Longs>
[[gnu::always_inline]] inline long watched(Longs... arguments) {
  if (pace.resting == 0) return timed<Name>(arguments...);
  --pace.resting;
  void* wrapper = Hidden<Name>::function.load(std::memory_order_relaxed);
  if (wrapper == nullptr) return timed<Name>(arguments...);
  return reinterpret_cast<long (*)(Longs...)>(wrapper)(arguments...);
}

// Waits are rare among a busy loop's calls, so samples would say little of them.
template <class Name, class... Longs>
[[gnu::noinline]] long counted_wait(Longs... arguments) {
  const long ready = watched<Name>(arguments...);
  count_wait(static_cast<int>(ready));
  return ready;
}

template <class Name, class... Longs>
[[gnu::noinline]] long wait_back_in_box(Longs... arguments) {
  if (!is_child_of_vfork()) jit::enter_box();
  return watched<Name>(arguments...);
}

template <class Name, class... Longs>
[[gnu::always_inline]] inline long watched_wait(Longs... arguments) {
  if (inside()) {
    jit::turn.begin();
  } else if (jit::turn.was_cut_short) {
    return wait_back_in_box<Name>(arguments...);
  }
  return is_sampling ? counted_wait<Name>(arguments...) : watched<Name>(arguments...);
}

}  // namespace

void watch_system_calls(bool only_for_gain) {
  const base::Host host = base::HostProbe().measure();
  const base::i64 gap_ns = only_for_gain ? base::Prices::on(host).break_even_gap_ns()
                                         : kNullCallsPerGapOnRequest * host.null_call_ns;
  longest_gap = std::max<u64>(host.cycles_of(gap_ns), 1);
}

PRIVBOX_NAME(NameOfSyscall, syscall);
PRIVBOX_EXPORT long watched_syscall(long, long, long, long, long, long, long) asm("syscall");
long watched_syscall(long number, long a, long b, long c, long d, long e, long f) {
  return watched<NameOfSyscall>(number, a, b, c, d, e, f);
}

#define PRIVBOX_WATCH_WITH(watcher, name)                                            \
  PRIVBOX_NAME(NameOf_##name, name);                                                 \
  PRIVBOX_EXPORT long watched_##name(long, long, long, long, long, long) asm(#name); \
  long watched_##name(long a, long b, long c, long d, long e, long f) {              \
    return preload::watcher<NameOf_##name>(a, b, c, d, e, f);                        \
  }

#define PRIVBOX_WATCH(name) PRIVBOX_WATCH_WITH(watched, name)

PRIVBOX_WATCH_WITH(watched_wait, epoll_wait)
PRIVBOX_WATCH_WITH(watched_wait, epoll_pwait)
PRIVBOX_WATCH_WITH(watched_wait, epoll_pwait2)

// clang-format off
PRIVBOX_WATCH(read) PRIVBOX_WATCH(__read_chk) PRIVBOX_WATCH(readv) PRIVBOX_WATCH(pread)
PRIVBOX_WATCH(pread64) PRIVBOX_WATCH(preadv) PRIVBOX_WATCH(preadv64) PRIVBOX_WATCH(write)
PRIVBOX_WATCH(writev) PRIVBOX_WATCH(pwrite) PRIVBOX_WATCH(pwrite64) PRIVBOX_WATCH(pwritev)
PRIVBOX_WATCH(pwritev64) PRIVBOX_WATCH(recv) PRIVBOX_WATCH(__recv_chk) PRIVBOX_WATCH(recvfrom)
PRIVBOX_WATCH(recvmsg) PRIVBOX_WATCH(recvmmsg) PRIVBOX_WATCH(send) PRIVBOX_WATCH(sendto)
PRIVBOX_WATCH(sendmsg) PRIVBOX_WATCH(sendmmsg) PRIVBOX_WATCH(sendfile) PRIVBOX_WATCH(sendfile64)
PRIVBOX_WATCH(splice) PRIVBOX_WATCH(accept) PRIVBOX_WATCH(accept4) PRIVBOX_WATCH(connect)
PRIVBOX_WATCH(epoll_ctl) PRIVBOX_WATCH(poll)
PRIVBOX_WATCH(ppoll) PRIVBOX_WATCH(select) PRIVBOX_WATCH(pselect) PRIVBOX_WATCH(open)
PRIVBOX_WATCH(open64) PRIVBOX_WATCH(openat) PRIVBOX_WATCH(openat64) PRIVBOX_WATCH(lseek)
PRIVBOX_WATCH(lseek64) PRIVBOX_WATCH(stat) PRIVBOX_WATCH(stat64) PRIVBOX_WATCH(lstat)
PRIVBOX_WATCH(lstat64) PRIVBOX_WATCH(fstat) PRIVBOX_WATCH(fstat64) PRIVBOX_WATCH(fstatat)
PRIVBOX_WATCH(fstatat64) PRIVBOX_WATCH(statx) PRIVBOX_WATCH(access) PRIVBOX_WATCH(fcntl)
PRIVBOX_WATCH(fcntl64) PRIVBOX_WATCH(ioctl) PRIVBOX_WATCH(fsync) PRIVBOX_WATCH(fdatasync)
PRIVBOX_WATCH(fflush) PRIVBOX_WATCH(sched_yield) PRIVBOX_WATCH(getpid) PRIVBOX_WATCH(getppid)
PRIVBOX_WATCH(getuid) PRIVBOX_WATCH(getrandom) PRIVBOX_WATCH(close)
// clang-format on

}  // namespace privbox::preload
