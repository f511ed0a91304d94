/* SPDX-License-Identifier: GPL-2.0 */
/* What the vault's assembly and its C agree on. vault.h has the structures. */
#ifndef _X86_PRIVBOX_VAULT_LAYOUT_H
#define _X86_PRIVBOX_VAULT_LAYOUT_H

#include <uapi/asm/privbox_vault.h>

/* The LDT's first two entries are the call gate. This is the third, for ring 2. */
#define VAULT_CS		0x16

/* x87, SSE, AVX and AVX-512: all the state that the allowlist can reach. */
#define VAULT_XFEATURES		0xe7

/* struct vault_facts */
#define FACTS_window		0x18
#define FACTS_user_limit	0x20
#define FACTS_fs_to_frame	0x28
#define FACTS_call_count	0x30
#define FACTS_copy_flags	0x38
#define FACTS_closed		0x48
#define FACTS_verw_selector	0x4c
#define FACTS_clean_fpu		0x80
#define FACTS_clean_mxcsr	0x98

/* struct vault_frame */
#define FRAME_mxcsr		0x00
#define FRAME_x87_control	0x04
#define FRAME_gs		0x08
#define FRAME_room_fs		0x70
#define FRAME_room_stack	0x78
#define FRAME_room		0x7c
#define FRAME_busy		0x80
#define FRAME_calls		0x88

#endif /* _X86_PRIVBOX_VAULT_LAYOUT_H */
