// SPDX-License-Identifier: MIT
// The guest's init: mounts the host's files under a writable layer, runs the job that tools/vm
// put in the initramfs, and relays its streams and its exit status.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

// A frame on the stream port. vm.py has the same numbers.
enum { FRAME_INPUT, FRAME_OUTPUT, FRAME_ERROR, FRAME_STATUS, FRAME_READY };
enum { FRAME_CAPACITY = 16384 };
struct Frame {
  uint32_t kind;
  uint32_t size;
  char data[FRAME_CAPACITY];
};
static const size_t frame_header = 2 * sizeof(uint32_t);

struct Job {
  const char* directory;
  char** environment;
  char** arguments;
};

// The death of init is a panic, which tools/vm reports with this line.
static void require(int ok, const char* what) {
  if (ok) return;
  perror(what);
  _exit(1);
}

static int write_all(int fd, const void* data, size_t size) {
  for (const char* at = data; size > 0;) {
    const ssize_t done = write(fd, at, size);
    if (done <= 0) return 0;
    at += done;
    size -= done;
  }
  return 1;
}

static int read_all(int fd, void* data, size_t size) {
  for (char* at = data; size > 0;) {
    const ssize_t done = read(fd, at, size);
    if (done <= 0) return 0;
    at += done;
    size -= done;
  }
  return 1;
}

static void send_frame(int port, const struct Frame* frame) {
  require(write_all(port, frame, frame_header + frame->size), "writing to the host");
}

// Reads a count and that many strings, each ended by a zero byte.
static char** read_strings(FILE* file) {
  char* text = NULL;
  size_t capacity = 0;
  require(getdelim(&text, &capacity, 0, file) > 0, "reading the job");
  const size_t count = strtoul(text, NULL, 10);
  free(text);
  char** strings = calloc(count + 1, sizeof *strings);
  require(strings != NULL, "reading the job");
  for (size_t i = 0; i < count; i++) {
    capacity = 0;
    require(getdelim(&strings[i], &capacity, 0, file) > 0, "reading the job");
  }
  return strings;
}

static struct Job read_job(void) {
  FILE* file = fopen("/job", "re");
  require(file != NULL, "/job");
  struct Job job;
  char** directory = read_strings(file);
  job.directory = directory[0];
  free(directory);
  job.environment = read_strings(file);
  job.arguments = read_strings(file);
  require(fclose(file) == 0, "/job");
  return job;
}

static int try_mount(const char* type, const char* target, const char* options) {
  mkdir(target, 0755);
  return mount(type, target, type, 0, options) == 0;
}

static void must_mount(const char* type, const char* target, const char* options) {
  require(try_mount(type, target, options), target);
}

/* QEMU has only its caller's rights, but programs expect root's home to be writable. */
static void replace_closed_home(void) {
  const int home = open("/host/root", O_RDONLY | O_DIRECTORY);
  if (home >= 0) {
    close(home);
    return;
  }
  require(mkdir("/layer/root/root", 0700) == 0 &&
              setxattr("/layer/root/root", "trusted.overlay.opaque", "y", 1, 0) == 0,
          "making /root");
}

static void mount_everything(void) {
  must_mount("9p", "/host", "trans=virtio,version=9p2000.L,cache=loose,msize=512000");
  must_mount("tmpfs", "/layer", "size=90%");
  const char* layers[] = {"/layer/root", "/layer/root.work", "/layer/shm", "/layer/shm.work"};
  for (size_t i = 0; i < sizeof layers / sizeof *layers; i++) mkdir(layers[i], 0755);
  chmod("/layer/shm", 01777);
  replace_closed_home();
  must_mount("overlay", "/new", "lowerdir=/host,upperdir=/layer/root,workdir=/layer/root.work");
  must_mount("proc", "/new/proc", NULL);
  must_mount("sysfs", "/new/sys", NULL);
  must_mount("devtmpfs", "/new/dev", NULL);
  must_mount("devpts", "/new/dev/pts", "ptmxmode=666");
  if (!try_mount("overlay", "/new/dev/shm",
                 "lowerdir=/host/dev/shm,upperdir=/layer/shm,workdir=/layer/shm.work")) {
    must_mount("tmpfs", "/new/dev/shm", NULL);
  }
  try_mount("cgroup2", "/new/sys/fs/cgroup", NULL);
  try_mount("tracefs", "/new/sys/kernel/tracing", NULL);
  try_mount("securityfs", "/new/sys/kernel/security", NULL);
  try_mount("debugfs", "/new/sys/kernel/debug", NULL);
  require(chdir("/new") == 0 && mount(".", "/", NULL, MS_MOVE, NULL) == 0 && chroot(".") == 0,
          "changing the root");
  require(symlink("/proc/self/fd", "/dev/fd") == 0 && symlink("fd/0", "/dev/stdin") == 0 &&
              symlink("fd/1", "/dev/stdout") == 0 && symlink("fd/2", "/dev/stderr") == 0,
          "/dev/fd");
}

