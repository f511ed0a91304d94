/* SPDX-License-Identifier: MIT */
/*
 * For development: the same image, with its window in ring 3 and this file in the kernel's part.
 * The doors run with the vault's fs and must keep its vector registers, so they call no library.
 */
#include "unprotected.h"

#include <asm/prctl.h>
#include <cpuid.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>

#include "../../kernel/abi/privbox_vault.h"

#define WINDOW_SIZE (1UL << 32)
#define TABLE_REACH (8 * WINDOW_SIZE)
#define RESERVED_SIZE (TABLE_REACH + 2 * WINDOW_SIZE)

static char* window __asm__("privbox_unprotected_window") __attribute__((used));
static struct privbox_vault_image header;
static atomic_bool room_taken[PRIVBOX_VAULT_MAX_THREADS];
static atomic_bool sealed;
static pthread_key_t room_key;
/* Privcalls hold it for reading, and fork for writing. */
static pthread_rwlock_t running = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static long raw_call(long number, long a, long b, long c, long d, long e) {
  register long fourth __asm__("r10") = d;
  register long fifth __asm__("r8") = e;
  register long sixth __asm__("r9") = 0;
  __asm__ volatile("syscall"
                   : "+a"(number)
                   : "D"(a), "S"(b), "d"(c), "r"(fourth), "r"(fifth), "r"(sixth)
                   : "rcx", "r11", "memory");
  return number;
}

static char* inside(uint64_t address) { return window + (uint32_t)address; }

static long copy(long system_call, uint64_t vault, uint64_t user, size_t size) {
  const struct iovec local = {inside(vault), size};
  const struct iovec remote = {(void*)user, size};
  const long self = raw_call(SYS_gettid, 0, 0, 0, 0, 0);
  const long copied = raw_call(system_call, self, (long)&local, 1, (long)&remote, 1);
  return copied >= 0 && (size_t)copied == size ? 0 : -EFAULT;
}

static long copy_in(uint64_t to, uint64_t from, size_t size) {
  return copy(SYS_process_vm_readv, to, from, size);
}

static long copy_out(uint64_t to, uint64_t from, size_t size) {
  return copy(SYS_process_vm_writev, from, to, size);
}

static long cut(uint64_t size) {
  return size < PRIVBOX_VAULT_MAX_TRANSFER ? (long)size : PRIVBOX_VAULT_MAX_TRANSFER;
}

static long serve(long service, long a, long b, long c, long d) {
  switch (service) {
    case PRIVBOX_VAULT_READ:
      if (sealed) return -EPERM;
      return raw_call(d == -1 ? SYS_read : SYS_pread64, a, (long)inside(b), cut(c), d, 0);
    case PRIVBOX_VAULT_RANDOM: return raw_call(SYS_getrandom, (long)inside(a), cut(b), 0, 0, 0);
    case PRIVBOX_VAULT_YIELD: return raw_call(SYS_sched_yield, 0, 0, 0, 0, 0);
    case PRIVBOX_VAULT_SEAL: sealed = true; return 0;
    case PRIVBOX_VAULT_TIME: {
      struct timespec now = {0};
      raw_call(SYS_clock_gettime, CLOCK_REALTIME, (long)&now, 0, 0, 0);
      return now.tv_sec * 1000000000 + now.tv_nsec;
    }
    case PRIVBOX_VAULT_CPUID: {
      unsigned* words = (unsigned*)inside(c);
      __cpuid_count((unsigned)a, (unsigned)b, words[0], words[1], words[2], words[3]);
      return 0;
    }
    default: return -ENOSYS;
  }
}

/* Calls the function in rax on the room's stack, whose address rsp holds as an offset. */
void privbox_unprotected_door(void);

__asm__(
    ".pushsection .text\n"
    ".globl privbox_unprotected_door\n"
    ".hidden privbox_unprotected_door\n"
    "privbox_unprotected_door:\n"
    "  mov %rsp, %r10\n"
    "  and $-16, %esp\n"
    "  add privbox_unprotected_window(%rip), %rsp\n"
    "  .irp word, r8, r9, r10, r11\n"
    "  push %\\word\n"
    "  .endr\n"
    "  call *%rax\n"
    "  .irp word, r11, r10, r9, r8\n"
    "  pop %\\word\n"
    "  .endr\n"
    "  mov %r10, %rsp\n"
    "  mov %r11d, %r11d\n"
    "  not %r11\n"
    "  jmp *%gs:(,%r11,8)\n"
    ".popsection\n");

