/* SPDX-License-Identifier: MIT */
/*
 * The translator turns syscall, cpuid and xgetbv into calls to these routines. They keep every
 * other register, so this file uses no vector register and calls no library.
 */
#include <cpuid.h>
#include <errno.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>

#include "runtime.h"

/* In the order that the routines below push them. */
struct registers {
  uint64_t rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11;
};

/* glibc's malloc holds its lock. */
static long set_break(uint64_t wanted) {
  static uint64_t current;
  if (current == 0) current = privbox_vault_layout.heap_start;
  if (wanted >= privbox_vault_layout.heap_start && wanted <= privbox_vault_layout.heap_end) {
    /* calloc counts on new memory being zero. */
    for (uint64_t at = wanted; at < current; ++at) *(volatile char*)at = 0;
    current = wanted;
  }
  return (long)current;
}

enum { NANOSECONDS = 1000000000 };

static long time_of_day(void) { return privbox_door_service(PRIVBOX_VAULT_TIME, 0, 0, 0, 0); }

/* The kernel tells only the time of day. This one waits when that is set back. */
static long steady_time(void) {
  static atomic_long latest;
  const long now = time_of_day();
  long seen = latest;
  while (seen < now && !atomic_compare_exchange_weak(&latest, &seen, now)) continue;
  return seen < now ? now : seen;
}

static bool has_reached(long time, const struct timespec* limit) {
  const long seconds = time / NANOSECONDS;
  return seconds != limit->tv_sec ? seconds > limit->tv_sec : time % NANOSECONDS >= limit->tv_nsec;
}

static void yield(void) { privbox_door_service(PRIVBOX_VAULT_YIELD, 0, 0, 0, 0); }

static long wait_for(const atomic_uint* word, uint32_t expected, const struct timespec* duration) {
  for (const long start = steady_time(); *word == expected; yield()) {
    if (has_reached(steady_time() - start, duration)) return -ETIMEDOUT;
  }
  return 0;
}

/* A wait may end early for no reason, so a waiter can poll and nobody needs waking. */
static long futex(const atomic_uint* word, uint64_t operation, uint32_t expected,
                  const struct timespec* timeout) {
  const uint32_t command = operation & FUTEX_CMD_MASK;
  if (command == FUTEX_WAKE || command == FUTEX_WAKE_BITSET) return 0;
  if (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET) return -ENOSYS;
  yield();
  if (timeout == NULL) return 0;
  if (command == FUTEX_WAIT) return wait_for(word, expected, timeout);
  const long now = (operation & FUTEX_CLOCK_REALTIME) != 0 ? time_of_day() : steady_time();
  return has_reached(now, timeout) ? -ETIMEDOUT : 0;
}

static long get_time(uint64_t clock, struct timespec* out) {
  const bool steady = clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_COARSE;
  if (!steady && clock != CLOCK_REALTIME && clock != CLOCK_REALTIME_COARSE) return -EINVAL;
  const long now = steady ? steady_time() : time_of_day();
  *out = (struct timespec){now / NANOSECONDS, now % NANOSECONDS};
  return 0;
}

static long get_seconds(time_t* out) {
  struct timespec now;
  get_time(CLOCK_REALTIME, &now);
  if (out != NULL) *out = now.tv_sec;
  return now.tv_sec;
}

static long get_time_of_day(struct timespec* out) {
  if (out == NULL) return 0;
  get_time(CLOCK_REALTIME, out);
  out->tv_nsec /= 1000;
  return 0;
}

static long system_call(const struct registers* in) {
  switch (in->rax) {
    case SYS_read: return privbox_door_service(PRIVBOX_VAULT_READ, in->rdi, in->rsi, in->rdx, -1);
    case SYS_pread64:
      if ((long)in->r10 < 0) return -EINVAL;
      return privbox_door_service(PRIVBOX_VAULT_READ, in->rdi, in->rsi, in->rdx, in->r10);
    case SYS_getrandom: return privbox_door_service(PRIVBOX_VAULT_RANDOM, in->rdi, in->rsi, 0, 0);
    case SYS_sched_yield: return privbox_door_service(PRIVBOX_VAULT_YIELD, 0, 0, 0, 0);
    case SYS_clock_gettime: return get_time(in->rdi, (struct timespec*)in->rsi);
    case SYS_gettimeofday: return get_time_of_day((struct timespec*)in->rdi);
    case SYS_time: return get_seconds((time_t*)in->rdi);
    /* Random generators notice a fork by it. */
    case SYS_getpid: return (long)facts()->generation;
    case SYS_brk: return set_break(in->rdi);
    case SYS_futex:
      return futex((const atomic_uint*)in->rdi, in->rsi, in->rdx, (const struct timespec*)in->r10);
    case SYS_mmap: return -ENOMEM;
    /* abort and exit. */
    case SYS_tgkill:
    case SYS_exit:
    case SYS_exit_group: __builtin_trap();
    default: return -ENOSYS;
  }
}

void privbox_vault_emulate_syscall(struct registers* state) { state->rax = system_call(state); }

/* Without the features whose instructions a vault cannot hold. */
void privbox_vault_emulate_cpuid(struct registers* state) {
  const uint32_t leaf = state->rax;
  const uint32_t subleaf = state->rcx;
  uint32_t words[4] = {0};
  privbox_door_service(PRIVBOX_VAULT_CPUID, leaf, subleaf, (uintptr_t)words, 0);
  if (leaf == 7 && subleaf == 0) words[1] &= ~(uint32_t)bit_RTM;
  if (leaf == 0x80000001) words[2] &= ~(uint32_t)(bit_XOP | bit_FMA4);
  state->rax = words[0];
  state->rbx = words[1];
  state->rcx = words[2];
  state->rdx = words[3];
}

void privbox_vault_emulate_xgetbv(struct registers* state) {
  state->rax = (uint32_t)facts()->xcr0;
  state->rdx = facts()->xcr0 >> 32;
}

__asm__(
    ".text\n"
    ".irp instruction, syscall, cpuid, xgetbv\n"
    ".globl privbox_vault_\\instruction\n"
    ".type privbox_vault_\\instruction, @function\n"
    "privbox_vault_\\instruction:\n"
    "  .irp word, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rbx, rax\n"
    "  push %\\word\n"
    "  .endr\n"
    "  mov %rsp, %rdi\n"
    "  mov %rsp, %rbx\n"
    "  and $-16, %rsp\n"
    "  call privbox_vault_emulate_\\instruction\n"
    "  mov %rbx, %rsp\n"
    "  .irp word, rax, rbx, rcx, rdx, rsi, rdi, r8, r9, r10, r11\n"
    "  pop %\\word\n"
    "  .endr\n"
    "  ret\n"
    ".size privbox_vault_\\instruction, . - privbox_vault_\\instruction\n"
    ".endr\n");
