/* SPDX-License-Identifier: MIT */
/* Creates the vault and makes privcalls, in ring 3. Nothing here is trusted. */
#include <errno.h>
#include <privbox/vault.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../runtime/layout.h"
#include "unprotected.h"

enum state { ABSENT, PROTECTED, UNPROTECTED };

static _Atomic enum state state;
static const char* name;
static uint64_t call_count; /* the program's own. The next number announces a new thread. */
static __thread uint64_t attached_calls; /* call_count once this thread has a room in ring 2 */
static __thread char message[384];

__attribute__((format(printf, 2, 3))) static int fail(int error, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return error;
}

/*
 * The gate clears the alignment-check flag for the vault. The work around it, by glibc and the
 * dynamic loader, needs the same. Returns the flag as it was.
 */
static uint64_t swap_alignment_check(uint64_t wanted) {
  enum { ALIGNMENT_CHECK = 1 << 18 };
  uint64_t flags = 0;
  __asm__ volatile("lea -128(%%rsp), %%rsp; pushf; pop %0; lea 128(%%rsp), %%rsp"
                   : "=r"(flags)
                   :
                   : "memory");
  if ((flags & ALIGNMENT_CHECK) != wanted) {
    __asm__ volatile("lea -128(%%rsp), %%rsp; push %0; popf; lea 128(%%rsp), %%rsp"
                     :
                     : "r"(flags ^ ALIGNMENT_CHECK)
                     : "cc", "memory");
  }
  return flags & ALIGNMENT_CHECK;
}

static int control(int operation, void* argument) {
  const int saved = errno;
  const int error = syscall(SYS_arch_prctl, operation, argument) < 0 ? errno : 0;
  errno = saved;
  return error;
}

static int refuse(const struct privbox_vault_program* program, int error, const char* reason) {
  return fail(error, "cannot create the vault %s: %s", program->name, reason);
}

static int create_protected(const struct privbox_vault_program* program) {
  struct privbox_vault_status status = {0};
  if (control(ARCH_PRIVBOX_VAULT_STATUS, &status) != 0) {
    return refuse(program, ENOSYS,
                  "the running kernel has no Privbox vault support. Boot one with the Privbox "
                  "patch and CONFIG_PRIVBOX_VAULT");
  }
  struct privbox_vault_create_args request = {.abi_version = PRIVBOX_VAULT_ABI_VERSION,
                                              .image = (uintptr_t)program->image,
                                              .size = program->size};
  const int error = control(ARCH_PRIVBOX_VAULT_CREATE, &request);
  if (error == 0) return 0;
  request.reason[sizeof request.reason - 1] = '\0';
  return refuse(program, error, request.reason[0] != '\0' ? request.reason : strerror(error));
}

static int create(const struct privbox_vault_program* program, unsigned flags) {
  if (program == NULL || (flags & ~PRIVBOX_VAULT_UNPROTECTED_FOR_DEVELOPMENT) != 0) {
    return fail(EINVAL, "cannot create a vault: no program, or an unknown flag");
  }
  if (state != ABSENT) return refuse(program, EEXIST, "the process has its one vault already");
  const int error = flags == 0 ? create_protected(program) : privbox_unprotected_create(program);
  if (error != 0) return flags == 0 ? error : refuse(program, error, strerror(error));
  struct privbox_vault_image header;
  memcpy(&header, program->image, sizeof header);
  call_count = header.call_count - 1;
  name = program->name;
  state = flags == 0 ? PROTECTED : UNPROTECTED;
  return 0;
}

int privbox_vault_create(const struct privbox_vault_program* program, unsigned flags) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  const uint64_t check = swap_alignment_check(0);
  pthread_mutex_lock(&lock);
  const int error = create(program, flags);
  pthread_mutex_unlock(&lock);
  swap_alignment_check(check);
  return -error;
}

static const char* describe_fault(const struct privbox_vault_status* status) {
  if (status->fault_error == ENOMEM) return "a lack of memory";
  if (status->fault_error == EINTR) return "a thread was killed in it";
  switch (status->fault_vector) {
    case 0: return "a division error";
    case 6: return "an abort, or an instruction that it may not run";
    case 14: return "a bad memory access or code pointer";
    default: return "a CPU exception";
  }
}

