/* SPDX-License-Identifier: MIT */
/* What the files of the runtime inside a vault share. */
#ifndef PRIVBOX_VAULT_RUNTIME_H
#define PRIVBOX_VAULT_RUNTIME_H

#include "layout.h"

extern const volatile struct vault_layout privbox_vault_layout;

/* The kernel's doors, as functions. */
long privbox_door_copy_in(void* to, uint64_t from, uint64_t size);
long privbox_door_copy_out(uint64_t to, const void* from, uint64_t size);
long privbox_door_service(uint64_t number, uint64_t a, uint64_t b, uint64_t c, uint64_t d);

static inline const volatile struct privbox_vault_facts* facts(void) {
  return (const volatile struct privbox_vault_facts*)PRIVBOX_VAULT_FACTS;
}

#endif
