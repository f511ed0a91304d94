// SPDX-License-Identifier: MIT
// An epoll wait ends one turn and begins the next. Any other wait sends what is held.
#include "batching.hpp"

namespace privbox::preload {
namespace {

template <class Block>
int take_turn(int epoll, epoll_event* events, int most, int timeout, Block block) {
  const u32 handlers_before = handlers_run;
  if (is_batching() && (this_thread.loop == nullptr || this_thread.loop->needs_back_end)) {
    const int saved_errno = errno;
    check_first_code();
    if (is_batching()) start_thread();
    errno = saved_errno;
  }
  if (!is_batching()) return block(most, timeout);
  const int count = batch::core::wait(epoll, events, most, timeout, [&](int room, int slice) {
    // A signal that came while the replies were sent has come during the program's wait.
    if (handlers_run != handlers_before && slice != 0) return static_cast<int>(with_errno(-EINTR));
    return block(room, slice);
  });
  if (Loop* loop = own_loop(); loop != nullptr && loop->holds()) {
    // A second thread makes each call dearer, so none starts until there is something to hold.
    if (loop->take_chance() ? keep_watch() : is_watched()) {
      check_new_code(*loop);
    } else {
      const std::scoped_lock locked(*loop);
      loop->look_on();
    }
  }
  return count;
}

}  // namespace

PRIVBOX_EXPORT int epoll_wait(int epoll, epoll_event* events, int most, int timeout) {
  return take_turn(epoll, events, most, timeout, [=](int room, int milliseconds) {
    return PRIVBOX_NEXT(decltype(epoll_wait), epoll_wait)(epoll, events, room, milliseconds);
  });
}

PRIVBOX_EXPORT int epoll_pwait(int epoll, epoll_event* events, int most, int timeout,
                               const sigset_t* mask) {
  return take_turn(epoll, events, most, timeout, [=](int room, int milliseconds) {
    return PRIVBOX_NEXT(decltype(epoll_pwait), epoll_pwait)(epoll, events, room, milliseconds,
                                                            mask);
  });
}

// Its timeout is not cut into slices, so a backlog is the watchdog's to send.
PRIVBOX_EXPORT int epoll_pwait2(int epoll, epoll_event* events, int most, const timespec* timeout,
                                const sigset_t* mask) {
  const bool may_block = timeout == nullptr || timeout->tv_sec != 0 || timeout->tv_nsec != 0;
  return take_turn(epoll, events, most, may_block ? 1 : 0, [=](int room, int) {
    return PRIVBOX_NEXT(decltype(epoll_pwait2), epoll_pwait2)(epoll, events, room, timeout, mask);
  });
}

#define PRIVBOX_WAITS(name) PRIVBOX_BEFORE(name, if (is_batching()) send_own())

// clang-format off
PRIVBOX_WAITS(poll) PRIVBOX_WAITS(__poll_chk) PRIVBOX_WAITS(ppoll) PRIVBOX_WAITS(__ppoll_chk)
PRIVBOX_WAITS(select) PRIVBOX_WAITS(pselect) PRIVBOX_WAITS(nanosleep) PRIVBOX_WAITS(sleep)
PRIVBOX_WAITS(clock_nanosleep) PRIVBOX_WAITS(usleep) PRIVBOX_WAITS(pause) PRIVBOX_WAITS(sigsuspend)
PRIVBOX_WAITS(sigwait) PRIVBOX_WAITS(sigwaitinfo) PRIVBOX_WAITS(sigtimedwait) PRIVBOX_WAITS(wait)
PRIVBOX_WAITS(waitpid) PRIVBOX_WAITS(waitid) PRIVBOX_WAITS(wait4) PRIVBOX_WAITS(pthread_join)
PRIVBOX_WAITS(fsync) PRIVBOX_WAITS(fdatasync) PRIVBOX_WAITS(flock) PRIVBOX_WAITS(getaddrinfo)
// clang-format on

}  // namespace privbox::preload
