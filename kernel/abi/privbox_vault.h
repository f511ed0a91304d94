/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT */
/*
 * What the kernel, the vault's verifier and its translator agree on: the layout
 * of the window, the image format, the doors and the arch_prctl() calls.
 */
#ifndef _UAPI_ASM_X86_PRIVBOX_VAULT_H
#define _UAPI_ASM_X86_PRIVBOX_VAULT_H

#define PRIVBOX_VAULT_ABI_VERSION	1

/* An address in a vault, here and in its code, is an offset into its 4 GiB window. */
#define PRIVBOX_VAULT_PAGE		0x1000
#define PRIVBOX_VAULT_FACTS		0x10000		/* struct privbox_vault_facts */
#define PRIVBOX_VAULT_DOORS		0x11000		/* the kernel's code */
#define PRIVBOX_VAULT_CODE		0x12000
#define PRIVBOX_VAULT_DATA		0x10000000	/* constants, data, zeros */
#define PRIVBOX_VAULT_ROOMS		0x80000000	/* one for each thread */

/* In a room. The stack grows down to the guard; fs points above the thread's variables. */
#define PRIVBOX_VAULT_ROOM_GUARD	0x10000
#define PRIVBOX_VAULT_ROOM_STACK	0xf0000
#define PRIVBOX_VAULT_ROOM_FS		0xff000
#define PRIVBOX_VAULT_ROOM_SIZE		0x100000

#define PRIVBOX_VAULT_MAX_THREADS	2048
#define PRIVBOX_VAULT_MAX_SLOTS		0x400000
#define PRIVBOX_VAULT_MAX_CODE		0x4000000
#define PRIVBOX_VAULT_MAX_DATA		0x4000000	/* constants and data together */

/* The doors are reached by a direct jump. All but the first go on at the slot in r11. */
#define PRIVBOX_VAULT_LEAVE		(PRIVBOX_VAULT_DOORS + 0x000)	/* ends the privcall */
#define PRIVBOX_VAULT_COPY_IN		(PRIVBOX_VAULT_DOORS + 0x100)	/* (to, ring 3, size) */
#define PRIVBOX_VAULT_COPY_OUT		(PRIVBOX_VAULT_DOORS + 0x200)	/* (ring 3, from, size) */
#define PRIVBOX_VAULT_SERVICE		(PRIVBOX_VAULT_DOORS + 0x300)	/* (service, ...) */

#define PRIVBOX_VAULT_READ		1	/* (fd, to, size, position or -1) */
#define PRIVBOX_VAULT_RANDOM		2	/* (to, size) */
#define PRIVBOX_VAULT_TIME		3	/* (): nanoseconds since 1970 */
#define PRIVBOX_VAULT_CPUID		4	/* (leaf, subleaf, __u32 to[4]) */
#define PRIVBOX_VAULT_YIELD		5	/* () */
#define PRIVBOX_VAULT_SEAL		6	/* (): every later read fails with EPERM */

/* A read, or a request for random bytes, is cut to this size. */
#define PRIVBOX_VAULT_MAX_TRANSFER	0x10000

/* A privcall is a far call to this selector. */
#define PRIVBOX_VAULT_GATE		0x07

#define PRIVBOX_VAULT_MAGIC		0x56424250	/* "PBBV" */
#define PRIVBOX_VAULT_IMAGE_VERSION	1

#define ARCH_PRIVBOX_VAULT_STATUS	0x7010	/* struct privbox_vault_status * */
#define ARCH_PRIVBOX_VAULT_CREATE	0x7011	/* struct privbox_vault_create_args * */
#define ARCH_PRIVBOX_VAULT_ATTACH	0x7012	/* 0: gives the thread a room */

#define PRIVBOX_VAULT_ABSENT		0
#define PRIVBOX_VAULT_READY		1
#define PRIVBOX_VAULT_WIPED		2	/* by a fault */

#define PRIVBOX_VAULT_REASON_SIZE	160

#ifndef __ASSEMBLY__
#include <linux/types.h>

/*
 * Followed by the code, the constants, the data, and slot_count __u32s: the
 * address of each slot's entry, or 0. The four sizes are whole pages.
 */
struct privbox_vault_image {
	__u32 magic;
	__u32 version;
	__u32 flags;		/* must be 0 */
	__u32 call_count;	/* privcall N starts at slot N */
	__u32 slot_count;
	__u32 code_size;	/* at PRIVBOX_VAULT_CODE, padded with ud2 */
	__u32 constant_size;	/* at PRIVBOX_VAULT_DATA, read-only */
	__u32 data_size;	/* after the constants */
	__u32 zero_size;	/* after the data; a page costs memory once touched */
	__u32 reserved;		/* must be 0 */
};

/* Read-only for the vault. The rest of its page is the kernel's business. */
struct privbox_vault_facts {
	__u64 generation;	/* 1 at create; in a forked child, the parent's plus 1 */
	__u64 xcr0;
};

struct privbox_vault_create_args {
	__u32 abi_version;
	__u32 flags;		/* must be 0 */
	__u64 image;
	__u64 size;
	__u32 offset;		/* out, on ENOEXEC: from the first code byte */
	__u32 reserved;		/* must be 0 */
	char reason[PRIVBOX_VAULT_REASON_SIZE];	/* out, on failure */
};

struct privbox_vault_status {
	__u32 abi_version;
	__u32 state;		/* PRIVBOX_VAULT_ABSENT, _READY or _WIPED */
	__u64 window;		/* where the CPU finds it; the same in every process */
	__u64 resident_bytes;	/* of writable memory */
	__u32 threads;		/* that hold a room */
	__u32 fault_vector;	/* when wiped: the CPU's exception number, */
	__u32 fault_offset;	/* the instruction's place in the window, */
	__u32 fault_error;	/* and EFAULT; ENOMEM for want of a page; EINTR if killed */
};
#endif /* __ASSEMBLY__ */

#endif /* _UAPI_ASM_X86_PRIVBOX_VAULT_H */
