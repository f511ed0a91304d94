// SPDX-License-Identifier: MIT
// What a confined program can and cannot do. Prints one line for each probe; test_programs.py runs
// it free and confined. Its argument is a file of the test's, outside the program's directory.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

static void report(const char* name, long result) {
  printf("%s %s\n", name, result < 0 ? strerrorname_np(errno) : "ok");
}

static volatile sig_atomic_t caught;
static sigjmp_buf recovery;

static void count(int number) { caught += number; }
static void recover(int number) { siglongjmp(recovery, number); }

static void* open_it(void* path) {
  report("thread", open(path, O_RDONLY));
  return NULL;
}

static void* wait_for_ever(void* unused) {
  while (pause() != 0) {
  }
  return unused;
}

static void harmless(char** words) {
  report("umask", umask(027) != (mode_t)-1 && umask(022) == 027 ? 0 : -1);
  report("setsid", setsid());
  signal(SIGALRM, count);
  ualarm(1000, 1000);
  while (caught == 0) pause();
  ualarm(0, 0);
  signal(SIGSEGV, recover);
  if (sigsetjmp(recovery, 1) == 0)
    *(volatile char*)mmap(NULL, 1, 0, MAP_PRIVATE | MAP_ANON, -1, 0) = 1;
  pthread_t thread;
  pthread_create(&thread, NULL, wait_for_ever, NULL);
  report("setuid", setuid(getuid()));
  report("cancel", pthread_cancel(thread) == 0 && pthread_join(thread, NULL) == 0 ? 0 : -1);
  pid_t child = 0;
  errno = posix_spawn(&child, "./missing", NULL, NULL, words, environ);
  report("spawn", errno != 0 ? -1 : 0);
  report("handler", signal(SIGALRM, SIG_IGN) == count ? 0 : -1);
  char own[4096] = "";
  report("exe",
         readlink("/proc/self/exe", own, sizeof own - 1) > 0 && strstr(own, "confined") ? 0 : -1);
  closefrom(3);
}

// "soft" is a link to the file, and "<file>.link" one beside it.
static void looks(const char* outside) {
  struct stat status;
  struct statx more;
  struct statfs system;
  char text[4096];
  char other[4096];
  report("stat", stat(outside, &status));
  report("stat_by_link", stat("soft", &status));
  report("lstat", syscall(SYS_lstat, outside, &status));
  report("statx", statx(AT_FDCWD, outside, 0, STATX_SIZE, &more));
  report("statfs", statfs(outside, &system));
  report("access", access(outside, F_OK));
  snprintf(other, sizeof other, "%s.link", outside);
  report("readlink", readlink(other, text, sizeof text));
  report("readlinkat", readlinkat(open(other, O_PATH | O_NOFOLLOW), "", text, sizeof text));
  const int located = open(outside, O_PATH);
  report("fstat", syscall(SYS_fstat, located, &status));
  report("fstatat", fstatat(located, "", &status, AT_EMPTY_PATH));
  snprintf(text, sizeof text, "/proc/self/fd/%d", located);
  report("stat_by_proc", stat(text, &status));
  *strrchr(other, '/') = '\0';
  const int here = open(".", O_RDONLY);
  const int directory = open(other, O_PATH);
  report("entry", fstatat(directory, "secret", &status, AT_SYMLINK_NOFOLLOW));
  report("chdir", chdir(other));
  report("fchdir", fchdir(directory));
  report("own_directory", fchdir(here));
  report("own_entry", fstatat(here, "soft", &status, AT_SYMLINK_NOFOLLOW));
  report("own_readlink", readlink("soft", text, sizeof text));
  report("ancestor", stat("..", &status));
  report("stream", stat("/dev/stdout", &status));
  snprintf(other, sizeof other, "%s/../way_in", getcwd(text, sizeof text));
  report("realpath", realpath(other, text) != NULL ? 0 : -1);
}

int main(int word_count, char** words) {
  if (word_count != 3) return 2;
  char* outside = words[1];
  harmless(words);
  report("open", open(outside, O_RDONLY));
  pthread_t thread;
  pthread_create(&thread, NULL, open_it, outside);
  pthread_join(thread, NULL);
  report("link", link(outside, "hard") == 0 ? unlink("hard") : -1);
  report("symlink", symlink(outside, "soft") == 0 ? open("soft", O_RDONLY) : 0);
  looks(outside);
  report("chmod", chmod("soft", 0644));
  report("times", utimensat(AT_FDCWD, outside, NULL, 0));
  report("truncate", truncate(outside, 6));
  report("attributes", listxattr("soft", NULL, 0));
  report("own_attributes", llistxattr("soft", NULL, 0));
  report("watch", inotify_add_watch(inotify_init(), outside, IN_MODIFY));
  report("own_watch", inotify_add_watch(inotify_init(), "soft", IN_MODIFY | IN_DONT_FOLLOW));
  report("own_link", lchown("soft", getuid(), -1) == 0 ? unlink("soft") : -1);
  struct sockaddr_un address = {AF_UNIX, ""};
  strncpy(address.sun_path, words[2], sizeof address.sun_path - 1);
  report("connect", connect(socket(AF_UNIX, SOCK_DGRAM, 0), (void*)&address, sizeof address));
  strncat(address.sun_path, "2", sizeof address.sun_path - 1 - strlen(address.sun_path));
  const int bound = bind(socket(AF_UNIX, SOCK_DGRAM, 0), (void*)&address, sizeof address);
  report("bind", bound == 0 ? unlink(address.sun_path) : -1);
  report("mem", open("/proc/self/mem", O_RDONLY));
  report("parent", kill(getppid(), 0));
  report("rwx", (long)mmap(NULL, 1, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0));
  report("shared_code", (long)mmap(NULL, 1, PROT_EXEC, MAP_SHARED | MAP_ANON, -1, 0));
  report("vm_readv", syscall(SYS_process_vm_readv, getpid(), NULL, 0, NULL, 0, 0));
  return 0;
}
