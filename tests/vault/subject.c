/* SPDX-License-Identifier: MIT */
#include "subject.h"

#include <errno.h>
#include <privbox/privcall.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

static long kept;
static __thread long in_thread = SUBJECT_FIRST_VALUE;

__attribute__((constructor)) static void start(void) { kept += SUBJECT_FIRST_VALUE - 1; }

/* As libcrypto finds the CPU's features. */
__attribute__((used)) static void start_early(void) { kept += 1; }
__asm__(".pushsection .init; call start_early; .popsection");

PRIVCALL_DEFINE(WEIGH, long, a, long, b, long, c, long, d, long, e, long, f) {
  return a + 10 * b + 100 * c + 1000 * d + 10000 * e + 100000 * f;
}

PRIVCALL_DEFINE(NARROW, signed char, small, unsigned, large) { return (long)small + large; }

PRIVCALL_DEFINE(REVERSE, privbox_user_ptr, from, privbox_user_ptr, to, size_t, size) {
  char text[64];
  char reversed[sizeof text];
  if (size > sizeof text) return -E2BIG;
  if (privbox_copy_in(text, from, size) != 0) return -EFAULT;
  for (size_t at = 0; at < size; ++at) reversed[at] = text[size - 1 - at];
  return privbox_copy_out(to, reversed, size);
}

PRIVCALL_DEFINE(LEVEL) { return privbox_privilege_level(); }

PRIVCALL_DEFINE(KEEP, long, value) {
  kept = value;
  return (long)&kept;
}

PRIVCALL_DEFINE(RECALL) { return kept; }

PRIVCALL_DEFINE(COUNT, int, times) {
  static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
  static volatile long count;
  long seen = count;
  for (int round = 0; round < times; ++round) {
    if (pthread_rwlock_wrlock(&lock) != 0) return -EDEADLK;
    volatile long* cell = malloc(2000 + round);
    if (cell == NULL) abort();
    *cell = count;
    if (round % 16 == 0) sched_yield();
    seen = count = *cell + 1;
    pthread_rwlock_unlock(&lock);
    free((void*)cell);
  }
  return seen;
}

PRIVCALL_DEFINE(COUNT_IN_THREAD) { return in_thread++; }

PRIVCALL_DEFINE(ALLOCATE, size_t, size) {
  volatile char* block = calloc(size, 1);
  if (block == NULL) return -errno;
  const long found = block[0] | block[size - 1];
  block[0] = block[size - 1] = 1;
  free((void*)block);
  return found;
}

PRIVCALL_DEFINE(READ_BYTE, int, descriptor, long, position) {
  unsigned char byte = 0;
  const long count =
      position < 0 ? read(descriptor, &byte, 1) : pread(descriptor, &byte, 1, position);
  return count < 0 ? -errno : byte;
}

PRIVCALL_DEFINE(TRY_TO_LEAK, int, descriptor) {
  return write(descriptor, &kept, sizeof kept) < 0 ? -errno : 0;
}

PRIVCALL_DEFINE(RANDOM) {
  unsigned long value = 0;
  return getrandom(&value, sizeof value, 0) == sizeof value ? (long)(value >> 1) : -1;
}

PRIVCALL_DEFINE(PROCESS) { return getpid(); }
PRIVCALL_DEFINE(SECONDS) { return time(NULL); }

PRIVCALL_DEFINE(LEAVE_TRACES) {
  __asm__ volatile("movq %0, %%xmm3; movq %0, %%xmm15; mov %0, %%r8; mov %0, %%r9"
                   :
                   : "r"(kept)
                   : "xmm3", "xmm15", "r8", "r9");
  return 0;
}

static pthread_key_t key;
static void make_key(void) { pthread_key_create(&key, free); }

/* A MiB for each thread. Returns whether this thread had one. */
PRIVCALL_DEFINE(KEEP_BY_KEY) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_key);
  if (pthread_getspecific(key) != NULL) return 1;
  void* block = malloc(1 << 20);
  return block != NULL ? pthread_setspecific(key, block) : -ENOMEM;
}

/* Rounded by the vault's own mode, from an address that is not aligned. */
PRIVCALL_DEFINE(DIVIDE, int, dividend, int, divisor) {
  static volatile struct __attribute__((packed, aligned(8))) {
    char before;
    double value;
  } odd;
  odd.value = (double)dividend / divisor;
  long rounded = 0;
  __asm__("cvtsd2si %1, %0" : "=r"(rounded) : "x"(odd.value));
  return rounded;
}

/* The label 2 is known only by its distance, so it has no slot. 3 has one. */
__attribute__((noinline)) static long jump_by_distance(void) {
  long arrived = 0;
  __asm__ volatile(
      "lea 3f(%%rip), %%rax; lea 1f(%%rip), %%rax; add $2f - 1f, %%rax; jmp *%%rax\n"
      "1: inc %k0; 2: inc %k0; 3:"
      : "+c"(arrived)
      :
      : "rax", "cc");
  return arrived;
}

static volatile long zero;

static long recurse(const volatile char* above) { /* NOLINT(misc-no-recursion) */
  volatile char frame[100000];
  frame[0] = *above;
  return zero != 0 ? 0 : recurse(frame) + frame[0];
}

/* Reaches the canary, and not the return address. */
__attribute__((noinline)) static void smash(void) {
  char buffer[8];
  volatile char* volatile cursor = buffer;
  cursor[sizeof buffer] = 'x';
}

PRIVCALL_DEFINE(FAULT, int, kind) {
  static const long kConstant = 1;
  switch (kind) {
    case NULL_POINTER: return *(volatile long*)zero;
    case NULL_FUNCTION: return ((long (*)(void))zero)() + 1;
    case WILD_FUNCTION: return ((long (*)(void))(zero + 0x7654321))() + 1;
    case ABORT: abort();
    case DIVISION: return kept / zero;
    case RECURSION: return recurse("");
    case SMASHED_STACK: smash(); return 0;
    case WRITTEN_CONSTANT: return *(volatile long*)((uintptr_t)&kConstant + zero) = 2;
    case COMPUTED_LABEL: return jump_by_distance();
    default: return -EINVAL;
  }
}
