/* SPDX-License-Identifier: MIT */
/* Domains for a host in C. Link privbox::c. docs/domain.md is the reference. */
#ifndef PRIVBOX_DOMAIN_H
#define PRIVBOX_DOMAIN_H

/* A function with no parameters leaves a macro's `...` empty, which -pedantic would refuse. */
#pragma GCC system_header

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#ifdef __cplusplus
extern "C" {
#endif

struct privbox_domain;
struct privbox_shared;
struct privbox_system_call;

/* Zeros are the defaults. */
struct privbox_domain_options {
  const char* folder;
  int parent_files;
  int network;
  int standard_streams;
  int owned_signals[8];
  size_t heap_size;
  size_t stack_size;
};

/* A pointer that a domain chose. Only the three functions that take one can follow it. */
typedef struct privbox_domain_ptr { /* NOLINT(modernize-use-using) */
  uintptr_t address;
} privbox_domain_ptr;

#define PRIVBOX_DOMAIN_PTR(pointer) ((privbox_domain_ptr){(uintptr_t)(pointer)})

/*
 * Unless it says otherwise, a function returns 0 or -errno. These two then tell more of this
 * thread's last failure: a sentence, and the signal of EFAULT or the exit status of ECANCELED.
 */
const char* privbox_domain_error(void);
int privbox_domain_error_code(void);

/* The options may be null. */
int privbox_domain_create(struct privbox_domain** made,
                          const struct privbox_domain_options* options);
void privbox_domain_destroy(struct privbox_domain* domain);

/* As dlopen, in the domain. */
int privbox_domain_load(struct privbox_domain* domain, const char* library);

/*
 * PRIVBOX_DOMAIN_GATE(name, "symbol", Result, Parameter...); defines a way into a loaded library:
 *
 *     static int name(struct privbox_domain*, Result* result, Parameter...);
 *
 * `result` may be null. There can be twelve parameters.
 */
#define PRIVBOX_DOMAIN_GATE(name, symbol, ...) \
  PRIVBOX_DOMAIN_GATE_OF(name, symbol, PRIVBOX_DOMAIN_FIRST(__VA_ARGS__, ), __VA_ARGS__)

/*
 * PRIVBOX_DOMAIN_CALLBACK(name, handler, Result, Parameter...); defines `name`, a function with
 * that signature for a domain to call, and declares what the host then runs:
 *
 *     static Result handler(void* context, Parameter...);
 *
 * with a privbox_domain_ptr for each pointer among the parameters, and an unsigned char for a bool.
 */
#define PRIVBOX_DOMAIN_CALLBACK(name, handler, ...) \
  PRIVBOX_DOMAIN_CALLBACK_OF(name, handler, PRIVBOX_DOMAIN_FIRST(__VA_ARGS__, ), __VA_ARGS__)

/* Lets this domain call such a function, from now on and with this context. */
#define PRIVBOX_DOMAIN_ALLOW(domain, name, context)                                         \
  privbox_domain_add_callback(domain, (void (*)(void))(name), sizeof(struct name##_packet), \
                              name##_in_host, context)

/* Room in the domain's heap, not cleared, or null. */
void* privbox_domain_allocate(struct privbox_domain* domain, size_t size);
void privbox_domain_release(struct privbox_domain* domain, void* block);

/* These copy only what the domain itself could reach. A text must fit, with its NUL. */
int privbox_domain_read(struct privbox_domain* domain, void* to, privbox_domain_ptr theirs,
                        size_t size);
int privbox_domain_read_text(struct privbox_domain* domain, char* to, privbox_domain_ptr theirs,
                             size_t capacity);
int privbox_domain_write(struct privbox_domain* domain, privbox_domain_ptr theirs, const void* from,
                         size_t size);

/* Gives the domain a duplicate. Returns its number, or -errno. */
int privbox_domain_share_descriptor(struct privbox_domain* domain, int descriptor);

/* Memory under a key of its own, which starts as zeros. */
int privbox_shared_create(struct privbox_shared** made, size_t size);
void* privbox_shared_data(const struct privbox_shared* memory);
void privbox_shared_destroy(struct privbox_shared* memory);

enum privbox_access { PRIVBOX_ACCESS_NONE, PRIVBOX_ACCESS_READ, PRIVBOX_ACCESS_WRITE };

int privbox_domain_share(struct privbox_domain* domain, const struct privbox_shared* memory,
                         enum privbox_access access);

#define PRIVBOX_ANY_CALL (-1L)

/* The filter returns the call's result, or -errno. */
int privbox_domain_filter(struct privbox_domain* domain, long number,
                          long (*filter)(struct privbox_system_call* call, void* context),
                          void* context);

/* The members of C++'s SystemCall. `read` and `write` return 0 or -EFAULT. */
long privbox_call_number(const struct privbox_system_call* call);
long privbox_call_argument(const struct privbox_system_call* call, int index);
void privbox_call_set(struct privbox_system_call* call, int index, long value);
const char* privbox_call_text(struct privbox_system_call* call, int index);
int privbox_call_read(struct privbox_system_call* call, int index, void* to, size_t size);
int privbox_call_write(struct privbox_system_call* call, int index, const void* data, size_t size);
const void* privbox_call_stage(struct privbox_system_call* call, const void* data, size_t size);
long privbox_call_proceed(struct privbox_system_call* call);
long privbox_call_impersonate(struct privbox_system_call* call, long number,
                              const long arguments[6]);

/* The rest serves the macros above. A gate's packet starts with its function. */
int privbox_domain_call(struct privbox_domain* domain, const char* symbol,
                        long (*in_domain)(void*, void*), void* packet, size_t size);
int privbox_domain_add_callback(struct privbox_domain* domain, void (*name)(void), size_t size,
                                long (*in_host)(void*, void*), void* context);
void privbox_domain_call_back(void (*name)(void), void* packet);

#define PRIVBOX_DOMAIN_GATE_OF(name, symbol, Result, ...)                                          \
  struct name##_packet {                                                                           \
    __typeof__(Result) (*function)(PRIVBOX_DOMAIN_PARAMETERS(__VA_ARGS__));                        \
    PRIVBOX_DOMAIN_STORED(Result) result;                                                          \
    PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_MEMBER, __VA_ARGS__)                                        \
  };                                                                                               \
  static long name##_in_domain(void* privbox_raw, void* privbox_none __attribute__((unused))) {    \
    struct name##_packet* packet = privbox_raw;                                                    \
    packet->result = PRIVBOX_DOMAIN_VALUE(                                                         \
        Result, packet->function(PRIVBOX_DOMAIN_LIST(PRIVBOX_DOMAIN_UNPACK, __VA_ARGS__)));        \
    return 0;                                                                                      \
  }                                                                                                \
  __attribute__((unused)) static int name(                                                         \
      struct privbox_domain* privbox_to,                                                           \
      __typeof__(Result)* privbox_result PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_NAMED, __VA_ARGS__)) { \
    struct name##_packet privbox_packet;                                                           \
    /* No old stack travels in the padding. */                                                     \
    __builtin_memset(&privbox_packet, 0, sizeof privbox_packet);                                   \
    __asm__ __volatile__("" : : "r"(&privbox_packet) : "memory");                                  \
    PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_PACK, __VA_ARGS__)                                          \
    const int privbox_error = privbox_domain_call(privbox_to, symbol, name##_in_domain,            \
                                                  &privbox_packet, sizeof privbox_packet);         \
    if (privbox_error != 0 || privbox_result == NULL || PRIVBOX_DOMAIN_IS(Result, void))           \
      return privbox_error;                                                                        \
    unsigned char* privbox_bytes = (unsigned char*)&privbox_packet.result;                         \
    if (PRIVBOX_DOMAIN_IS(Result, _Bool)) *privbox_bytes = *privbox_bytes != 0;                    \
    __builtin_memcpy(privbox_result, privbox_bytes, sizeof privbox_packet.result);                 \
    return 0;                                                                                      \
  }                                                                                                \
  PRIVBOX_DOMAIN_FITS(name)

