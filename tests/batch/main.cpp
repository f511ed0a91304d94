// SPDX-License-Identifier: MIT
// Skips the back end `uring` where the kernel refuses a ring to anyone.
#include <linux/io_uring.h>
#include <sys/syscall.h>

#include <csignal>

#include "../library/support.hpp"

namespace {

// A child tries, since a seccomp filter may kill for it.
bool offers_uring() {
  return status_of([] {
           io_uring_params wanted{};
           wanted.flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN;
           return syscall(SYS_io_uring_setup, 1, &wanted) < 0;
         }) == 0;
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const char* back_end = std::getenv("PRIVBOX_BATCH");
  if (back_end != nullptr && std::string_view(back_end) == "uring" && !offers_uring()) {
    std::puts("Skipped: this machine has no io_uring.");
    return 77;
  }
  std::signal(SIGPIPE, SIG_IGN);
  return RUN_ALL_TESTS();
}
