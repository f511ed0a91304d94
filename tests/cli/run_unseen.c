/* SPDX-License-Identifier: MIT */
/* Does natively, and behind the preloaded library's back, what a box has to know of later. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <ucontext.h>
#include <unistd.h>

int trap(void);
int one(void);
void restore(void);
long set_action(long signal, const void* action);

__asm__(
    "trap: ud2; ret\n"
    "one: mov $1, %eax; ret\n"
    "restore: mov $15, %eax; syscall\n"
    "set_action: xor %edx, %edx; mov $8, %r10d; mov $13, %eax; syscall; ret");

static void skip_trap(int signal, siginfo_t* info, void* frame) {
  greg_t* regs = ((ucontext_t*)frame)->uc_mcontext.gregs;
  if (regs[REG_RIP] != (greg_t)trap || info->si_signo != signal) _exit(3);
  regs[REG_RIP] += 2;
  regs[REG_RAX] = 7;
}

__attribute__((constructor)) static void set_handler(void) {
  const long action[] = {(long)skip_trap, SA_SIGINFO | 0x04000000, (long)restore, 0};
  set_action(SIGILL, action);
}

int main(void) {
  for (int call = 0; call < 20000; ++call) getppid();
  const int trapped = trap();
  const int before = one();
  if (pwrite(open("/proc/self/mem", O_RDWR), "\2", 1, (off_t)one + 1) != 1) return 4;
  printf("%d %d %d\n", trapped, before, one());
  return 0;
}
