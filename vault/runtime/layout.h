/* SPDX-License-Identifier: MIT */
/* What the translator and the runtime inside a vault agree on. */
#ifndef PRIVBOX_VAULT_LAYOUT_H
#define PRIVBOX_VAULT_LAYOUT_H

#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#include "../../kernel/abi/privbox_vault.h"

/* The translator fills in the symbol privbox_vault_layout. All are offsets in the window. */
struct vault_layout {
  uint64_t landing_pads;
  uint64_t landing_pad_count;
  uint64_t heap_start;
  uint64_t heap_end;
};

/*
 * A code pointer is the number of a slot. In a vault that throws, a return address has its native
 * address in the upper half, which a dispatch ignores. The code ends with such a value for each
 * landing pad, in ascending order, each dressed as an instruction for the verifier.
 */
struct __attribute__((packed)) vault_landing_pad {
  uint8_t opcode[2];
  uint32_t slot;
  uint32_t native;
};

/* Translated code parks registers at these offsets from fs, above glibc's own block. */
enum vault_spill {
  VAULT_SPILL_BRANCH = 0xfe8,
  VAULT_SPILL_ADDRESS = 0xff0,
  VAULT_SPILL_VALUE = 0xff8
};

#define VAULT_TEXT(value) #value
#define VAULT_VALUE_TEXT(macro) VAULT_TEXT(macro)

#endif
