/* SPDX-License-Identifier: MIT */
/*
 * C++ exceptions. The stack holds slots, and the unwind tables native addresses.
 * libgcc and the personality routine use only distances from a function's start, so it is enough
 * to shift that start as far as the return address was shifted.
 */
#include <stdlib.h>
#include <unwind.h>

#include "runtime.h"

struct frame_bases {
  char* text;
  char* data;
  char* function;
};

const void* __real__Unwind_Find_FDE(uintptr_t pc, struct frame_bases* bases);
void __real__Unwind_SetIP(struct _Unwind_Context* context, uintptr_t pc);

static uintptr_t native_address(uintptr_t return_address) { return return_address >> 32; }

static int compare(const void* native, const void* pad) {
  return (int)(*(const uint32_t*)native - ((const struct vault_landing_pad*)pad)->native);
}

/* The unwinder asks about the last byte of the call. */
const void* __wrap__Unwind_Find_FDE(uintptr_t pc, struct frame_bases* bases) {
  const uintptr_t native = native_address(pc + 1);
  if (native == 0) return NULL;
  const void* description = __real__Unwind_Find_FDE(native - 1, bases);
  bases->function += pc + 1 - native;
  return description;
}

void __wrap__Unwind_SetIP(struct _Unwind_Context* context, uintptr_t shifted_pad) {
  const uintptr_t caller = _Unwind_GetIP(context);
  const uint32_t native = shifted_pad - (caller - native_address(caller));
  const struct vault_landing_pad* pad =
      bsearch(&native, (const void*)privbox_vault_layout.landing_pads,
              privbox_vault_layout.landing_pad_count, sizeof *pad, compare);
  if (pad == NULL) __builtin_trap();
  __real__Unwind_SetIP(context, pad->slot);
}
