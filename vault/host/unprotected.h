/* SPDX-License-Identifier: MIT */
#ifndef PRIVBOX_VAULT_UNPROTECTED_H
#define PRIVBOX_VAULT_UNPROTECTED_H

#include <privbox/vault.h>

#pragma GCC visibility push(hidden)

/* Returns 0 or errno. */
int privbox_unprotected_create(const struct privbox_vault_program* program);

/* The number is one of the program's own. */
struct privbox_vault_outcome privbox_unprotected_call(uint64_t number, const uint64_t words[6]);

#pragma GCC visibility pop

#endif
