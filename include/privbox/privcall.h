/* SPDX-License-Identifier: MIT */
/* For C code inside a vault. docs/vault.md is the reference. */
#ifndef PRIVBOX_PRIVCALL_H
#define PRIVBOX_PRIVCALL_H

#pragma GCC system_header

#include "vault.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An address in ring 3. It is no pointer, so that only the two copies below can follow it. */
typedef struct { /* NOLINT(modernize-use-using) */
  uint64_t address;
} privbox_user_ptr;

/* Each returns 0, or -EFAULT if the caller could not itself have accessed all of the memory. */
__attribute__((warn_unused_result)) int privbox_copy_in(void* to, privbox_user_ptr from,
                                                        size_t size);
__attribute__((warn_unused_result)) int privbox_copy_out(privbox_user_ptr to, const void* from,
                                                         size_t size);

/* From now on the vault, and any fork of it, can read no file. `privbox status` shows that. */
int privbox_seal(void);

/* 2 in a vault, and 3 if it was created unprotected. */
int privbox_privilege_level(void);

/*
 * PRIVCALL_DEFINE(NUMBER, type, name, ...) { body } defines the privcall with that number.
 * It has up to six parameters, each an integer or a privbox_user_ptr, and returns long.
 */
#define PRIVCALL_DEFINE(...) PRIVCALL_NUMBERED(__COUNTER__, __VA_ARGS__)

/* The rest serves the macro above, and C++. */
struct privbox_privcall {
  uint64_t number;
  long (*function)(const uint64_t words[6]);
};

#define PRIVCALL_REGISTER(id, number, function)                                             \
  __attribute__((used, section("privcalls"),                                                \
                 aligned(16))) static const struct privbox_privcall privcall_entry_##id = { \
      number, function}

#ifdef __cplusplus
#define PRIVCALL_ASSERT static_assert
#define PRIVCALL_IS(type, other) __is_same(type, other)
#define PRIVCALL_BOOL bool
#else
#define PRIVCALL_ASSERT _Static_assert
#define PRIVCALL_IS __builtin_types_compatible_p
#define PRIVCALL_BOOL _Bool
#endif

#define PRIVCALL_NUMBERED(id, ...) PRIVCALL_FUNCTION(id, PRIVCALL_FIRST(__VA_ARGS__, ), __VA_ARGS__)
#define PRIVCALL_FIRST(first, ...) first

#define PRIVCALL_FUNCTION(id, number, ...)                                                       \
  PRIVCALL_ASSERT((uint64_t)(number) < PRIVCALL_LIMIT, "a privcall's number is from 0 to 1023"); \
  static long privcall_body_##id(                                                                \
      __attribute__((unused)) int privcall_unused PRIVCALL_EACH(PRIVCALL_DECLARE, __VA_ARGS__)); \
  static long privcall_##id(__attribute__((unused)) const uint64_t privcall_words[6]) {          \
    PRIVCALL_EACH(PRIVCALL_UNPACK, __VA_ARGS__)                                                  \
    return privcall_body_##id(0 PRIVCALL_EACH(PRIVCALL_PASS, __VA_ARGS__));                      \
  }                                                                                              \
  PRIVCALL_REGISTER(id, number, privcall_##id);                                                  \
  static long privcall_body_##id(                                                                \
      __attribute__((unused)) int privcall_unused PRIVCALL_EACH(PRIVCALL_DECLARE, __VA_ARGS__))

#define PRIVCALL_DECLARE(index, type, name) , type name
#define PRIVCALL_PASS(index, type, name) , name.value

/* The classes from 1 to 3 are integers, characters and enumerations. */
#define PRIVCALL_UNPACK(index, type, name)                                                        \
  const union {                                                                                   \
    uint64_t word;                                                                                \
    type value;                                                                                   \
  } name = {privcall_words[index]};                                                               \
  PRIVCALL_ASSERT(sizeof name == 8 && !PRIVCALL_IS(type, PRIVCALL_BOOL) &&                        \
                      (PRIVCALL_IS(type, privbox_user_ptr) ||                                     \
                       (unsigned)__builtin_classify_type(name.value) - 1 < 3),                    \
                  "ring 3 chooses every bit of a privcall's parameter, so it must be an integer " \
                  "or a privbox_user_ptr. Follow the latter with privbox_copy_in.");

#define PRIVCALL_EACH(f, ...)                                                                      \
  PRIVCALL_PICK(__VA_ARGS__, PRIVCALL_6, , PRIVCALL_5, , PRIVCALL_4, , PRIVCALL_3, , PRIVCALL_2, , \
                PRIVCALL_1, , PRIVCALL_0, )                                                        \
  (f, __VA_ARGS__)
#define PRIVCALL_PICK(n, t1, a1, t2, a2, t3, a3, t4, a4, t5, a5, t6, a6, macro, ...) macro
#define PRIVCALL_0(f, n)
#define PRIVCALL_1(f, n, t1, a1) f(0, t1, a1)
#define PRIVCALL_2(f, n, t1, a1, t2, a2) f(0, t1, a1) f(1, t2, a2)
#define PRIVCALL_3(f, n, t1, a1, t2, a2, t3, a3) f(0, t1, a1) f(1, t2, a2) f(2, t3, a3)
#define PRIVCALL_4(f, n, t1, a1, t2, a2, t3, a3, t4, a4) \
  PRIVCALL_3(f, n, t1, a1, t2, a2, t3, a3) f(3, t4, a4)
#define PRIVCALL_5(f, n, t1, a1, t2, a2, t3, a3, t4, a4, t5, a5) \
  PRIVCALL_4(f, n, t1, a1, t2, a2, t3, a3, t4, a4) f(4, t5, a5)
#define PRIVCALL_6(f, n, t1, a1, t2, a2, t3, a3, t4, a4, t5, a5, t6, a6) \
  PRIVCALL_5(f, n, t1, a1, t2, a2, t3, a3, t4, a4, t5, a5) f(5, t6, a6)

#ifdef __cplusplus
}
#endif

#endif
