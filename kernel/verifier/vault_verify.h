/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The interface of the vault's verifier. Like the box's it is freestanding, and
 * valid as kernel C and as C++. docs/internals/vault-sandbox.md states its rules.
 */
#ifndef PRIVBOX_VAULT_VERIFY_H
#define PRIVBOX_VAULT_VERIFY_H

#include "verify.h"

#ifdef __KERNEL__
#include <uapi/asm/privbox_vault.h>
#else
#include "../abi/privbox_vault.h"
#endif

/* The verifier's scratch space: a bit for each byte of code. */
#define PRIVBOX_VAULT_MAP_BYTES(code_size) ((code_size) / 8)

PRIVBOX_IN_HEADER inline const __u32 *privbox_vault_slots(const struct privbox_vault_image *image)
{
	return (const __u32 *)((const __u8 *)(image + 1) + image->code_size +
			       image->constant_size + image->data_size);
}

/* Checks a header alone, so that a caller can size its buffers by it. */
PRIVBOX_API struct privbox_verdict
privbox_vault_check_header(const struct privbox_vault_image *image, __u64 size);

/*
 * Checks a whole image of @size bytes, which must not change meanwhile. @starts
 * is PRIVBOX_VAULT_MAP_BYTES(code_size) zeroed bytes. @interrupted, if set, is
 * called once a page; non-zero abandons the verification.
 */
PRIVBOX_API struct privbox_verdict
privbox_vault_verify(const struct privbox_vault_image *image, __u64 size, __u8 *starts,
		     int (*interrupted)(void));

#endif /* PRIVBOX_VAULT_VERIFY_H */
