// SPDX-License-Identifier: MIT
// One thread's turn: send what is held, wait, read the ready sockets ahead, hold the replies.
#pragma once

#include <chrono>
#include <mutex>

#include "../base/lock.hpp"
#include "back_end.hpp"
#include "pacing.hpp"
#include "requests.hpp"

namespace privbox::batch::core {

struct ThisThread {
  Loop* loop;
  Relaxed<u32> locks;             // not 0 in a handler that interrupted the core
  Relaxed<u64> deferred_signals;  // blocked until the last lock is given up
};

constinit inline thread_local ThisThread this_thread [[gnu::tls_model("initial-exec")]] = {};

// Once set, no turn is batched again.
constinit inline std::atomic<bool> has_stopped;

// Any thread may lock a loop and finish its work on a socket, so loops are reused and never freed.
class Loop {
 public:
  explicit Loop(u32 least) : least_(least) {}

  void lock() {
    this_thread.locks = this_thread.locks + 1;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    lock_.lock();
  }

  void unlock() {
    lock_.unlock();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    this_thread.locks = this_thread.locks - 1;
    if (const u64 deferred = this_thread.deferred_signals;
        deferred != 0 && this_thread.locks == 0) {
      this_thread.deferred_signals = 0;
      system_call(SYS_rt_sigprocmask, SIG_UNBLOCK, address_of(&deferred), 0, sizeof deferred);
    }
  }

  // These two take the lock. `block(most, timeout)` is epoll_wait into `events`.
  template <class Block>
  int wait(int epoll, std::span<epoll_event> events, int timeout, Block block) {
    const auto [owed, has_backlog] = end_turn(epoll);
    // When not all fit, the kernel's events and ours take turns.
    int most = static_cast<int>(events.size());
    if (owed < most || (++crowded_waits_ & 1) != 0) most -= std::min(owed, most);
    int count = 0;
    if (most != 0) {
      count = block_while_sending(owed != 0 ? 0 : timeout, has_backlog,
                                  [&](int slice) { return block(most, slice); });
    }
    return count < 0 ? count : begin_turn(epoll, events, count);
  }

  template <class Block>
  int block_while_sending(int timeout, bool has_backlog, Block block) {
    constexpr int kRetryMs = 10;
    while (has_backlog && (timeout < 0 || timeout > kRetryMs)) {
      const auto start = std::chrono::steady_clock::now();
      if (const int count = block(kRetryMs); count != 0) return count;
      const std::scoped_lock locked(*this);
      replies_.retry_backlog();
      has_backlog = replies_.has_backlog();
      const auto spent = std::chrono::steady_clock::now() - start;
      if (timeout > 0) timeout -= std::min<i64>(timeout, spent / std::chrono::milliseconds(1));
    }
    return block(timeout);
  }

  // The rest need the lock.

  bool hold(int fd, Socket& socket, Parts parts, u64 size) {
    send_if_overdue();
    if (!(holds_ || looks_on_) || !socket.is_worth_batching(fd, is_eager())) return false;
    had_chance_ = true;
    if (!holds_ || !socket.claim(this)) return false;
    if (!replies_.has_place_for(socket, size)) {
      send();
      if (!socket.claim(this)) return false;
    }
    if (socket.kind != Socket::Kind::stream || !replies_.has_place_for(socket, size) ||
        !Replies::has_credit(fd, socket, size)) {
      socket.release_if_empty();
      return false;
    }
    if (replies_.empty()) pacing_.begin_group(__builtin_ia32_rdtsc());
    pacing_.count_write();
    replies_.hold(fd, socket, parts);
    socket.spend(size);
    count_call();
    return true;
  }

  i64 take(Socket& socket, void* data, u64 size, int flags) {
    count_call();
    const i64 result = requests_.take(socket, static_cast<char*>(data), size, flags);
    send_if_overdue();
    return result;
  }

  void send() {
    if (!replies_.empty()) replies_.send_held(transfers());
  }

  void send_if_overdue() {
    if (replies_.empty() || !pacing_.is_due(__builtin_ia32_rdtsc())) return;
    holds_ = holds_ && may_hold();
    send();
  }

  // Until the next wait.
  void stop_holding() {
    holds_ = looks_on_ = false;
    send();
  }

  // The same, but it still notes the chances that it misses.
  void look_on() {
    stop_holding();
    looks_on_ = true;
  }

  // Afterwards the kernel has all that was written, but for a shortage of its memory.
  bool flush() {
    send();
    replies_.for_each_with_backlog([this](Socket& socket) { replies_.force(socket); });
    return !replies_.has_backlog();
  }

  void deliver_all() {
    stop_holding();
    replies_.for_each_with_backlog([this](Socket& socket) { replies_.deliver(socket); });
  }

  Replies& replies() { return replies_; }
  Requests& requests() { return requests_; }
  BackEnd& back_end() { return back_end_; }
  bool holds() const { return holds_; }

  // For its own thread: whether a write could have been held since it last asked.
  bool take_chance() { return std::exchange(had_chance_, false) || is_eager(); }

  Relaxed<u64> batched_calls;
  Relaxed<bool> needs_back_end;
  std::atomic<bool> is_in_use = true;
  Loop* next = nullptr;

 private:
  struct Transfers {
    void operator()(Direction direction, std::span<Transfer> group) const {
      if (this_thread.loop != loop) return transfer_by_calls(direction, group);
      loop->back_end_.transfer(direction, group, loop->is_eager());
    }
    Loop* loop;
  };

  Transfers transfers() { return {this}; }

  bool is_eager() const { return least_ == 1; }
  bool may_hold() const { return pacing_.may_hold() || is_eager(); }

  void count_call() { batched_calls = batched_calls + 1; }

  std::pair<int, bool> end_turn(int epoll) {
    const std::scoped_lock locked(*this);
    replies_.retry_backlog();
    send_if_overdue();
    stop_holding();
    return {requests_.end_turn(epoll), replies_.has_backlog()};
  }

  int begin_turn(int epoll, std::span<epoll_event> events, int count) {
    const std::scoped_lock locked(*this);
    count = requests_.add_events(epoll, events, count);
    if (std::cmp_less(count, least_) || has_stopped) return count;
    pacing_.begin_turn();
    holds_ = may_hold();
    requests_.read_ahead(events.first(count), is_eager(), transfers());
    return count;
  }

  Lock lock_;
  u32 least_;
  Relaxed<bool> holds_;
  bool looks_on_ = false;
  bool had_chance_ = false;
  u32 crowded_waits_ = 0;
  Pacing pacing_;
  BackEnd back_end_;
  Replies replies_{buffers_};
  Requests requests_{this, buffers_};
  Buffers buffers_;
};

}  // namespace privbox::batch::core