#define PRIVBOX_DOMAIN_CALLBACK_OF(name, handler, Result, ...)                                     \
  static __typeof__(Result) handler(void* PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_GOT, __VA_ARGS__));   \
  struct name##_packet {                                                                           \
    PRIVBOX_DOMAIN_STORED(Result) result;                                                          \
    PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_GOT_MEMBER, __VA_ARGS__)                                    \
  };                                                                                               \
  static long name##_in_host(void* privbox_raw, void* privbox_context) {                           \
    __typeof__(handler)* const privbox_handler = handler;                                          \
    struct name##_packet* packet = privbox_raw;                                                    \
    packet->result = PRIVBOX_DOMAIN_VALUE(                                                         \
        Result,                                                                                    \
        privbox_handler(privbox_context PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_UNPACK, __VA_ARGS__))); \
    return 0;                                                                                      \
  }                                                                                                \
  __extension__ static __typeof__(Result) name(PRIVBOX_DOMAIN_PARAMETERS(__VA_ARGS__)) {           \
    struct name##_packet privbox_packet;                                                           \
    PRIVBOX_DOMAIN_EACH(PRIVBOX_DOMAIN_PACK, __VA_ARGS__)                                          \
    privbox_domain_call_back((void (*)(void))(name), &privbox_packet);                             \
    return __builtin_choose_expr(PRIVBOX_DOMAIN_IS(Result, void), (void)0, privbox_packet.result); \
  }                                                                                                \
  PRIVBOX_DOMAIN_FITS(name)

