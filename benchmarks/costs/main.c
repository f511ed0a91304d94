/* SPDX-License-Identifier: MIT */
/* bench-costs: a program without Privbox that does, after a burst of system calls, one of the
 * things that cost a box the most. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int copy_blocks(int device) {
  char block[64];
  for (int count = 0; count < 250; ++count) {
    if (read(device, block, sizeof block) < 0 || write(device, block, sizeof block) < 0) return 1;
  }
  return 0;
}

static int fork_children(int device, long count) {
  for (long index = 0; index < count; ++index) {
    const pid_t child = fork();
    if (child == 0) _exit(dprintf(device, "%ld %f", index, (double)index / 2) < 0);
    int status = 1;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0) return 1;
  }
  return 0;
}

static int call_generated_code(long count) {
  unsigned char* code =
      mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (code == MAP_FAILED) return 1;
  *code = 0xc3; /* ret */
  if (mprotect(code, 4096, PROT_READ | PROT_EXEC) != 0) return 1;
  void (*generated)(void) = NULL;
  memcpy(&generated, &code, sizeof generated);
  while (count-- > 0) generated();
  return 0;
}

static int cycle_plugin(long count) {
  while (count-- > 0) {
    void* plugin = dlopen(PLUGIN, RTLD_NOW);
    void* symbol = plugin != NULL ? dlsym(plugin, "thrice") : NULL;
    long (*thrice)(long) = NULL;
    memcpy(&thrice, &symbol, sizeof thrice);
    if (thrice == NULL || thrice(count) != 3 * count || dlclose(plugin) != 0) return 1;
  }
  return 0;
}

int main(int argc, char** argv) {
  const char* work = argc == 3 ? argv[1] : "";
  const long count = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
  const int device = open("/dev/zero", O_RDWR);
  if (copy_blocks(device) != 0) return 1;
  if (strcmp(work, "forks") == 0) return fork_children(device, count);
  if (strcmp(work, "generated") == 0) return call_generated_code(count);
  if (strcmp(work, "plugins") == 0) return cycle_plugin(count);
  fputs("usage: bench-costs forks|generated|plugins COUNT\n", stderr);
  return 2;
}
