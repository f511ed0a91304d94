/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * The verifier's interface. The source is freestanding, allocates nothing, and
 * is valid as kernel C and as C++. docs/internals/sandbox.md states its rules.
 */
#ifndef PRIVBOX_VERIFY_H
#define PRIVBOX_VERIFY_H

#ifdef __KERNEL__
#include <uapi/asm/privbox.h>
#else
#include "../abi/privbox.h"
#endif

/* The header-only library compiles verify.c as inline functions. */
#ifdef __cplusplus
#define PRIVBOX_API inline
#define PRIVBOX_IN_HEADER
#define PRIVBOX_LOCAL inline
#define PRIVBOX_NULL nullptr
#else
#define PRIVBOX_API
#define PRIVBOX_IN_HEADER static
#define PRIVBOX_LOCAL static
#define PRIVBOX_NULL ((void *)0)
#endif

/* What may arrive at a byte of code. */
enum privbox_label {
	PRIVBOX_LABEL_NONE,
	PRIVBOX_LABEL_JUMP,	/* a direct jump */
	PRIVBOX_LABEL_CALL,	/* a jump or a call */
	PRIVBOX_LABEL_ENTRY,	/* a jump, a table slot or an invoke; no call */
};

/* A label map has two bits for each byte of code. */
#define PRIVBOX_LABEL_BYTES(code_size) ((code_size) / 4)

PRIVBOX_IN_HEADER inline enum privbox_label privbox_label_at(const __u8 *labels, __u32 at)
{
	return (enum privbox_label)(labels[at / 4] >> (at % 4 * 2) & 3);
}

/* The box that an image is to extend. */
struct privbox_host {
	__u32 end;	/* of the code that it has, or PRIVBOX_CODE */
	void *data;
	/* The label at an offset in [PRIVBOX_CODE, end). */
	enum privbox_label (*label)(void *data, __u32 offset);
	/* Called once a page, if set. Non-zero abandons the verification. */
	int (*interrupted)(void *data);
};

enum privbox_outcome {
	PRIVBOX_ACCEPTED,
	PRIVBOX_MALFORMED,	/* EINVAL: the header, a size or a slot */
	PRIVBOX_TOO_BIG,	/* E2BIG */
	PRIVBOX_REJECTED,	/* ENOEXEC: the code breaks a rule */
	PRIVBOX_INTERRUPTED,	/* EINTR */
};

struct privbox_verdict {
	enum privbox_outcome outcome;
	__u32 offset;		/* from the image's first code byte */
	const char *reason;	/* static text; NULL when accepted */
	const char *subject;	/* a register's name to print before it, or "" */
};

/* Checks a header alone, so that a caller can size its buffers by it. */
PRIVBOX_API struct privbox_verdict
privbox_check_header(const struct privbox_image *image, __u64 size, __u32 end);

/*
 * Checks a whole image of @size bytes, header included, which must not change
 * meanwhile. Fills @labels, PRIVBOX_LABEL_BYTES(code_size) zeroed bytes.
 */
PRIVBOX_API struct privbox_verdict
privbox_verify(const struct privbox_image *image, __u64 size,
	       const struct privbox_host *host, __u8 *labels);

/*
 * The length of the instruction at @code if it is on the allowlist and does not
 * branch, else 0. Its registers and its address are not judged.
 */
PRIVBOX_API unsigned int privbox_allowed_length(const __u8 *code, __u32 available);

#endif /* PRIVBOX_VERIFY_H */
