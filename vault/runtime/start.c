/* SPDX-License-Identifier: MIT */
/*
 * Starts the vault's own copy of glibc, and each thread in it. glibc is told of no CPU feature, so
 * it picks its SSE2 routines.
 */
#include <elf.h>
#include <errno.h>
#include <malloc.h>
#include <privbox/privcall.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/single_threaded.h>

#include "runtime.h"

typedef long privcall_function(const uint64_t words[6]);
typedef void constructor(int argc, char** argv, char** environment);

/* From the linker. */
extern const Elf64_Ehdr __ehdr_start;
extern const Elf64_Rela __rela_iplt_start[], __rela_iplt_end[];
void _init(void);
extern constructor *__preinit_array_start[], *__preinit_array_end[];
extern constructor *__init_array_start[], *__init_array_end[];
extern const struct privbox_privcall __start_privcalls[] __attribute__((weak));
extern const struct privbox_privcall __stop_privcalls[] __attribute__((weak));

/* From glibc. An array is its description of a field, for debuggers: bits, count and offset. */
extern const uint32_t _thread_db_pthread_tid[3], _thread_db_pthread_specific[3];
extern const uint32_t _thread_db_sizeof_pthread, _thread_db_sizeof_pthread_key_data;
void __ctype_init(void);
void __call_tls_dtors(void) __attribute__((weak));
void __nptl_deallocate_tsd(void);
void __libc_thread_freeres(void);
extern long __x86_shared_non_temporal_threshold __attribute__((weak));

/* The part of glibc's thread block that the x86-64 ABI fixes. */
struct thread_header {
  struct thread_header* pointer;
  void* modules;
  struct thread_header* self;
  int multiple_threads;
  int scope_flag;
  uintptr_t system_call_entry;
  uintptr_t guards[2]; /* of the stack, and of stored code addresses */
};

/* Not zeros, which would have no place in the file. */
const volatile struct vault_layout privbox_vault_layout = {.heap_start = 1};

/* A power of two, above the number that follows the program's highest. */
enum { TABLE_SIZE = 2 * PRIVCALL_LIMIT };

static privcall_function* table[TABLE_SIZE];
static uintptr_t guards[2];

static long no_such_call(const uint64_t words[6]) {
  (void)words;
  return -ENOSYS;
}

/* memcpy works only once start_process has chosen one. */
static void copy_thread_variables(char* thread, bool is_used) {
  const Elf64_Phdr* segments = (const void*)((const char*)&__ehdr_start + __ehdr_start.e_phoff);
  for (const Elf64_Phdr* tls = segments; tls < segments + __ehdr_start.e_phnum; ++tls) {
    if (tls->p_type != PT_TLS) continue;
    volatile char* to = thread - ((tls->p_memsz + tls->p_align - 1) & -tls->p_align);
    for (size_t at = 0; at < tls->p_filesz; ++at) to[at] = ((const char*)tls->p_vaddr)[at];
    for (size_t at = tls->p_filesz; is_used && at < tls->p_memsz; ++at) to[at] = 0;
  }
}

static uintptr_t own_room(void) {
  return (uintptr_t)__builtin_frame_address(0) & -(uintptr_t)PRIVBOX_VAULT_ROOM_SIZE;
}

static void set_up_thread(void) {
  enum { KEYS_IN_BLOCK = 32 };
  char* thread = (char*)(own_room() + PRIVBOX_VAULT_ROOM_FS);
  struct thread_header* header = (struct thread_header*)thread;
  const bool is_used = header->self != NULL;
  if (is_used) memset(thread, 0, _thread_db_sizeof_pthread);
  header->pointer = header->self = header;
  header->multiple_threads = 1;
  header->guards[0] = guards[0] & ~(uintptr_t)0xff; /* a string's copy stops at it */
  header->guards[1] = guards[1];
  /* Locks name their owner by it. */
  *(int*)(thread + _thread_db_pthread_tid[2]) = (int)(own_room() / PRIVBOX_VAULT_ROOM_SIZE);
  /* The first block of pthread_setspecific's values lies just before the list of blocks. */
  char** blocks = (char**)(thread + _thread_db_pthread_specific[2]);
  blocks[0] = (char*)blocks - (size_t)KEYS_IN_BLOCK * _thread_db_sizeof_pthread_key_data;
  copy_thread_variables(thread, is_used);
  __ctype_init();
}

/* A new thread has this room. The last one ends as glibc would end it, or its memory would leak. */
static long replace_thread(const uint64_t words[6]) {
  (void)words;
  if (__call_tls_dtors != NULL) __call_tls_dtors();
  __nptl_deallocate_tsd();
  __libc_thread_freeres();
  set_up_thread();
  return 0;
}

static void construct(constructor** from, constructor** to) {
  char* nothing[] = {NULL};
  for (; from != to; ++from) (*from)(0, nothing, nothing);
}

static void start_process(void) {
  for (const Elf64_Rela* choice = __rela_iplt_start; choice != __rela_iplt_end; ++choice) {
    *(uintptr_t*)choice->r_offset = ((uintptr_t(*)(void))choice->r_addend)();
  }
  /* memcpy needs a size from which to bypass the cache, and glibc finds one only before main. */
  if (&__x86_shared_non_temporal_threshold != NULL) __x86_shared_non_temporal_threshold = 1 << 20;
  __libc_single_threaded = 0;
  /* One heap, which only brk extends. */
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  mallopt(M_TOP_PAD, 0);
  for (size_t number = 0; number < PRIVCALL_LIMIT; ++number) table[number] = no_such_call;
  uint64_t highest = 0;
  for (const struct privbox_privcall* call = __start_privcalls; call != __stop_privcalls; ++call) {
    table[call->number] = call->function;
    if (call->number > highest) highest = call->number;
  }
  table[highest + 1] = replace_thread;
  construct(__preinit_array_start, __preinit_array_end);
  _init();
  construct(__init_array_start, __init_array_end);
}

__attribute__((noinline)) static void start_thread(void) {
  static atomic_bool claimed;
  static atomic_bool started;
  const bool first = !atomic_exchange(&claimed, true);
  if (first && privbox_door_service(PRIVBOX_VAULT_RANDOM, (uintptr_t)guards, sizeof guards, 0, 0) !=
                   sizeof guards) {
    __builtin_trap();
  }
  while (!first && !atomic_load(&started)) privbox_door_service(PRIVBOX_VAULT_YIELD, 0, 0, 0, 0);
  set_up_thread();
  if (first) start_process();
  atomic_store(&started, true);
}

/* privbox_vault_enter has put the argument registers in `words`. */
long privbox_vault_serve(const uint64_t words[6], uint64_t number) {
  uintptr_t thread;
  __asm__ volatile("mov %%fs:0, %0" : "=r"(thread));
  if (thread == 0) {
    start_thread();
    if (table[number % TABLE_SIZE] == replace_thread) return 0;
  }
  return table[number % TABLE_SIZE](words);
}

int privbox_copy_in(void* to, privbox_user_ptr from, size_t size) {
  return (int)privbox_door_copy_in(to, from.address, size);
}

int privbox_copy_out(privbox_user_ptr to, const void* from, size_t size) {
  return (int)privbox_door_copy_out(to.address, from, size);
}

int privbox_seal(void) { return (int)privbox_door_service(PRIVBOX_VAULT_SEAL, 0, 0, 0, 0); }

int privbox_privilege_level(void) {
  int selector;
  __asm__ volatile("mov %%cs, %0" : "=a"(selector));
  return selector & 3;
}
