/* SPDX-License-Identifier: GPL-2.0 */
/* The vault's hooks in entry_64.S, which includes this file. */
#include "../compat.h"
#include "layout.h"

/* asm-offsets.c has the box's pointer. thread.c asserts that the vault's is next. */
#define TASK_vault (TASK_privbox + 8)

/* The call gate takes its stack from sp2. */
#ifdef CONFIG_PRIVBOX_VAULT
#define TSS_scratch TSS_sp1
#else
#define TSS_scratch TSS_sp2
#endif

/* Before any handler sees pt_regs: is it ring 2's? Its exceptions go to no other handler. */
.macro VAULT_ENTRY vector
#ifdef CONFIG_PRIVBOX_VAULT
	cmpw	$VAULT_CS, CS(%rsp)
	jne	.Lnot_a_vault_\@
	movq	%rsp, %rdi
	.if \vector < FIRST_EXTERNAL_VECTOR && \vector != X86_TRAP_MC
	movl	$\vector, %esi
	call	vault_exception
	jmp	error_return
	.else
	call	vault_suspend
	.endif
.Lnot_a_vault_\@:
#endif
.endm

/* On the IRET path to ring 3, after all exit work. PRIVBOX_RETURN_TO_USERMODE comes next. */
.macro VAULT_RETURN_TO_USERMODE
#ifdef CONFIG_PRIVBOX_VAULT
	movq	PER_CPU_CURRENT_TASK, %rsi
	cmpq	$0, TASK_vault(%rsi)
	je	.Lprivbox_current_in_rsi
	movq	TASK_vault(%rsi), %rsi
	movq	%rsp, %rdi
	call	vault_resume
	testb	%al, %al
	jz	.Lon_ring3s_tables_\@
	/* The way out of a kernel without PTI. */
	STACKLEAK_ERASE
	POP_REGS
	addq	$8, %rsp			/* orig_ax */
	UNWIND_HINT_IRET_REGS
	jmp	.Lswapgs_and_iret
.Lon_ring3s_tables_\@:
	UNWIND_HINT_REGS
#endif
.endm
