// SPDX-License-Identifier: MIT
// The steps that start, end or restrict a process.
#include <dirent.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "server.h"

// Not by waitpid alone, which would send what is held.
static void await(pid_t child) {
  int status = -1;
  CHECK(child > 0 && wait3(&status, 0, NULL) == child && status == 0);
}

// bash, since sh can name only ten descriptors.
static char** echo_command(struct client* c) {
  static char script[600];
  static char* command[] = {"/bin/bash", "-c", script, NULL};
  snprintf(script, sizeof script, "printf \"%s\" >&%d", c->text, c->fd);
  return command;
}

static void write_in_child(struct client* c, pid_t child) {
  if (child != 0) return await(child);
  step_write(c);
  _exit(0);
}

STEP(fork) { write_in_child(c, fork()); }
STEP(bare_fork) { write_in_child(c, syscall(SYS_fork)); }

STEP(vfork) {
  char** command = echo_command(c);
  const pid_t child = vfork();
  if (child == 0) _exit(execv(command[0], command));
  await(child);
}

STEP(spawn) {
  pid_t child = 0;
  CHECK(posix_spawn(&child, "/bin/bash", NULL, NULL, echo_command(c), environ) == 0);
  await(child);
}

STEP(system) {
  char line[700];
  snprintf(line, sizeof line, "bash -c '%s'", echo_command(c)[2]);
  CHECK(system(line) == 0);
}

STEP(exec) { execv("/bin/bash", echo_command(c)); }
STEP(exit) { exit(3); }
STEP(_exit) { _exit(4); }
STEP(pthread_exit) { pthread_exit(NULL); }

STEP(abort) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  abort();
}

// The kernel refuses this to a process with a second thread.
STEP(unshare) { CHECK(unshare(CLONE_VM) == 0); }
STEP(unshare_files) { CHECK(unshare(CLONE_FILES) == 0); }

// glibc has each thread make the call.
STEP(setuid) { CHECK(setuid(getuid()) == 0); }

STEP(no_new_privs) { CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0); }

// Checks that no thread was left out by the step above.
STEP(all_restricted) {
  DIR* tasks = opendir("/proc/self/task");
  for (struct dirent* task; (task = readdir(tasks)) != NULL;) {
    char text[8192] = {0};
    snprintf(text, sizeof text, "/proc/self/task/%s/status", task->d_name);
    const int file = task->d_name[0] != '.' ? open(text, O_RDONLY) : -1;
    if (file < 0) continue;
    CHECK(read(file, text, sizeof text - 1) < 0 || strstr(text, "NoNewPrivs:\t1") != NULL);
    close(file);
  }
  closedir(tasks);
}

static void* wait_for_ever(void* raw_events) {
  const int epoll = epoll_create1(0);
  struct epoll_event event = {.events = *(unsigned*)raw_events};
  CHECK(epoll_ctl(epoll, EPOLL_CTL_ADD, socket(AF_UNIX, SOCK_DGRAM, 0), &event) == 0);
  for (;;) epoll_wait(epoll, &event, 1, -1);
}

static pthread_t start_loop(const unsigned* events) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, wait_for_ever, (void*)events) == 0);
  return thread;
}

static void cancel(pthread_t thread) {
  void* result = NULL;
  CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, &result) == 0);
  CHECK(result == PTHREAD_CANCELED);
}

STEP(cancel) { cancel(start_loop(&(unsigned){EPOLLIN})); }

static int first_object(struct dl_phdr_info* object, size_t size, void* data) { return 1; }

// A child needs the loader's lock, whatever another thread's loop was doing at the fork.
STEP(forks_beside_a_loop) {
  const pthread_t thread = start_loop(&(unsigned){EPOLLOUT});
  for (int round = 0; round < 150; ++round) {
    const pid_t child = fork();
    if (child == 0) _exit(dl_iterate_phdr(first_object, NULL) != 1);
    await(child);
  }
  cancel(thread);
}

static void install_filter(const int* numbers, int count, unsigned if_listed, unsigned otherwise) {
  struct sock_filter steps[64] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
  for (int at = 0; at < count; ++at) {
    steps[1 + at] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, numbers[at], count - at, 0);
  }
  steps[count + 1] = (struct sock_filter)BPF_STMT(BPF_RET, otherwise);
  steps[count + 2] = (struct sock_filter)BPF_STMT(BPF_RET, if_listed);
  step_no_new_privs(NULL);
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){count + 3, steps}) == 0);
}

STEP(deny_uring) {
  const int denied[] = {SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register};
  install_filter(denied, 3, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
}

// What this server needs, and the last two for the stats line.
STEP(allow_few) {
  const int allowed[] = {SYS_read,       SYS_write, SYS_close,        SYS_epoll_wait,
                         SYS_epoll_ctl,  SYS_poll,  SYS_brk,          SYS_timer_settime,
                         SYS_exit_group, SYS_futex, SYS_rt_sigreturn, SYS_rt_sigprocmask,
                         SYS_getpid,     SYS_fstat};
  install_filter(allowed, sizeof allowed / sizeof *allowed, SECCOMP_RET_ALLOW,
                 SECCOMP_RET_KILL_PROCESS);
}

// With SCRIPTED_FILTER set, this program only runs its arguments under that filter.
__attribute__((constructor)) static void run_filtered(int argc, char** argv) {
  if (getenv("SCRIPTED_FILTER") == NULL) return;
  unsetenv("SCRIPTED_FILTER");
  step_deny_uring(NULL);
  CHECK(argc > 1 && execv(argv[1], argv + 1) == 0);
}
