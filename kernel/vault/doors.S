/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The kernel's code in ring 2, mapped at PRIVBOX_VAULT_DOORS in every vault.
 * It trusts neither ring 3's registers nor the vault's, but for the bases of fs
 * and gs, which verified code cannot change. A ud2 here asks trap.c for help.
 */
#include <linux/errno.h>
#include <linux/linkage.h>
#include <asm/page_types.h>
#include <asm/processor-flags.h>

#include "layout.h"

#define IN_WINDOW(offset)	(.Ldoors + (offset) - PRIVBOX_VAULT_DOORS)
#define FACT(name)		IN_WINDOW(PRIVBOX_VAULT_FACTS + FACTS_##name)(%rip)
#define LABEL(name)		SYM_INNER_LABEL(vault_door_##name, SYM_L_GLOBAL)

#define FACTS_xcr0		0x08		/* in struct privbox_vault_facts */
#define XCR0_PKRU		0x200		/* only with CR4.PKE, which RDPKRU needs */
#define PKRU_UNTRUSTED		0x2		/* key 0's write-disable bit */

.macro DISPATCH
	movl	%r11d, %r11d
	notq	%r11
	jmp	*%gs:(, %r11, 8)
.endm

	.section .rodata, "a"
	.balign PAGE_SIZE
SYM_DATA_START(vault_doors)
.Ldoors:
	.org IN_WINDOW(PRIVBOX_VAULT_LEAVE), 0xcc
	rdfsbase %rsp
	addq	FACT(fs_to_frame), %rsp
	xorl	%edx, %edx
	/* rsp is the frame, rax the result and rdx the status. */
LABEL(unwind)
.Lunwind:
	movq	%rax, %rsi
	movl	%edx, %edi
	movl	$VAULT_XFEATURES, %eax
	xorl	%edx, %edx
	xrstor64 FACT(clean_fpu)
	movl	$1, %ecx
	divl	%ecx				/* as amd_clear_divider() */
	movq	%rsi, %rax
	movl	%edi, %edx
	ldmxcsr	FRAME_mxcsr(%rsp)
	fldcw	FRAME_x87_control(%rsp)
	movl	$0, FRAME_busy(%rsp)
	addq	$FRAME_gs, %rsp
	popq	%rcx
	wrgsbase %rcx
	popq	%rcx
	wrfsbase %rcx
	.irp register, r15, r14, r13, r12, rbp, rbx
	popq	%\register
	.endr
	.irp register, ecx, esi, edi, r8d, r9d, r10d, r11d
	xorl	%\register, %\register
	.endr
	cmpw	$0, FACT(verw_selector)
	je	1f
	verw	FACT(verw_selector)		/* as CLEAR_CPU_BUFFERS */
1:	popfq
LABEL(return)
	lretq

	.org IN_WINDOW(PRIVBOX_VAULT_COPY_IN), 0xcc
	movl	%edi, %edi
	addq	FACT(window), %rdi
	movq	%rsi, %rax
	/* rax is the address in ring 3. The other runs into a guard before it leaves the window. */
.Lcopy:
	addq	%rdx, %rax
	jc	.Lnot_ring3
	cmpq	FACT(user_limit), %rax
	ja	.Lnot_ring3
	lfence
	movq	%rdx, %rcx
	xorl	%eax, %eax
	/* STAC is for ring 0. The flags come from memory that no other thread can write. */
	movq	%rsp, %r10
	leaq	FACT(copy_flags), %rsp
	popfq
LABEL(copying)
	rep movsb
LABEL(copied)
	popfq
	movq	%r10, %rsp
	DISPATCH
.Lnot_ring3:
	movq	$-EFAULT, %rax
	DISPATCH

	.org IN_WINDOW(PRIVBOX_VAULT_COPY_OUT), 0xcc
	movl	%esi, %esi
	addq	FACT(window), %rsi
	movq	%rdi, %rax
	jmp	.Lcopy

	.org IN_WINDOW(PRIVBOX_VAULT_SERVICE), 0xcc
	ud2
	DISPATCH

	/* What an empty slot holds. */
LABEL(empty)
	endbr64
	ud2

	/*
	 * QEMU's emulator arrives through a 64-bit call gate with ring 0's rights,
	 * whatever cs says. A far return drops them, and is harmless without them.
	 */
LABEL(enter_tcg)
	endbr64
	movq	%rsp, %r10
	leaq	1f(%rip), %r11
	pushq	$VAULT_CS & 3			/* ss: null, as the gate left it */
	pushq	%r10
	pushq	$VAULT_CS
	pushq	%r11
	lretq
1:	movq	%r10, %rsp

	/* The call gate's target. The CPU has begun the frame; this completes it. */
LABEL(enter)
	endbr64
	pushfq
	.irp register, rbx, rbp, r12, r13, r14, r15
	pushq	%\register
	.endr
	rdfsbase %r10
	pushq	%r10
	rdgsbase %r10
	pushq	%r10
	pushq	$X86_EFLAGS_FIXED
	popfq
	subq	$FRAME_gs, %rsp
	stmxcsr	FRAME_mxcsr(%rsp)
	fnstcw	FRAME_x87_control(%rsp)

	/* A domain shares its thread with the host, and only its keys tell them apart. */
	testl	$XCR0_PKRU, FACT(xcr0)
	jz	1f
	movq	%rax, %r10
	movq	%rcx, %r11
	movq	%rdx, %rbx
	xorl	%ecx, %ecx
	rdpkru
	testb	$PKRU_UNTRUSTED, %al
	jnz	.Luntrusted
	movq	%r10, %rax
	movq	%r11, %rcx
	movq	%rbx, %rdx
1:
LABEL(retry)
	/* A full barrier: either a fork sees that we are busy, or we see the fork. */
	movl	$1, %r10d
	xchgl	%r10d, FRAME_busy(%rsp)
	cmpl	$0, FACT(closed)
	jne	.Lclosed
	cmpq	FACT(call_count), %rax
	jae	.Lno_such_call
	sbbl	%r11d, %r11d			/* as array_index_nospec() */
	andl	%eax, %r11d
	incq	FRAME_calls(%rsp)
	fninit
	ldmxcsr	FACT(clean_mxcsr)
	movq	FACT(window), %r10
	wrgsbase %r10
	movq	FRAME_room_fs(%rsp), %r10
	wrfsbase %r10
	movl	FRAME_room(%rsp), %r10d
	movl	FRAME_room_stack(%rsp), %esp
	DISPATCH
.Lno_such_call:
	xorl	%eax, %eax
	movl	$ENOSYS, %edx
	jmp	.Lunwind
.Luntrusted:
	xorl	%eax, %eax
	movl	$EPERM, %edx
	jmp	.Lunwind
.Lclosed:
	movl	$0, FRAME_busy(%rsp)
LABEL(closed)
	ud2

	.org .Ldoors + PAGE_SIZE, 0xcc
SYM_DATA_END(vault_doors)
