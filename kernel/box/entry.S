/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The doors of a box, and the kernel code behind them.
 *
 * A box runs with the kernel's GS and CR3, with AC set and on its own stack.
 * Interrupts are on only while rip is in the box's range, doors included, which
 * is how error_entry tells a box from the kernel.
 */
#include <linux/linkage.h>
#include <asm/asm-offsets.h>
#include <asm/nospec-branch.h>
#include <asm/page_types.h>
#include <asm/percpu.h>
#include <asm/segment.h>
#include <asm/smap.h>

#include "../entry/calling.h"
#include "box.h"

/* Mapped at PRIVBOX_DOORS in every box. Kernel text is beyond a rel32 from there. */
#define IN_BOX(offset) (.Ldoors + (offset) - PRIVBOX_DOORS)

	.section .rodata, "a"
	.balign PAGE_SIZE
SYM_DATA_START(privbox_doors)
.Ldoors:
	.org IN_BOX(PRIVBOX_GATE), 0xcc
	pushfq
	cli
	call	*.Lgate(%rip)
SYM_INNER_LABEL(privbox_door_returned, SYM_L_GLOBAL)
	popfq
	ret

	.org IN_BOX(PRIVBOX_LEAVE), 0xcc
	endbr64
	pushfq
	cli
	jmp	*.Lleave(%rip)

	/* The call puts back a floor that leads here again. */
	.org IN_BOX(PRIVBOX_EMPTY), 0xcc
1:	call	2f
	jmp	1b
2:	jmp	*IN_BOX(PRIVBOX_TABLE + 8 * PRIVBOX_EMPTY_SLOT)(%rip)

	.org .Ldoors + PAGE_SIZE - 16, 0xcc
.Lgate:
	.quad	privbox_gate
.Lleave:
	.quad	privbox_leave
SYM_DATA_END(privbox_doors)

	.section .entry.text, "ax"

.macro OTHER_CALLEE_SAVED operation
	\operation %rbp, RBP
	\operation %r12, R12
	\operation %r13, R13
	\operation %r14, R14
	\operation %r15, R15
.endm
.macro STORE register, offset
	movq	\register, \offset(%rsp)
.endm
.macro LOAD register, offset
	movq	\offset(%rsp), \register
.endm

/*
 * See gate.c. Of entry_SYSCALL_64's steps and its way out, these are left out.
 * None of them keeps anything from a process that has no grant:
 *
 * swapgs, both CR3 switches, IBRS_ENTER and IBRS_EXIT
 *	The real entry that led into the box did them, and nothing undid them.
 * UNTRAIN_RET, CLEAR_BRANCH_HISTORY
 *	They drop what the caller trained. Any other process that has run on
 *	this CPU came in by a real entry, which dropped its training.
 * Clearing rbp and r12 to r15
 *	It keeps the caller's values from a branch that the caller has trained.
 *	Nobody else can train one: see predictors.c.
 * CLEAR_CPU_BUFFERS
 *	Only the box runs next. Each way to ring 3, privbox_leave too, ends in
 *	the kernel's own exit, which does it.
 */
SYM_CODE_START_LOCAL(privbox_gate)
	UNWIND_HINT_END_OF_STACK
	ENDBR
	ASM_CLAC
	cld
	pushq	%r9
	pushq	%r10
	pushq	%rbx
	movq	%rsp, %rbx			/* struct privbox_gate_frame */
	movq	PER_CPU_TOP_OF_STACK, %rsp
	subq	$PTREGS_SIZE, %rsp
	UNWIND_HINT_REGS
	STORE	%rax, ORIG_RAX
	STORE	%rdi, RDI
	STORE	%rsi, RSI
	STORE	%rdx, RDX
	STORE	%rcx, R10			/* argument 4 */
	STORE	%r8, R8
	STORE	%r11, R9			/* argument 6 */

	movq	%rsp, %rdi
	call	privbox_quick_call
	cmpl	$0, PER_CPU_VAR(privbox_call_progress)
	jne	.Lfull_call

.Lback_to_the_box:
	LOAD	%rdi, RDI
	LOAD	%rsi, RSI
	LOAD	%rdx, RDX
	LOAD	%r8, R8
	xorl	%ecx, %ecx
	movq	%rbx, %rsp
	UNWIND_HINT_END_OF_STACK
	popq	%rbx
	popq	%r10
	popq	%r9
	movl	8(%rsp), %r11d			/* the flags */
	andl	$~X86_EFLAGS_AC, %r11d
	RET

.Lfull_call:
	UNWIND_HINT_REGS
	STORE	%rax, RAX
	OTHER_CALLEE_SAVED STORE
	movq	%rsp, %rdi
	movq	%rbx, %rsi
	call	privbox_full_call
	testb	%al, %al
	jz	swapgs_restore_regs_and_return_to_usermode
	OTHER_CALLEE_SAVED LOAD
	LOAD	%rax, RAX
	jmp	.Lback_to_the_box
SYM_CODE_END(privbox_gate)

/*
 * A side exit. The kernel takes the thread to be in user mode already, so there
 * is no exit work to do: any would have come with an interrupt.
 */
SYM_CODE_START_LOCAL(privbox_leave)
	UNWIND_HINT_END_OF_STACK
	ENDBR
	ASM_CLAC
	cld
	pushq	%rdi
	pushq	%rsi
	movq	%rsp, %rdi			/* rsi, rdi and the flags */
	movq	%rsp, %rsi
	andq	$-PAGE_SIZE, %rsi		/* struct privbox_thread */
	andq	$~X86_EFLAGS_AC, 16(%rdi)
	movq	PER_CPU_TOP_OF_STACK, %rsp

	pushq	$__USER_DS			/* pt_regs->ss */
	pushq	THREAD_twin_sp(%rsi)		/* pt_regs->sp */
	pushq	16(%rdi)			/* pt_regs->flags */
	pushq	$__USER_CS			/* pt_regs->cs */
	pushq	THREAD_twin(%rsi)		/* pt_regs->ip */
	addq	$PRIVBOX_LEAVE, (%rsp)
	pushq	$-1				/* pt_regs->orig_ax */
	movq	(%rdi), %rsi
	movq	8(%rdi), %rdi
	PUSH_REGS
	jmp	swapgs_restore_regs_and_return_to_usermode
SYM_CODE_END(privbox_leave)
