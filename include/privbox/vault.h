/* SPDX-License-Identifier: MIT */
/* A vault, as the program around it sees it. docs/vault.md is the reference. */
#ifndef PRIVBOX_VAULT_H
#define PRIVBOX_VAULT_H

/* A call with no arguments leaves a macro's `...` empty, which -pedantic would refuse. */
#pragma GCC system_header

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#ifdef __cplusplus
extern "C" {
#define PRIVBOX_VAULT_EXTERN extern "C"
#else
#define PRIVBOX_VAULT_EXTERN extern
#endif

/* What privbox_add_vault builds. */
struct privbox_vault_program {
  const char* name;
  const void* image;
  size_t size;
};

/* Declares the program that privbox_add_vault(name ...) built. */
#define PRIVBOX_VAULT_IMPORT(name) PRIVBOX_VAULT_EXTERN const struct privbox_vault_program name

/* Privcalls have the numbers below this. */
#define PRIVCALL_LIMIT 1024

/* Runs the vault's code in ring 3, on any kernel, with no protection at all. */
#define PRIVBOX_VAULT_UNPROTECTED_FOR_DEVELOPMENT 1U

/* Gives the process its one vault. Returns 0 or -errno. */
int privbox_vault_create(const struct privbox_vault_program* program, unsigned flags);

/*
 * privcall(number, arguments...) takes up to six integers and pointers. It returns what the vault's
 * function did, or -ENOSYS (no such number), -ENXIO (no vault), -ENOTRECOVERABLE (a fault has wiped
 * the vault), or the -errno of a thread that could get no stack.
 */
#define privcall(...)                                                   \
  (PRIVBOX_VAULT_COUNT(__VA_ARGS__, -1, -1, -1, 1, 1, 1, 1, 1, 1, 1, ), \
   PRIVBOX_VAULT_CALL(__VA_ARGS__, 0, 0, 0, 0, 0, 0, ))

/* Why this thread's last privbox_vault_create or privcall failed before the vault could answer. */
const char* privbox_vault_error(void);

/* The rest serves the macro above, and C++. */
struct privbox_vault_outcome {
  long value;
  long error; /* 0 if the vault answered, else errno */
};

struct privbox_vault_outcome privbox_vault_call(uint64_t number, const uint64_t words[6]);

static inline long privbox_vault_call_words(uint64_t number, uint64_t a, uint64_t b, uint64_t c,
                                            uint64_t d, uint64_t e, uint64_t f) {
  const uint64_t words[6] = {a, b, c, d, e, f};
  const struct privbox_vault_outcome outcome = privbox_vault_call(number, words);
  return outcome.error != 0 ? -outcome.error : outcome.value;
}

#define PRIVBOX_VAULT_CALL(n, a, b, c, d, e, f, ...)                                   \
  privbox_vault_call_words((uint64_t)(n), (uint64_t)(a), (uint64_t)(b), (uint64_t)(c), \
                           (uint64_t)(d), (uint64_t)(e), (uint64_t)(f))

#define PRIVBOX_VAULT_COUNT(n, a, b, c, d, e, f, g, h, i, size, ...) \
  (void)sizeof(void (*)(char privcall_takes_six_arguments_at_most[size]))

#ifdef __cplusplus
}
#endif

#endif