static void write_door(size_t offset, uintptr_t function) {
  const struct __attribute__((packed)) {
    uint8_t load_rax[2];
    uintptr_t function;
    uint8_t jump[6];
    uintptr_t door;
  } code = {{0x48, 0xb8}, function, {0xff, 0x25}, (uintptr_t)privbox_unprotected_door};
  memcpy(window + offset, &code, sizeof code);
}

static void write_code(const char* code) {
  static const unsigned char kResume[] = {0x41, 0xff, 0xe4}; /* jmp r12 */
  memcpy(window + PRIVBOX_VAULT_LEAVE, kResume, sizeof kResume);
  write_door(PRIVBOX_VAULT_COPY_IN, (uintptr_t)copy_in);
  write_door(PRIVBOX_VAULT_COPY_OUT, (uintptr_t)copy_out);
  write_door(PRIVBOX_VAULT_SERVICE, (uintptr_t)serve);
  memcpy(window + PRIVBOX_VAULT_CODE, code, header.code_size);
}

/* The table grows down from the window. */
static char** slot_entry(size_t slot) { return (char**)window - 1 - slot; }

static void write_table(const char* entries) {
  for (size_t slot = 0; slot < header.slot_count; ++slot) {
    uint32_t entry = 0;
    memcpy(&entry, entries + slot * sizeof entry, sizeof entry);
    *slot_entry(slot) = window + entry;
  }
}

static struct privbox_vault_facts* facts(void) { return (void*)(window + PRIVBOX_VAULT_FACTS); }

static uint64_t read_xcr0(void) {
  unsigned words[4] = {0};
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if ((words[2] & bit_OSXSAVE) == 0) return 0;
  __asm__("xgetbv" : "=a"(words[0]), "=d"(words[3]) : "c"(0));
  return (uint64_t)words[3] << 32 | words[0];
}

static bool allow(long offset, size_t size, int access) {
  return mprotect(window + offset, size, access) == 0;
}

static bool fill_window(const char* code) {
  const size_t stored = (size_t)header.constant_size + header.data_size;
  const size_t code_end = PRIVBOX_VAULT_CODE + (size_t)header.code_size;
  const long table = -(long)(header.slot_count * sizeof(char*)) & -PRIVBOX_VAULT_PAGE;
  if (!allow(table, -table, PROT_READ | PROT_WRITE) ||
      !allow(PRIVBOX_VAULT_FACTS, code_end - PRIVBOX_VAULT_FACTS, PROT_READ | PROT_WRITE) ||
      !allow(PRIVBOX_VAULT_DATA, stored + header.zero_size, PROT_READ | PROT_WRITE)) {
    return false;
  }
  *facts() = (struct privbox_vault_facts){1, read_xcr0()};
  write_code(code);
  memcpy(window + PRIVBOX_VAULT_DATA, code + header.code_size, stored);
  write_table(code + header.code_size + stored);
  return allow(PRIVBOX_VAULT_DOORS, code_end - PRIVBOX_VAULT_DOORS, PROT_READ | PROT_EXEC) &&
         allow(PRIVBOX_VAULT_DATA, header.constant_size, PROT_READ);
}

static void release_room(void* taken) { *(atomic_bool*)taken = false; }
static void before_fork(void) { pthread_rwlock_wrlock(&running); }
static void in_parent(void) { pthread_rwlock_unlock(&running); }

static void in_child(void) {
  running = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
  ++facts()->generation;
}

