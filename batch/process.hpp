// SPDX-License-Identifier: MIT
// The process's loops, and what a fork, a thread's end and the process's end do to them.
#pragma once

#include <pthread.h>

#include <new>

#include "../base/stats_line.hpp"
#include "loop.hpp"

namespace privbox::batch::core {

class Process {
 public:
  // Only the first call counts.
  static void configure(Choice (*choose)() = [] { return requested_choice(); }) {
    [[maybe_unused]] static const bool done = (set_up(choose()), true);
  }

  static Choice choice() { return choice_; }

  // Gives the calling thread a loop, unless batching is off.
  static Failure start_thread() {
    if (choice_ == Choice::off) return {};
    if (this_thread.loop == nullptr) {
      Loop* loop = find_or_make_loop();
      if (loop == nullptr) return fail(ENOMEM, "there is no memory for its buffers");
      this_thread.loop = loop;
      pthread_setspecific(thread_end_, loop);
    }
    this_thread.loop->needs_back_end = false;
    return this_thread.loop->back_end().open(choice_);
  }

  static void stop_thread() {
    Loop* loop = this_thread.loop;
    if (loop == nullptr) return;
    {
      const std::scoped_lock locked(*loop);
      loop->deliver_all();
    }
    loop->back_end().close();
    this_thread.loop = nullptr;
    loop->is_in_use = false;
  }

  // Locks each in turn. Does nothing in a handler that interrupted the core.
  template <class Visit>
  static void for_each_loop(Visit visit) {
    if (this_thread.locks != 0) return;
    for (Loop* loop = loops_; loop != nullptr; loop = loop->next) {
      const std::scoped_lock locked(*loop);
      visit(*loop);
    }
  }

  static void deliver_all() {
    for_each_loop([](Loop& loop) { loop.deliver_all(); });
  }

  static void stop() {
    has_stopped = true;
    deliver_all();
  }

  static BatchFigures figures(i64 pid) {
    BatchFigures all{name_of(last_back_end)};
    for (Loop* loop = loops_; loop != nullptr && pid == pid_; loop = loop->next) {
      all.calls += loop->batched_calls;
    }
    return all;
  }

 private:
  static void set_up(Choice choice) {
    choice_ = choice;
    least_ = requested_least();
    pid_ = system_call(SYS_getpid);
    if (choice == Choice::off) return;
    pthread_key_create(&thread_end_, [](void*) { stop_thread(); });
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
    std::atexit(stop);
  }

  static Loop* find_or_make_loop() {
    for (Loop* loop = loops_; loop != nullptr; loop = loop->next) {
      if (!loop->is_in_use.exchange(true)) return loop;
    }
    void* pages = pointer_to<void>(map_pages(sizeof(Loop)));
    if (pages == nullptr) return nullptr;
    Loop* loop = new (pages) Loop(least_);
    loop->next = loops_;
    while (!loops_.compare_exchange_weak(loop->next, loop)) {
    }
    return loop;
  }

  static void before_fork() {
    deliver_all();
    is_locked_for_fork_ = this_thread.loop != nullptr && this_thread.locks == 0;
    if (is_locked_for_fork_) this_thread.loop->lock();
  }

  static void after_fork() {
    if (is_locked_for_fork_) this_thread.loop->unlock();
  }

  // The other threads' loops may be in any state, and what they hold is the parent's to send.
  static void after_fork_in_child() {
    pid_ = system_call(SYS_getpid);
    Loop* own = this_thread.loop;
    sockets.for_each_known([own](int, Socket& socket) {
      if (socket.holder == nullptr || socket.holder == own) return;
      socket.unsent = socket.unread = nullptr;
      socket.holder = nullptr;
    });
    loops_ = own;
    if (own != nullptr) {
      own->next = nullptr;
      own->batched_calls = 0;
      own->back_end().forget();
      own->needs_back_end = true;
    }
    after_fork();
  }

  constinit static inline Relaxed<Choice> choice_;
  constinit static inline u32 least_ = 0;
  constinit static inline i64 pid_ = 0;
  constinit static inline pthread_key_t thread_end_ = 0;
  constinit static inline std::atomic<Loop*> loops_;
  constinit static inline thread_local bool is_locked_for_fork_ = false;
};

}  // namespace privbox::batch::core
