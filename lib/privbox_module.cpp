// SPDX-License-Identifier: MIT
// privbox::module: the C interface, over the runtime of the program that loads the library.
#include <privbox.h>

#include <privbox/box.hpp>

namespace jit = privbox::jit;

int privbox_load_address(void (*function)()) { return jit::program().load(function); }

int privbox_begin_box() {
  return jit::program().begin_box(jit::address_of(__builtin_return_address(0)),
                                  jit::address_of(__builtin_dwarf_cfa()) - 1);
}

void privbox_end_box(const int* scope) { jit::program().end_box(scope); }

int privbox_begin_outside() {
  return jit::program().begin_outside(jit::address_of(__builtin_dwarf_cfa()) - 1);
}

void privbox_end_outside(const int* scope) { jit::program().end_outside(scope); }