int privbox_unprotected_create(const struct privbox_vault_program* program) {
  if (program->size < sizeof header) return EINVAL;
  memcpy(&header, program->image, sizeof header);
  const size_t size = sizeof header + header.code_size + header.constant_size + header.data_size +
                      header.slot_count * sizeof(uint32_t);
  if (header.magic != PRIVBOX_VAULT_MAGIC || size != program->size) return EINVAL;
  char* reserved =
      mmap(NULL, RESERVED_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (reserved == MAP_FAILED) return errno;
  window = (char*)(((uintptr_t)reserved + TABLE_REACH + WINDOW_SIZE - 1) & -WINDOW_SIZE);
  int error = fill_window((const char*)program->image + sizeof header) ? 0 : errno;
  if (error == 0) error = pthread_key_create(&room_key, release_room);
  if (error == 0) error = pthread_atfork(before_fork, in_parent, in_child);
  if (error != 0) munmap(reserved, RESERVED_SIZE);
  return error;
}

static long room_offset(const atomic_bool* taken) {
  return PRIVBOX_VAULT_ROOMS + (taken - room_taken) * PRIVBOX_VAULT_ROOM_SIZE;
}

static char* find_room(void) {
  atomic_bool* taken = pthread_getspecific(room_key);
  if (taken != NULL) return window + room_offset(taken);
  for (taken = room_taken; taken < room_taken + PRIVBOX_VAULT_MAX_THREADS; ++taken) {
    if (atomic_exchange(taken, true)) continue;
    if (allow(room_offset(taken) + PRIVBOX_VAULT_ROOM_GUARD,
              PRIVBOX_VAULT_ROOM_SIZE - PRIVBOX_VAULT_ROOM_GUARD, PROT_READ | PROT_WRITE) &&
        pthread_setspecific(room_key, taken) == 0) {
      return window + room_offset(taken);
    }
    release_room(taken);
    break;
  }
  return NULL;
}

/* The door LEAVE jumps to r12. As in ring 2, each side has its own floating-point modes. */
long privbox_unprotected_enter(uint64_t number, const uint64_t words[6], char* entry, long stack);

__asm__(
    ".pushsection .text\n"
    ".globl privbox_unprotected_enter\n"
    ".hidden privbox_unprotected_enter\n"
    "privbox_unprotected_enter:\n"
    "  push %rbx\n"
    "  push %r12\n"
    "  push $0x1f80\n"
    "  sub $8, %rsp\n"
    "  stmxcsr (%rsp)\n"
    "  fnstcw 4(%rsp)\n"
    "  ldmxcsr 8(%rsp)\n"
    "  fninit\n"
    "  mov %rsp, %rbx\n"
    "  lea 0f(%rip), %r12\n"
    "  mov %rcx, %rsp\n"
    "  mov %rdi, %rax\n"
    "  mov %rdx, %r11\n"
    "  mov (%rsi), %rdi\n"
    "  mov 16(%rsi), %rdx\n"
    "  mov 24(%rsi), %rcx\n"
    "  mov 32(%rsi), %r8\n"
    "  mov 40(%rsi), %r9\n"
    "  mov 8(%rsi), %rsi\n"
    "  jmp *%r11\n"
    "0:fninit\n"
    "  ldmxcsr (%rbx)\n"
    "  fldcw 4(%rbx)\n"
    "  lea 16(%rbx), %rsp\n"
    "  pop %r12\n"
    "  pop %rbx\n"
    "  ret\n"
    ".popsection\n");

static long enter(uint64_t number, const uint64_t words[6], const char* room) {
  return privbox_unprotected_enter(number, words, *slot_entry(number),
                                   room - window + PRIVBOX_VAULT_ROOM_STACK);
}

static long swap_base(long get, long set, long base) {
  long old = 0;
  raw_call(SYS_arch_prctl, get, (long)&old, 0, 0, 0);
  raw_call(SYS_arch_prctl, set, base, 0, 0, 0);
  return old;
}

struct privbox_vault_outcome privbox_unprotected_call(uint64_t number, const uint64_t words[6]) {
  const bool is_new = pthread_getspecific(room_key) == NULL;
  char* room = find_room();
  if (room == NULL) return (struct privbox_vault_outcome){0, EAGAIN};

  /* glibc's own signals too: no handler could run with the vault's fs. */
  const uint64_t all_signals = ~(uint64_t)0;
  uint64_t mask = 0;
  raw_call(SYS_rt_sigprocmask, SIG_SETMASK, (long)&all_signals, (long)&mask, sizeof mask, 0);
  pthread_rwlock_rdlock(&running);
  const long gs = swap_base(ARCH_GET_GS, ARCH_SET_GS, (long)window);
  const long fs = swap_base(ARCH_GET_FS, ARCH_SET_FS, (long)room + PRIVBOX_VAULT_ROOM_FS);
  if (is_new) enter(header.call_count - 1, words, room);
  const long value = enter(number, words, room);
  raw_call(SYS_arch_prctl, ARCH_SET_FS, fs, 0, 0, 0);
  raw_call(SYS_arch_prctl, ARCH_SET_GS, gs, 0, 0, 0);
  pthread_rwlock_unlock(&running);
  raw_call(SYS_rt_sigprocmask, SIG_SETMASK, (long)&mask, 0, sizeof mask, 0);
  return (struct privbox_vault_outcome){value, 0};
}
