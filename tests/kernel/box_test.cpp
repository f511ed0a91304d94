// SPDX-License-Identifier: MIT
#include "box_test.hpp"

#include <grp.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/time.h>

#include <filesystem>
#include <fstream>

namespace harness {

constexpr int skipped = 77;

pid_t spawn(const std::function<void()>& body) {
  fflush(nullptr);
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  fflush(nullptr);
  if (testing::Test::HasFailure()) _exit(1);
  _exit(testing::Test::IsSkipped() ? skipped : 0);
}

int finish(pid_t child) {
  pollfd ended{static_cast<int>(syscall(SYS_pidfd_open, child, 0)), POLLIN, 0};
  if (TEMP_FAILURE_RETRY(poll(&ended, 1, 600'000)) == 0) {
    ADD_FAILURE() << "the child did not end: "
                  << read_file("/proc/" + std::to_string(child) + "/stat");
    kill(child, SIGKILL);
  }
  close(ended.fd);
  int status = -1;
  waitpid(child, &status, __WALL);
  return status;
}

void dismiss(pid_t child) {
  kill(child, SIGKILL);
  finish(child);
}

static bool is_own_child(const std::filesystem::path& process) {
  const std::string mine = "PPid:\t" + std::to_string(getpid());
  std::ifstream status(process / "status");
  for (std::string line; std::getline(status, line);) {
    if (line == mine) return true;
  }
  return false;
}

// A subreaper's children, once the one that it made has gone, are what that one left.
static void expect_no_orphans() {
  siginfo_t unused{};
  while (waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0) {
    for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
      if (!is_own_child(entry.path())) continue;
      const pid_t orphan = std::stoi(entry.path().filename());
      ADD_FAILURE() << "the test left process " << orphan << " behind";
      dismiss(orphan);
    }
  }
}

void test_in_child(void (*body)()) {
  ASSERT_EQ(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
  const int status = in_child(body);
  expect_no_orphans();
  if (status == W_EXITCODE(skipped, 0)) GTEST_SKIP();
  EXPECT_EQ(status, 0);
}

void handle(int signal, Handler handler, int flags) {
  struct sigaction action {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | flags;
  ASSERT_EQ(sigaction(signal, &action, nullptr), 0);
}

void tick_every(long microseconds) {
  const itimerval timer{{0, microseconds}, {0, microseconds}};
  ASSERT_EQ(setitimer(ITIMER_REAL, &timer, nullptr), 0);
}

void wait_until(const std::function<bool()>& condition) {
  while (!condition()) usleep(1000);
}

void wait_until_asleep(pid_t task) {
  const std::string path = "/proc/" + std::to_string(task) + "/stat";
  wait_until([&] { return read_file(path).find(") S ") != std::string::npos; });
}

void pin_to_cpu(int cpu) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  ASSERT_EQ(sched_setaffinity(0, sizeof cpus, &cpus), 0);
}

void become_nobody() {
  ASSERT_EQ(setgroups(0, nullptr), 0);
  ASSERT_EQ(setgid(65534), 0);
  ASSERT_EQ(setuid(65534), 0);
}

void install_filter(std::vector<sock_filter> filter, uint32_t flags) {
  const sock_fprog program{static_cast<uint16_t>(filter.size()), filter.data()};
  ASSERT_EQ(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program), 0);
}

Sysctl::~Sysctl() { std::ofstream(path_) << before_; }

}  // namespace harness
