// SPDX-License-Identifier: MIT
// An ordinary library, which knows nothing of domains.
#define _GNU_SOURCE
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static int constructor_error;
static int constructor_saw_a_file;
static unsigned constructor_rights;
static __thread int counter = 40;

__attribute__((constructor)) static void construct(void) {
  constructor_error = open("/etc/passwd", O_RDONLY) < 0 ? errno : 0;
  struct stat status;
  constructor_saw_a_file = stat("/etc/passwd", &status) == 0;
  __asm__ volatile("rdpkru" : "=a"(constructor_rights) : "c"(0) : "rdx");
  if (getenv("PLUGIN_SPEAKS") != NULL) puts(constructor_rights & 1 ? "confined" : "free");
}

int constructor_was_confined(void) {
  return constructor_error == EACCES && !constructor_saw_a_file && (constructor_rights & 1);
}

int count(void) { return ++counter; }

static pthread_key_t key;
static int destroyed;

static void destroy(void* value) { destroyed += value != NULL; }

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&key, destroy); }

// Returns how many values of earlier threads were destroyed, or -1 if this thread has one already.
int set_value(void) {
  if (pthread_getspecific(key) != NULL) return -1;
  pthread_setspecific(key, &key);
  return destroyed;
}

char* shout(const char* name, double number) {
  char* text = NULL;
  if (asprintf(&text, "%s %.1f", name, number) < 0) return NULL;
  for (char* letter = text; *letter != '\0'; ++letter) *letter = (char)toupper(*letter);
  return text;
}

long seconds(void) {
  struct timespec now;
  return clock_gettime(CLOCK_REALTIME, &now) == 0 ? now.tv_sec : -1;
}

int save(const char* path, const char* text) {
  FILE* file = fopen(path, "w");
  if (file == NULL) return -errno;
  fputs(text, file);
  return fclose(file);
}

static void* add_parent(void* total) {
  free(malloc(100000));
  __atomic_add_fetch((long*)total, getppid() + count(), __ATOMIC_RELAXED);
  return NULL;
}

long in_threads(int how_many) {
  pthread_t threads[16];
  long total = 0;
  for (int index = 0; index < how_many; ++index) {
    if (pthread_create(&threads[index], NULL, add_parent, &total) != 0) return -1;
  }
  for (int index = 0; index < how_many; ++index) pthread_join(threads[index], NULL);
  return total;
}

static void* run_for_ever(void* how) {
  if (how != NULL) *(volatile int*)how = 1;
  while (pause() != 0) {
  }
  return NULL;
}

int start_thread(void* address_to_write) {
  pthread_t thread;
  return pthread_create(&thread, NULL, run_for_ever, address_to_write);
}

static sigjmp_buf recovery;
static volatile sig_atomic_t caught;

static void recover(int number) { siglongjmp(recovery, number); }
static void note(int number) { caught += number + count() * 0; }

int probe(const volatile char* address) {
  signal(SIGSEGV, recover);
  return sigsetjmp(recovery, 1) == 0 ? *address : -1;
}

int catch_signal(int number) { return signal(number, note) == SIG_ERR ? errno : 0; }
int caught_so_far(void) { return caught; }

long call_plainly(long (*callback)(void)) { return callback(); }

struct pair {
  double first;
  long second;
};

double call_with_many(struct pair (*callback)(char, short, int, long, float, _Bool, const char*,
                                              struct pair, int, int, int, double)) {
  const struct pair got =
      callback(1, -2, 3, 4, 5.5F, 1, "seven", (struct pair){8.5, 8}, 9, 10, 11, 12.5);
  return got.first + (double)got.second;
}
