// SPDX-License-Identifier: MIT
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <stdexcept>

#include "workloads.hpp"

namespace bench {

void known_loop(int count) {
  long turns = static_cast<long>(count) * known_loop_instructions / 2;
  asm volatile("1: dec %0; jnz 1b" : "+r"(turns) : : "cc");
}

void rare_calls(int count) {
  static std::array<unsigned char, 65536> bytes;
  for (int i = 0; i < count; ++i) {
    unsigned hash = getppid();
    for (unsigned char& byte : bytes) byte = hash = hash * 31 + bytes[hash % bytes.size()];
  }
}

void forbid_reboot() {
  std::array<sock_filter, 4> filter{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                     BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_reboot, 0, 1),
                                     BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
                                     BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{filter.size(), filter.data()};
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  check(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
}

void null_calls(int count) {
  for (int i = 0; i < count; ++i) getppid();
}

void null_requests(Ring& ring, int count) {
  for (int done = 0; done < count;) {
    for (int i = 0; i < ring_batch; ++i) io_uring_prep_nop(ring.next());
    ring.exchange(ring_batch, [&](const io_uring_cqe&) { ++done; });
  }
}

SocketPair::SocketPair(size_t size) : sent_(size, 'x'), received_(size, '\0') {
  std::array<int, 2> ends{};
  check(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "socketpair");
  writer_ = File(ends[0]);
  reader_ = File(ends[1]);
}

void SocketPair::transfer(int count) {
  const auto size = static_cast<ssize_t>(sent_.size());
  for (int i = 0; i < count; ++i) {
    if (write(writer_.get(), sent_.data(), size) != size ||
        read(reader_.get(), received_.data(), size) != size) {
      throw std::runtime_error("short transfer");
    }
  }
  if (received_ != sent_) throw std::runtime_error("wrong data");
}

void SocketPair::transfer(Ring& ring, int count) {
  constexpr int writer = 0;
  constexpr int reader = 1;
  for (int done = 0; done < 2 * count;) {
    for (int i = 0; i < ring_batch / 2; ++i) {
      io_uring_sqe* request = ring.next();
      io_uring_prep_send(request, writer, sent_.data(), sent_.size(), 0);
      request->flags = IOSQE_FIXED_FILE;
      request = ring.next();
      io_uring_prep_recv(request, reader, received_.data(), received_.size(), 0);
      request->flags = IOSQE_FIXED_FILE;
    }
    ring.exchange(ring_batch, [&](const io_uring_cqe& completion) {
      if (completion.res != std::ssize(sent_)) throw std::runtime_error("short transfer");
      ++done;
    });
  }
  if (received_ != sent_) throw std::runtime_error("wrong data");
}

}  // namespace bench
