// SPDX-License-Identifier: MIT
// Loads only what it is given.
#include <dlfcn.h>
#include <stddef.h>

int main(int count, char** arguments) {
  return count > 1 && dlopen(arguments[1], RTLD_NOW) == NULL;
}
