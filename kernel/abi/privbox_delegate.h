/* SPDX-License-Identifier: (GPL-2.0 WITH Linux-syscall-note) OR MIT */
/*
 * The delegate hands chosen system calls of a thread to a monitor in the same
 * process, depending on the protection keys that the caller holds.
 *
 *	prctl(PR_PRIVBOX_DELEGATE, &args, sizeof(args), 0, 0)	sets or replaces it
 *	prctl(PR_PRIVBOX_DELEGATE, 0, 0, 0, 0)			removes it
 *
 * It belongs to the calling thread, and neither clone() nor execve() keeps it.
 */
#ifndef _UAPI_ASM_X86_PRIVBOX_DELEGATE_H
#define _UAPI_ASM_X86_PRIVBOX_DELEGATE_H

#include <linux/types.h>

#define PR_PRIVBOX_DELEGATE	0x50424447	/* "PBDG" */
#define PRIVBOX_DELEGATE_CALLS	512

/*
 * A call is handed over if PKRU has a bit of @untrusted and the call has no bit
 * in @pass. It is then not made. The kernel sets PKRU to @pkru, fills in the
 * record, and resumes the thread at @entry with rsp at the record, the caller's
 * flags in r11, rcx undefined and the other registers as they were.
 *
 * An untrusted call in a 32-bit ABI raises SIGSYS instead.
 */
struct privbox_delegate_args {
	__u64 entry;
	__u64 record;		/* struct privbox_delegate_record * */
	__u32 untrusted;
	__u32 pkru;		/* has no bit of @untrusted */
	__u64 pass[PRIVBOX_DELEGATE_CALLS / 64];
};

struct privbox_delegate_record {
	__u64 entered;		/* set to 1, for a signal handler to see */
	__u64 ip;		/* after the syscall instruction */
	__u64 sp;
};

#endif /* _UAPI_ASM_X86_PRIVBOX_DELEGATE_H */
