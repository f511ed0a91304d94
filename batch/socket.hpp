// SPDX-License-Identifier: MIT
// What is known of each descriptor. An idle socket has these 64 bytes, and no buffer.
#pragma once

#include <sys/epoll.h>

#include "kernel_socket.hpp"
#include "relaxed.hpp"

namespace privbox::batch::core {

class Loop;
struct Buffer;

// How many chances to batch a socket lets pass, when it is new or has moved much at once. Asking
// the kernel about it would cost a short or a bulk connection more than it could gain.
inline constexpr u8 kRest = 16;

struct alignas(64) Socket {
  enum class Kind : u8 { unknown, unchecked, stream, passed_through };

  bool is_known() const { return kind != Kind::unknown; }

  // Whether this chance to batch it should be taken.
  bool is_worth_batching(int fd, bool eager) {
    if (kind != Kind::unchecked && kind != Kind::stream) return false;
    if (const u8 left = rest; left != 0 && !eager) {
      rest = left - 1;
      return false;
    }
    if (Kind seen = Kind::unchecked; kind == seen) {
      kind.compare_exchange_strong(seen, is_bare_stream(fd) ? Kind::stream : Kind::passed_through);
    }
    return kind == Kind::stream;
  }

  // What was done to the socket before this is seen by whoever claims it afterwards.
  void pass_through() {
    if (is_known()) kind = Kind::passed_through;
  }

  // The claimant checks `kind` and `reader` again, which others set before they look at `holder`.
  bool claim(Loop* loop) {
    Loop* current = holder.load(std::memory_order_relaxed);
    return current == loop || (current == nullptr && holder.compare_exchange_strong(current, loop));
  }

  void release_if_empty() {
    if (unsent == nullptr && unread == nullptr) holder.store(nullptr, std::memory_order_release);
  }

  void spend(u64 size) { credit = credit - std::min<u64>(credit, charge_for(size)); }

  int take_late_error() {
    const int error = late_error;
    if (error != 0) late_error = 0;
    return error;
  }

  // The loop that has buffers for it, and whose lock guards them.
  std::atomic<Loop*> holder;
  Buffer* unsent;
  Buffer* unread;

  // The only loop that has read it, or the socket's own address once there has been another reader.
  std::atomic<const void*> reader;

  // The program's registration, while the kernel has ours in its place.
  Relaxed<u64> data;
  Relaxed<int> epoll;
  Relaxed<u32> interest;  // 0 if there is none
  Relaxed<bool> reported;

  std::atomic<Kind> kind;
  Relaxed<bool> may_read_ahead;
  Relaxed<u8> rest;
  Relaxed<int> late_error;  // of a call that was made for the program
  Relaxed<u32> credit;      // room that the kernel's send buffer is known to have
};

class Sockets {
 public:
  Socket* find(int fd) const {
    const u32 page = static_cast<u32>(fd) / kPerPage;
    Socket* first = page < pages_.size() ? pages_[page].load(std::memory_order_acquire) : nullptr;
    return first != nullptr ? first + fd % kPerPage : nullptr;
  }

  // Null past 2^20 descriptors, or with no memory. Such a socket is not batched.
  Socket* find_or_make(int fd) {
    const u32 page = static_cast<u32>(fd) / kPerPage;
    if (page < pages_.size() && pages_[page] == nullptr) {
      const u64 fresh = map_pages(kPerPage * sizeof(Socket));
      Socket* none = nullptr;
      if (fresh != 0 && !pages_[page].compare_exchange_strong(none, pointer_to<Socket>(fresh))) {
        unmap_pages(fresh, kPerPage * sizeof(Socket));
      }
    }
    return find(fd);
  }

  template <class Visit>
  void for_each_known(Visit visit) const {
    for (u32 page = 0; page < pages_.size(); ++page) {
      Socket* first = pages_[page];
      for (u32 index = 0; first != nullptr && index < kPerPage; ++index) {
        if (first[index].is_known()) visit(page * kPerPage + index, first[index]);
      }
    }
  }

 private:
  static constexpr u32 kPerPage = 1024;
  std::array<std::atomic<Socket*>, 1024> pages_{};
};

constinit inline Sockets sockets;

}  // namespace privbox::batch::core
