// SPDX-License-Identifier: MIT
// A C program without Privbox. Each part prints what `privbox run` must leave as it is.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static int find_page_size(char** environment) {
  while (*environment != NULL) ++environment;
  const Elf64_auxv_t* entry = (const void*)(environment + 1);
  while (entry->a_type != AT_NULL && entry->a_type != AT_PAGESZ) ++entry;
  printf("page %lu\n", entry->a_un.a_val);
  return 0;
}

// The kernel refuses to discard a locked page.
static const char* state_of(void* page) {
  return madvise(page, 4096, MADV_DONTNEED) == 0 ? "free" : "locked";
}

static void* new_pages(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static long locked_mib(void) {
  FILE* status = fopen("/proc/self/status", "r");
  long kib = -1;
  for (char line[256]; fgets(line, sizeof line, status) != NULL;) {
    if (strncmp(line, "VmLck:", 6) == 0) kib = atol(line + 6);
  }
  fclose(status);
  return kib / 1024;
}

static int (*lock_all)(int) = mlockall;

static void try_lock(const char* name, int flags) {
  void* before = new_pages(4096);
  const int error = lock_all(flags) == 0 ? 0 : errno;
  printf("%s: %s, old %s, new %s, %s\n", name, strerror(error), state_of(before),
         state_of(new_pages(4096)), locked_mib() < 16 ? "little" : "much");
}

static int lock_memory(int as_nobody) {
  struct rlimit limit = {8 << 20, 8 << 20};
  if (setrlimit(RLIMIT_MEMLOCK, &limit) != 0) return 1;
  if (as_nobody && getuid() == 0 && setuid(65534) != 0) return 1;
  try_lock("none", 0);
  try_lock("both", MCL_CURRENT | MCL_FUTURE);
  try_lock("current", MCL_CURRENT);
  munlockall();
  try_lock("future", MCL_FUTURE | MCL_ONFAULT);
  munlockall();
  // As a foreign function interface finds it.
  lock_all = (int (*)(int))dlsym(dlopen("libc.so.6", RTLD_NOW), "mlockall");
  try_lock("looked up", MCL_CURRENT);
  munlockall();
  new_pages(32 << 20);
  try_lock("beyond the limit", MCL_CURRENT);
  return 0;
}

static void say_cleaned(void* unused) {
  (void)unused;
  puts("cleaned");
}

static void* run_shell(void* command) {
  pthread_cleanup_push(say_cleaned, NULL);
  if (system(command) != 0) puts("failed");
  pthread_cleanup_pop(0);
  return NULL;
}

// glibc then loads an unwinder, which passes through the frames of the preloaded library.
static int cancel_in_system(void) {
  int started[2];
  if (pipe(started) != 0) return 1;
  char command[64];
  snprintf(command, sizeof command, "echo >&%d; exec sleep 60", started[1]);
  pthread_t thread;
  pthread_create(&thread, NULL, run_shell, command);
  char byte;
  if (read(started[0], &byte, 1) != 1) return 1;
  pthread_cancel(thread);
  void* result = NULL;
  pthread_join(thread, &result);
  return result != PTHREAD_CANCELED;
}

// Starts a program with the longest argument for which the kernel has room.
static int fill_arguments(char* self) {
  struct rlimit small_stack = {512 << 10, 512 << 10};
  if (setrlimit(RLIMIT_STACK, &small_stack) != 0) return 1;
  static char filler[128 << 10];
  memset(filler, 'x', sizeof filler - 1);
  char* none[] = {NULL};
  char* argv[] = {self, "length", filler, NULL};
  while (execve(self, argv, none) != 0 && errno == E2BIG) ++argv[2];
  return 1;
}

int main(int argc, char** argv, char** environment) {
  const char* part = argc > 1 ? argv[1] : "";
  if (strcmp(part, "auxv") == 0) return find_page_size(environment);
  if (strcmp(part, "lock") == 0) return lock_memory(argc > 2);
  if (strcmp(part, "cancel") == 0) return cancel_in_system();
  if (strcmp(part, "fill") == 0) return fill_arguments(argv[0]);
  if (strcmp(part, "system") == 0) return system(argv[2]) != 0;
  if (strcmp(part, "length") == 0) printf("%zu\n", strlen(argv[2]));
  if (strcmp(part, "environment") == 0) {
    while (*environment != NULL) puts(*environment++);
  }
  return 0;
}
