/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT */
/*
 * What the kernel, the verifier and the translator agree on: the layout of a
 * box, the image format and the arch_prctl() calls.
 */
#ifndef _UAPI_ASM_X86_PRIVBOX_H
#define _UAPI_ASM_X86_PRIVBOX_H

#define PRIVBOX_ABI_VERSION	2

/*
 * A box and its twin share one layout. All addresses in this file are offsets
 * from the start of either.
 *
 *	PRIVBOX_TABLE	slots of 8 bytes: where indirect branches may go
 *	PRIVBOX_PRIVATE	one page for the owner's own use
 *	PRIVBOX_DOORS	one page of the owner's code: the ways out
 *	PRIVBOX_CODE	the images, in load order, up to PRIVBOX_SIZE
 */
#define PRIVBOX_PAGE		0x1000
#define PRIVBOX_TABLE		0
#define PRIVBOX_PRIVATE		0x81000
#define PRIVBOX_DOORS		0x82000
#define PRIVBOX_CODE		0x83000
#define PRIVBOX_SIZE		0x10000000

/* Slots 0 to 0xffff serve indirect branches. A new slot holds PRIVBOX_LEAVE. */
#define PRIVBOX_EMPTY_SLOT	0x10000	/* for a ret that no call matches */
#define PRIVBOX_SLOTS		0x10001

#define PRIVBOX_GATE		(PRIVBOX_DOORS + 0x00)	/* call: system call */
#define PRIVBOX_GATE_DONE	(PRIVBOX_DOORS + 0x40)	/* twin: after syscall */
#define PRIVBOX_LEAVE		(PRIVBOX_DOORS + 0x80)	/* jmp: side exit */
#define PRIVBOX_EMPTY		(PRIVBOX_DOORS + 0xc0)	/* return stack's floor */

/*
 * The hardware stack holds return addresses only, in the upper half of one
 * page. The slot at PRIVBOX_STACK_FLOOR holds the address of PRIVBOX_EMPTY.
 */
#define PRIVBOX_STACK_FLOOR	0xff8
#define PRIVBOX_STACK_ROOM	0x800	/* a landing sets it, which empties a full stack */

/* The largest negative displacement, and the largest step of r10. */
#define PRIVBOX_REACH		0x80000

#define PRIVBOX_IMAGE_MAGIC	0x58424250	/* "PBBX" */
#define PRIVBOX_IMAGE_VERSION	1
#define PRIVBOX_IMAGE_MAX_CODE	0x1000000

#define ARCH_PRIVBOX_VERSION	0x7001	/* returns PRIVBOX_ABI_VERSION */
#define ARCH_PRIVBOX_CREATE	0x7002	/* struct privbox_create_args * */
#define ARCH_PRIVBOX_LOAD	0x7003	/* struct privbox_load_args * */
#define ARCH_PRIVBOX_INVOKE	0x7004	/* the offset of an entry */
#define ARCH_PRIVBOX_COUNTS	0x7005	/* struct privbox_counts * */

#define PRIVBOX_REASON_SIZE	160

#ifndef __ASSEMBLY__
#include <linux/types.h>

/* Followed by code_size bytes of code, then slot_count struct privbox_slot. */
struct privbox_image {
	__u32 magic;
	__u32 version;
	__u32 start;		/* where the previous image ends, or PRIVBOX_CODE */
	__u32 code_size;	/* whole pages, padded with ud2 */
	__u32 slot_count;	/* at most PRIVBOX_SLOTS */
	__u32 flags;		/* PRIVBOX_IMAGE_* */
};

/* Set every slot but PRIVBOX_EMPTY_SLOT to PRIVBOX_LEAVE first. */
#define PRIVBOX_IMAGE_RESET	1

struct privbox_slot {
	__u32 index;
	__u32 entry;		/* in this image or an earlier one */
};

struct privbox_create_args {
	__u32 abi_version;
	__u32 flags;		/* must be 0 */
	__u64 twin;		/* page aligned; the caller maps it */
	char reason[PRIVBOX_REASON_SIZE];	/* out, on failure */
};

/*
 * With image and size 0: load into an empty box the code that the parent's had
 * at the fork, and no slots. Returns the offset at which the code now ends.
 */
#define PRIVBOX_LOAD_INHERITED	1

struct privbox_load_args {
	__u64 image;
	__u64 size;
	__u32 offset;		/* out, on ENOEXEC: from the image's first code byte */
	__u32 flags;		/* PRIVBOX_LOAD_* */
	char reason[PRIVBOX_REASON_SIZE];	/* out, on failure */
};

/* Of the whole process, since it created its box. */
struct privbox_counts {
	__u64 gate_calls;
	__u64 invokes;
	__u64 side_exits;	/* every change from the box to ring 3 */
	__u64 code_bytes;
};
#endif /* __ASSEMBLY__ */

#endif /* _UAPI_ASM_X86_PRIVBOX_H */
