// SPDX-License-Identifier: MIT
#include <dlfcn.h>
#include <stdio.h>

void report_linked(void);

int main(int count, char** arguments) {
  if (count != 2) return 2;
  report_linked();
  for (int round = 0; round < 2; ++round) {
    void* plugin = dlopen(arguments[1], RTLD_NOW);
    if (plugin == NULL) return 1;
    ((void (*)(void))dlsym(plugin, "report"))();
    dlclose(plugin);
    puts(dlopen(arguments[1], RTLD_NOW | RTLD_NOLOAD) == NULL ? "unloaded" : "still loaded");
  }
  return 0;
}
