// SPDX-License-Identifier: MIT
// Writes through glibc, or with -DINLINE past it.
#include <sys/syscall.h>
#include <unistd.h>

extern void (*while_loading)(void);

__attribute__((constructor)) static void loaded(void) {
  if (while_loading != NULL) while_loading();
}

ssize_t plugin_write(int fd, const void* data, size_t size) {
#ifdef INLINE
  ssize_t result = SYS_write;
  __asm__ volatile("syscall"
                   : "+a"(result)
                   : "D"(fd), "S"(data), "d"(size)
                   : "rcx", "r11", "memory");
  return result;
#else
  return write(fd, data, size);
#endif
}
