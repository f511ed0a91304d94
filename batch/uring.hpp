// SPDX-License-Identifier: MIT
// Back end `uring`: one submission for a group. With MSG_DONTWAIT the kernel finishes each entry
// before it takes the next, so nothing is in flight between two groups.
#pragma once

#include <liburing.h>

#include "transfer.hpp"

namespace privbox::batch::core {

// Only the thread that opened it may use it.
class Ring {
 public:
  Failure open() {
    constexpr unsigned kFlags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN |
                                IORING_SETUP_SUBMIT_ALL | IORING_SETUP_R_DISABLED;
    if (const int error = io_uring_queue_init(kLargestGroup, &ring_, kFlags)) return explain(error);
    if (const int error = confine(); error < 0) {
      io_uring_queue_exit(&ring_);
      return explain(error);
    }
    // The thread keeps it by its registration, so the program never meets the descriptor.
    system_call(SYS_close, ring_.ring_fd);
    ring_.ring_fd = -1;
    state_ = State::working;
    return {};
  }

  void close() {
    if (state_ != State::closed) io_uring_queue_exit(&ring_);
    forget();
  }

  // The child of a fork has neither the memory nor the registration.
  void forget() { state_ = State::closed; }

  bool works() const { return state_ == State::working; }

  // Returns how many were made. If not all, the ring is out of use: it still holds the rest.
  std::size_t transfer(Direction direction, std::span<Transfer> group) {
    for (Transfer& one : group) {
      io_uring_sqe* entry = io_uring_get_sqe(&ring_);
      if (direction == Direction::send) {
        io_uring_prep_send(entry, one.fd, one.data, one.size, flags_for(direction));
      } else {
        io_uring_prep_recv(entry, one.fd, one.data, one.size, flags_for(direction));
      }
      io_uring_sqe_set_data(entry, &one);
    }
    const std::size_t made = std::max(io_uring_submit(&ring_), 0);
    for (std::size_t reaped = 0; reaped < made;) {
      io_uring_cqe* done = nullptr;
      if (io_uring_wait_cqe(&ring_, &done) != 0) continue;
      static_cast<Transfer*>(io_uring_cqe_get_data(done))->result = done->res;
      io_uring_cqe_seen(&ring_, done);
      ++reaped;
    }
    if (made != group.size()) state_ = State::stuck;
    return made;
  }

 private:
  // A ring bypasses seccomp, so this one can only send and receive.
  int confine() {
    std::array<io_uring_restriction, 3> allowed{};
    allowed[0].opcode = allowed[1].opcode = IORING_RESTRICTION_SQE_OP;
    allowed[0].sqe_op = IORING_OP_SEND;
    allowed[1].sqe_op = IORING_OP_RECV;
    allowed[2].opcode = IORING_RESTRICTION_REGISTER_OP;
    allowed[2].register_op = IORING_REGISTER_RING_FDS;
    const int fd = ring_.ring_fd;
    int result = io_uring_ring_dontfork(&ring_);
    if (result >= 0) {
      result = io_uring_register(fd, IORING_REGISTER_RESTRICTIONS, allowed.data(), allowed.size());
    }
    if (result >= 0) result = io_uring_register(fd, IORING_REGISTER_ENABLE_RINGS, nullptr, 0);
    return result >= 0 ? io_uring_register_ring_fd(&ring_) : result;
  }

  static Failure explain(int error) {
    switch (-error) {
      case ENOSYS: return fail(error, "this kernel has no io_uring, or a filter hides it");
      case EPERM:
      case EACCES:
        return fail(error, "io_uring is turned off, by kernel.io_uring_disabled or by a policy");
      case EINVAL: return fail(error, "this kernel's io_uring is older than that of Linux 6.1");
      default: return fail(error, "io_uring cannot make a ring: ", error_text(error));
    }
  }

  enum class State : u8 { closed, working, stuck };

  io_uring ring_{};
  State state_ = State::closed;
};

}  // namespace privbox::batch::core
