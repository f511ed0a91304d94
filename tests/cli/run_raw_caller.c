// SPDX-License-Identifier: MIT
// Makes its system calls without glibc, as a Go program does. With OWN_START it also has its own
// entry point, as one does that was built without cgo.
#include <sys/syscall.h>

static void call(long number) {
  __asm__ volatile("syscall" : "+a"(number) : "D"(0) : "rcx", "r11");
}

int main(void) {
  for (int round = 0; round < 5000; ++round) call(SYS_getppid);
  call(SYS_exit_group);
}

#ifdef OWN_START
__asm__(".globl _start; _start: call main");
#endif
