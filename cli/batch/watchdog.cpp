// SPDX-License-Identifier: MIT
// A thread that sends the replies of one that has blocked or is computing. It exists only while
// replies are being held, so an idle server has none.
#include "batching.hpp"

namespace privbox::preload {
namespace {

constexpr int kTickMs = 5;
constexpr int kIdleTicks = 200;

struct Watch {
  Lock lock;
  pthread_t thread{};
  std::atomic<bool> is_joinable = false;
  std::atomic<i64> id = 0;
  std::atomic<bool> is_running = false;
  Relaxed<bool> saw_turn;
};

constinit Watch watchdog;

// Not glibc's own signals: setuid waits until each thread has taken one.
class ProgramSignalsBlocked {
 public:
  ProgramSignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ProgramSignalsBlocked(const ProgramSignalsBlocked&) = delete;
  ~ProgramSignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// Returns whether any backlog is left.
bool help_loops(bool is_leaving) {
  bool has_backlog = false;
  Process::for_each_loop([&](Loop& loop) {
    is_leaving ? loop.stop_holding() : loop.send_if_overdue();
    loop.replies().retry_backlog();
    has_backlog |= loop.replies().has_backlog();
  });
  return has_backlog;
}

void* keep_watching(void*) {
  watchdog.id = system_call(SYS_gettid);
  for (int idle = 0; idle < kIdleTicks && watchdog.is_running; ++idle) {
    pause_for(kTickMs);
    if (help_loops(false) || watchdog.saw_turn) idle = 0;
    watchdog.saw_turn = false;
  }
  // A turn that began before this is told to hold no more. A later one starts another thread.
  watchdog.is_running = false;
  help_loops(true);
  return nullptr;
}

// Calls that need a process with one thread fail until the kernel has let go of it too.
void join() {
  if (!watchdog.is_joinable) return;
  int state = 0;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
  pthread_join(watchdog.thread, nullptr);
  pthread_setcancelstate(state, nullptr);
  while (system_call(SYS_tgkill, system_call(SYS_getpid), watchdog.id.load(), 0) == 0) pause_for(1);
  watchdog.is_joinable = false;
}

}  // namespace

bool keep_watch() {
  if (!watchdog.saw_turn) watchdog.saw_turn = true;
  if (watchdog.is_running) return true;
  const int saved_errno = errno;
  // The thread inherits the mask, and so takes none of the program's signals.
  const ProgramSignalsBlocked blocked;
  const std::scoped_lock locked(watchdog.lock);
  if (!watchdog.is_running && !has_stopped) {
    join();
    watchdog.is_running = true;
    watchdog.is_joinable = pthread_create(&watchdog.thread, nullptr, keep_watching, nullptr) == 0;
    if (!watchdog.is_joinable) watchdog.is_running = false;
  }
  errno = saved_errno;
  return watchdog.is_running;
}

bool is_watched() { return watchdog.is_running; }

void stop_watch() {
  // In a fault's handler, the watchdog may be waiting for this thread's lock.
  if (!watchdog.is_joinable || this_thread.locks != 0 || !owns_memory()) return;
  const ProgramSignalsBlocked blocked;
  const std::scoped_lock locked(watchdog.lock);
  watchdog.is_running = false;
  join();
  // Nobody else may be left to send a backlog.
  deliver_everything();
}

void forget_watch() { new (&watchdog) Watch; }

}  // namespace privbox::preload