#define PRIVBOX_DOMAIN_FITS(name) \
  _Static_assert(sizeof(struct name##_packet) <= 2048, "The arguments and the result have 2 KiB.")

#define PRIVBOX_DOMAIN_IS __builtin_types_compatible_p
#define PRIVBOX_DOMAIN_ANY(Type) (((__typeof__(Type)(*)(void))0)())
#define PRIVBOX_DOMAIN_VALUE(Type, call) \
  __builtin_choose_expr(PRIVBOX_DOMAIN_IS(Type, void), ((void)(call), 0), call)
#define PRIVBOX_DOMAIN_STORED(Type) __typeof__(PRIVBOX_DOMAIN_VALUE(Type, PRIVBOX_DOMAIN_ANY(Type)))

/* The compiler's class 5 is that of pointers. */
#define PRIVBOX_DOMAIN_RECEIVED(Type)                                         \
  __typeof__(__builtin_choose_expr(                                           \
      __builtin_classify_type(PRIVBOX_DOMAIN_ANY(Type)) == 5,                 \
      PRIVBOX_DOMAIN_ANY(privbox_domain_ptr),                                 \
      __builtin_choose_expr(PRIVBOX_DOMAIN_IS(Type, _Bool), (unsigned char)0, \
                            PRIVBOX_DOMAIN_ANY(Type))))

#define PRIVBOX_DOMAIN_MEMBER(n, Type) __typeof__(PRIVBOX_DOMAIN_ANY(Type)) argument##n;
#define PRIVBOX_DOMAIN_GOT_MEMBER(n, Type) PRIVBOX_DOMAIN_RECEIVED(Type) argument##n;
#define PRIVBOX_DOMAIN_GOT(n, Type) , PRIVBOX_DOMAIN_RECEIVED(Type)
#define PRIVBOX_DOMAIN_NAMED(n, Type) , __typeof__(Type) argument##n
#define PRIVBOX_DOMAIN_UNPACK(n, Type) , packet->argument##n
#define PRIVBOX_DOMAIN_PACK(n, Type) \
  __builtin_memcpy(&privbox_packet.argument##n, &argument##n, sizeof argument##n);

/* These three pass over the first of their list, which is the result's type. */
#define PRIVBOX_DOMAIN_EACH(f, ...)                                                           \
  PRIVBOX_DOMAIN_PICK(__VA_ARGS__, PRIVBOX_DOMAIN_12, PRIVBOX_DOMAIN_11, PRIVBOX_DOMAIN_10,   \
                      PRIVBOX_DOMAIN_9, PRIVBOX_DOMAIN_8, PRIVBOX_DOMAIN_7, PRIVBOX_DOMAIN_6, \
                      PRIVBOX_DOMAIN_5, PRIVBOX_DOMAIN_4, PRIVBOX_DOMAIN_3, PRIVBOX_DOMAIN_2, \
                      PRIVBOX_DOMAIN_1, PRIVBOX_DOMAIN_0, )                                   \
  (f, __VA_ARGS__)
#define PRIVBOX_DOMAIN_LIST(f, ...)                                         \
  PRIVBOX_DOMAIN_IF_ANY(PRIVBOX_DOMAIN_REST, PRIVBOX_DOMAIN_0, __VA_ARGS__) \
  (PRIVBOX_DOMAIN_EACH(f, __VA_ARGS__))
#define PRIVBOX_DOMAIN_PARAMETERS(...) \
  PRIVBOX_DOMAIN_IF_ANY(, void, __VA_ARGS__) PRIVBOX_DOMAIN_LIST(PRIVBOX_DOMAIN_NAMED, __VA_ARGS__)

#define PRIVBOX_DOMAIN_IF_ANY(y, n, ...) \
  PRIVBOX_DOMAIN_PICK(__VA_ARGS__, y, y, y, y, y, y, y, y, y, y, y, y, n, )
#define PRIVBOX_DOMAIN_FIRST(first, ...) first
#define PRIVBOX_DOMAIN_REST(...) PRIVBOX_DOMAIN_AFTER(__VA_ARGS__)
#define PRIVBOX_DOMAIN_AFTER(first, ...) __VA_ARGS__
#define PRIVBOX_DOMAIN_PICK(r, a, b, c, d, e, f, g, h, i, j, k, l, picked, ...) picked
#define PRIVBOX_DOMAIN_0(...)
#define PRIVBOX_DOMAIN_1(f, r, T) f(1, T)
#define PRIVBOX_DOMAIN_2(f, r, T, ...) f(2, T) PRIVBOX_DOMAIN_1(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_3(f, r, T, ...) f(3, T) PRIVBOX_DOMAIN_2(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_4(f, r, T, ...) f(4, T) PRIVBOX_DOMAIN_3(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_5(f, r, T, ...) f(5, T) PRIVBOX_DOMAIN_4(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_6(f, r, T, ...) f(6, T) PRIVBOX_DOMAIN_5(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_7(f, r, T, ...) f(7, T) PRIVBOX_DOMAIN_6(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_8(f, r, T, ...) f(8, T) PRIVBOX_DOMAIN_7(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_9(f, r, T, ...) f(9, T) PRIVBOX_DOMAIN_8(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_10(f, r, T, ...) f(10, T) PRIVBOX_DOMAIN_9(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_11(f, r, T, ...) f(11, T) PRIVBOX_DOMAIN_10(f, r, __VA_ARGS__)
#define PRIVBOX_DOMAIN_12(f, r, T, ...) f(12, T) PRIVBOX_DOMAIN_11(f, r, __VA_ARGS__)

#ifdef __cplusplus
}
#endif

#endif
