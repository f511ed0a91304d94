/* SPDX-License-Identifier: MIT */
/* Privbox for C. Link privbox::c. docs/library.md is the reference. */
#ifndef PRIVBOX_H
#define PRIVBOX_H

/* A call with no arguments leaves a macro's `...` empty, which -pedantic would refuse. */
#pragma GCC system_header

#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#include "privbox/marker.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Translates a function and what it calls. Returns 0, also when it will run natively in mode `auto`
 * or `off`. Otherwise prints the reason and returns -errno.
 */
#define privbox_load(function) privbox_load_address((void (*)(void))(function))

/* privbox_invoke(function, arguments...) calls the function in the box, and has its result. */
#define privbox_invoke(...) PRIVBOX_CALL_IN(privbox_begin_box, privbox_end_box, __VA_ARGS__)

/* privbox_outside(function, arguments...) calls it natively, and then goes back into the box. */
#define privbox_outside(...) \
  PRIVBOX_CALL_IN(privbox_begin_outside, privbox_end_outside, __VA_ARGS__)

/* Non-zero if the caller is running as translated code. */
int privbox_inside(void);

/* "kernel", "user" or "off": how boxed functions run in this process now. */
const char* privbox_mode(void);

/* Of the whole process so far. */
struct privbox_stats {
  uint64_t gate_calls;
  uint64_t side_exits;
  uint64_t translated_bytes;
  uint64_t startup_us;
};

void privbox_get_stats(struct privbox_stats* stats);

/* Saves all the code translated so far, for `privbox verify`. Returns 0 or -errno. */
int privbox_save_image(const char* path);

/* The rest serves the macros above. The variable has the runtime start before main. */
#ifndef PRIVBOX_STARTS_ON_DEMAND
/* NOLINTNEXTLINE(misc-definitions-in-headers) */
__attribute__((weak, visibility("hidden"))) char privbox_h_is_included = 1;
#endif

int privbox_load_address(void (*function)(void));
int privbox_begin_box(void);
void privbox_end_box(const int* scope);
int privbox_begin_outside(void);
void privbox_end_outside(const int* scope);

#define PRIVBOX_CALL_IN(begin, end, ...) PRIVBOX_CALL_NUMBERED(__COUNTER__, begin, end, __VA_ARGS__)
#define PRIVBOX_CALL_NUMBERED(...) PRIVBOX_CALL(__VA_ARGS__)

/* The asm hides the function, so that the compiler cannot move its work out of the scope. */
#define PRIVBOX_CALL(n, begin, end, function, ...)                               \
  __extension__({                                                                \
    __typeof__(&*(function)) privbox_function_##n = (function);                  \
    __attribute__((cleanup(end), unused)) const int privbox_scope_##n = begin(); \
    __asm__ __volatile__("" : "+r"(privbox_function_##n) : : "memory");          \
    privbox_function_##n(__VA_ARGS__);                                           \
  })

#ifdef __cplusplus
}
#endif

#endif