__attribute__((cold)) static struct privbox_vault_outcome explain(int error, uint64_t number) {
  const uint64_t check = swap_alignment_check(0);
  struct privbox_vault_status status = {0};
  if (error == ENXIO) {
    fail(error, "there is no vault to call. Create it first");
  } else if (error == ENOSYS) {
    fail(error, "the vault %s has no privcall %lu", name, number);
  } else if (control(ARCH_PRIVBOX_VAULT_STATUS, &status) == 0 &&
             status.state == PRIVBOX_VAULT_WIPED) {
    error = fail(ENOTRECOVERABLE,
                 "the vault %s was wiped after %s (vector %u) at %#x. %s.vault.map names the "
                 "function. Restart the process",
                 name, describe_fault(&status), status.fault_vector, status.fault_offset, name);
  } else {
    fail(error, "this thread cannot enter the vault %s, which has room for %d: %s", name,
         PRIVBOX_VAULT_MAX_THREADS, strerror(error));
  }
  swap_alignment_check(check);
  return (struct privbox_vault_outcome){0, error};
}

/*
 * The vault zeroes every register that C lets a function change. A box knows the call by its use of
 * r11, and takes the thread back afterwards.
 */
struct privbox_vault_outcome privbox_vault_far_call(uint64_t number, const uint64_t words[6]);

__asm__(
    ".pushsection .rodata\n"
    ".balign 8\n"
    "0: .long 0\n"
    "   .word " VAULT_VALUE_TEXT(PRIVBOX_VAULT_GATE) "\n"
    ".text\n"
    ".globl privbox_vault_far_call\n"
    ".hidden privbox_vault_far_call\n"
    ".type privbox_vault_far_call, @function\n"
    "privbox_vault_far_call:\n"
    "  .cfi_startproc\n"
    "  mov %rdi, %rax\n"
    "  mov (%rsi), %rdi\n"
    "  mov 16(%rsi), %rdx\n"
    "  mov 24(%rsi), %rcx\n"
    "  mov 32(%rsi), %r8\n"
    "  mov 40(%rsi), %r9\n"
    "  mov 8(%rsi), %rsi\n"
    "  lea 0b(%rip), %r11\n"
    "  lcall *(%r11)\n"
    "  ret\n"
    "  .cfi_endproc\n"
    ".size privbox_vault_far_call, . - privbox_vault_far_call\n"
    ".popsection\n");

/* The room may hold the variables of a thread that has ended. */
static long attach(void) {
  static const uint64_t kNoWords[6];
  long error = control(ARCH_PRIVBOX_VAULT_ATTACH, NULL);
  if (error == 0) error = privbox_vault_far_call(call_count, kNoWords).error;
  if (error == 0) attached_calls = call_count;
  return error;
}

static struct privbox_vault_outcome check_and_call(uint64_t number, const uint64_t words[6]) {
  if (state == ABSENT) return (struct privbox_vault_outcome){0, ENXIO};
  if (number >= call_count) return (struct privbox_vault_outcome){0, ENOSYS};
  if (state == UNPROTECTED) return privbox_unprotected_call(number, words);
  const long error = attach();
  if (error != 0) return (struct privbox_vault_outcome){0, error};
  return privbox_vault_far_call(number, words);
}

__attribute__((noinline)) static struct privbox_vault_outcome call_slowly(uint64_t number,
                                                                          const uint64_t words[6]) {
  const uint64_t check = swap_alignment_check(0);
  const struct privbox_vault_outcome outcome = check_and_call(number, words);
  swap_alignment_check(check);
  return outcome;
}

struct privbox_vault_outcome privbox_vault_call(uint64_t number, const uint64_t words[6]) {
  const struct privbox_vault_outcome outcome =
      number < attached_calls ? privbox_vault_far_call(number, words) : call_slowly(number, words);
  return outcome.error == 0 ? outcome : explain((int)outcome.error, number);
}

const char* privbox_vault_error(void) { return message; }
