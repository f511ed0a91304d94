// SPDX-License-Identifier: MIT
#include "child.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <iostream>

#include "error.hpp"
#include "launch.hpp"

namespace privbox::cli {
namespace {

// Faults and job control concern this process itself.
constexpr std::array kKept = {SIGKILL, SIGSTOP, SIGCHLD, SIGTSTP, SIGTTIN, SIGTTOU,
                              SIGCONT, SIGILL,  SIGFPE,  SIGSEGV, SIGBUS};
constexpr std::array kFromTerminal = {SIGHUP, SIGINT, SIGQUIT, SIGWINCH};

volatile std::sig_atomic_t watched;

void pass_on(int number, siginfo_t* details, void* /*context*/) {
  // What the terminal sends reaches the child by itself, and what the child sends is not for it.
  const bool is_from_terminal =
      details->si_code == SI_KERNEL && std::ranges::count(kFromTerminal, number) != 0;
  if (is_from_terminal || (details->si_code <= 0 && details->si_pid == watched)) return;
  const int saved_errno = errno;
  details->si_code == SI_QUEUE ? sigqueue(watched, number, details->si_value)
                               : kill(watched, number);
  errno = saved_errno;
}

sigset_t passed_signals() {
  sigset_t passed;
  sigfillset(&passed);
  for (const int number : kKept) sigdelset(&passed, number);
  return passed;
}

void set_action(const struct sigaction& action) {
  const sigset_t passed = passed_signals();
  for (int number = 1; number < NSIG; ++number) {
    if (sigismember(&passed, number) == 1) sigaction(number, &action, nullptr);
  }
}

}  // namespace

pid_t start_child(const std::vector<std::string>& command) {
  const sigset_t passed = passed_signals();
  sigset_t before;
  sigprocmask(SIG_BLOCK, &passed, &before);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  const sighandler_t on_child = signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGCHLD, on_child);
    sigprocmask(SIG_SETMASK, &before, nullptr);
    try {
      execute(command);
    } catch (const Error& error) {
      std::cerr << "privbox: " << error.what() << '\n';
      _exit(error.status());
    }
  }
  if (child < 0) throw Error(kCannotRun, std::string("cannot fork: ") + std::strerror(errno) + ".");
  watched = child;
  struct sigaction action {};
  action.sa_sigaction = pass_on;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_mask = passed;
  set_action(action);
  sigprocmask(SIG_SETMASK, &before, nullptr);
  return child;
}

int wait_for(pid_t child) {
  int status = 0;
  // Orphans come to this process.
  for (pid_t ended = 0; ended != child && (ended >= 0 || errno == EINTR);) ended = wait(&status);
  set_action({});
  return status;
}

bool has_survivors() {
  pid_t ended = 0;
  while ((ended = waitpid(-1, nullptr, WNOHANG)) > 0) continue;
  return ended == 0;
}

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

}  // namespace privbox::cli
