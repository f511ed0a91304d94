/* SPDX-License-Identifier: GPL-2.0 */
/* The hooks in entry_64.S, which includes this file. */
#include <uapi/asm/privbox.h>

#include "compat.h"

/* In error_entry, for a frame from ring 0: did it come from a box? */
.macro PRIVBOX_ERROR_ENTRY
#ifdef CONFIG_PRIVBOX
	movq	RIP+8(%rsp), %rax
	subq	privbox_base(%rip), %rax
	cmpq	$PRIVBOX_SIZE, %rax
	jae	.Lnot_a_box_\@
	FENCE_SWAPGS_KERNEL_ENTRY
	CALL_DEPTH_ACCOUNT
	leaq	8(%rsp), %rdi
	jmp	privbox_sync_regs
.Lnot_a_box_\@:
#endif
.endm

/*
 * A memory error in a box's data is the process's, and deserves SIGBUS, not a
 * panic. Without IF the thread may be deep in a door, or have the user's CR3.
 */
.macro PRIVBOX_MACHINE_CHECK vector from_user
#ifdef CONFIG_PRIVBOX
.if \vector == X86_TRAP_MC
	testl	$X86_EFLAGS_IF, EFLAGS-ORIG_RAX(%rsp)
	jz	.Lnot_a_box_\@
	pushq	%rax
	movq	RIP-ORIG_RAX+8(%rsp), %rax
	subq	privbox_base(%rip), %rax
	cmpq	$PRIVBOX_SIZE, %rax
	popq	%rax
	jb	\from_user
.Lnot_a_box_\@:
.endif
#endif
.endm

/* On the IRET path to ring 3, after all exit work: back into the box instead? */
.macro PRIVBOX_RETURN_TO_USERMODE
#ifdef CONFIG_PRIVBOX
	movq	PER_CPU_CURRENT_TASK, %rsi
.Lprivbox_current_in_rsi:
	cmpq	$0, TASK_privbox(%rsi)
	je	.Lto_ring3_\@
	movq	TASK_privbox(%rsi), %rsi
	movq	%rsp, %rdi
	call	privbox_resume
	testq	%rax, %rax
	jz	.Lto_ring3_\@
	/* Pop the private copy: task_pt_regs never holds a kernel address. */
	movq	%rax, %rsp
	UNWIND_HINT_REGS
	jmp	restore_regs_and_return_to_kernel
.Lto_ring3_\@:
#endif
.endm