static void raise_loopback(void) {
  struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
  const int fd = socket(AF_INET, SOCK_DGRAM, 0);
  require(ioctl(fd, SIOCSIFFLAGS, &request) == 0, "raising loopback");
  close(fd);
}

// A port appears a moment after its driver. Its number is the one on QEMU's command line.
static int open_port(const char* path) {
  for (;;) {
    const int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd >= 0) {
      struct pollfd connected = {.fd = fd, .events = POLLOUT};
      while (poll(&connected, 1, -1) < 0 || (connected.revents & POLLHUP)) usleep(1000);
      return fd;
    }
    usleep(1000);
  }
}

// Shows the host that the kernel still schedules.
static void answer_pings(int port) {
  const struct sched_param highest = {.sched_priority = 99};
  sched_setscheduler(0, SCHED_FIFO, &highest);
  char ping = 0;
  while (read_all(port, &ping, 1) && write_all(port, &ping, 1)) {
  }
  _exit(0);
}

static void relay_input(int port, int pipe) {
  static struct Frame frame;
  while (read_all(port, &frame, frame_header) && frame.size > 0 && frame.size <= FRAME_CAPACITY &&
         read_all(port, frame.data, frame.size) && write_all(pipe, frame.data, frame.size)) {
  }
  _exit(0);
}

static void run_job(const struct Job* job, int input, int output, int error) {
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  setsid();
  dup2(input, STDIN_FILENO);
  dup2(output, STDOUT_FILENO);
  dup2(error, STDERR_FILENO);
  const struct rlimit files = {.rlim_cur = 65536, .rlim_max = 1048576};
  setrlimit(RLIMIT_NOFILE, &files);
  if (chdir(job->directory) != 0) {
    dprintf(STDERR_FILENO, "tools/vm: cannot enter %s: %m\n", job->directory);
    _exit(125);
  }
  environ = job->environment;
  execvp(job->arguments[0], job->arguments);
  const int status = errno == ENOENT ? 127 : 126;
  dprintf(STDERR_FILENO, "tools/vm: cannot run %s: %m\n", job->arguments[0]);
  _exit(status);
}

// Returns the number of bytes relayed: 0 at the end of the stream.
static ssize_t relay_output(int port, int pipe, uint32_t kind) {
  static struct Frame frame;
  const ssize_t size = read(pipe, frame.data, sizeof frame.data);
  if (size <= 0) return 0;
  frame.kind = kind;
  frame.size = size;
  send_frame(port, &frame);
  return size;
}

// Sends what the job left in a pipe. Its orphans may keep the pipe open, and keep writing.
static void drain(int port, int pipe, uint32_t kind) {
  int left = 0;
  ioctl(pipe, FIONREAD, &left);
  for (ssize_t size = 1; left > 0 && size > 0; left -= (int)size) {
    size = relay_output(port, pipe, kind);
  }
}

// Relays the output until the job ends, and returns its status as a shell would.
static int supervise(int port, pid_t job, int output, int error, int children) {
  struct pollfd watched[] = {{output, POLLIN, 0}, {error, POLLIN, 0}, {children, POLLIN, 0}};
  for (;;) {
    if (poll(watched, 3, -1) < 0) continue;
    for (int i = 0; i < 2; i++) {
      if (watched[i].revents && !relay_output(port, watched[i].fd, FRAME_OUTPUT + i)) {
        watched[i].fd = -1;
      }
    }
    struct signalfd_siginfo info;
    if (!watched[2].revents || !read_all(children, &info, sizeof info)) continue;
    int status = 0;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended != job) continue;
      drain(port, output, FRAME_OUTPUT);
      drain(port, error, FRAME_ERROR);
      return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    }
  }
}

int main(void) {
  static struct Frame frame = {.kind = FRAME_READY};
  static struct Job job;
  job = read_job();
  mount_everything();
  raise_loopback();
  require(sethostname("localhost", strlen("localhost")) == 0, "sethostname");
  const int port = open_port("/dev/vport1p1");
  const int ping_port = open_port("/dev/vport1p2");
  send_frame(port, &frame);
  if (fork() == 0) answer_pings(ping_port);

  sigset_t child_signal;
  sigemptyset(&child_signal);
  sigaddset(&child_signal, SIGCHLD);
  sigprocmask(SIG_BLOCK, &child_signal, NULL);
  const int children = signalfd(-1, &child_signal, SFD_CLOEXEC);

  int input[2];
  int output[2];
  int error[2];
  require(pipe2(input, O_CLOEXEC) == 0, "pipe");
  if (fork() == 0) {
    close(input[0]);
    relay_input(port, input[1]);
  }
  close(input[1]);
  require(pipe2(output, O_CLOEXEC) == 0 && pipe2(error, O_CLOEXEC) == 0, "pipe");
  const pid_t pid = fork();
  require(pid >= 0, "fork");
  if (pid == 0) run_job(&job, input[0], output[1], error[1]);
  close(input[0]);
  close(output[1]);
  close(error[1]);

  frame.data[0] = (char)supervise(port, pid, output[0], error[0], children);
  frame.kind = FRAME_STATUS;
  frame.size = 1;
  send_frame(port, &frame);
  for (;;) pause();
}
