// SPDX-License-Identifier: GPL-2.0
/*
 * Interrupts and exceptions in ring 2. The true registers go to a private copy,
 * and the rest of the kernel sees a thread that has just made its far call, in
 * ring 3. Ring 2 resumes from that copy alone, whatever was done to the view.
 */
#include <linux/entry-common.h>
#include <linux/pagemap.h>

#include <asm/kvm_para.h>
#include <asm/trap_pf.h>
#include <asm/trapnr.h>
#include <asm/traps.h>

#include "vault.h"

#define UD2_SIZE 2

__visible noinstr void vault_suspend(struct pt_regs *regs)
{
	struct vault_thread *thread = current->thread.vault;
	const struct vault_frame *frame = thread->frame;

	thread->saved = *regs;
	thread->saved.orig_ax = -1;
	thread->saved.flags &= ~(X86_EFLAGS_TF | X86_EFLAGS_IOPL);
	/* Ring 3's flags get no further than the doors. */
	if (regs->ip < vault_window() + PRIVBOX_VAULT_CODE)
		thread->trap_flag |= regs->flags & X86_EFLAGS_TF;
	thread->suspended = true;

	/* Early in the gate these are an earlier call's, but always ring 3's. */
	memset(regs, 0, offsetof(struct pt_regs, orig_ax));
	regs->bx = frame->bx;
	regs->bp = frame->bp;
	regs->r12 = frame->r12;
	regs->r13 = frame->r13;
	regs->r14 = frame->r14;
	regs->r15 = frame->r15;
	regs->ip = frame->ip;
	regs->sp = frame->sp;
	regs->flags = X86_EFLAGS_FIXED | X86_EFLAGS_IF | thread->trap_flag;
	regs->ssx = __USER_DS;
	/* vault_hides_sample() goes by cs, from an NMI. */
	barrier();
	regs->csx = __USER_CS;
}

static __always_inline void restore(struct pt_regs *regs, struct vault_thread *thread)
{
	thread->suspended = false;
	/* A privcall is one step, and a debugger may ask for one in its midst. */
	thread->trap_flag = regs->flags & X86_EFLAGS_TF;
	if (thread->trap_flag)
		vault_divert_return(thread);
	regs->csx = VAULT_CS;
	barrier();
	*regs = thread->saved;
}

/* The thread is about to IRET to @regs. Returns whether it keeps the kernel's page tables. */
__visible noinstr bool vault_resume(struct pt_regs *regs, struct vault_thread *thread)
{
	if (thread->suspended)
		restore(regs, thread);
	/* After an NMI too, which suspends nothing. */
	if (!vault_is_hidden() || regs->cs != VAULT_CS)
		return false;
	/* Ring 3 must never run on them. */
	vault_divert_return(thread);
	return true;
}

/* Does the far return that faulted. All other registers are ring 3's already. */
static void return_to_ring3(struct vault_thread *thread, struct pt_regs *regs)
{
	const struct vault_frame *frame = thread->frame;
	struct pt_regs *saved = &thread->saved;

	saved->ip = frame->ip;
	saved->csx = thread->diverted_cs ?: (u16)frame->cs;
	saved->flags = (saved->flags & ~X86_EFLAGS_RF) | thread->trap_flag;
	saved->sp = frame->sp;
	saved->ssx = (u16)frame->ss;
	*regs = *saved;
	thread->suspended = false;
	thread->diverted_cs = 0;
	thread->trap_flag = 0;

	vault_release_signals(thread);
	if (regs->flags & X86_EFLAGS_TF)
		send_sigtrap(regs, 0, TRAP_TRACE);
}

/* Ends the privcall. The door scrubs the registers, as for any other. */
static void unwind(struct vault_thread *thread, int status)
{
	thread->saved.ip = vault_door(vault_door_unwind);
	thread->saved.sp = vault_frame_address(thread);
	thread->saved.ax = 0;
	thread->saved.dx = status;
}

static void fail(struct vault_thread *thread, unsigned int vector, int error)
{
	u32 offset = thread->saved.ip - vault_window();

	if (!vault_wipe(thread->vault, vector, offset, error)) {
		unwind(thread, ENOTRECOVERABLE);
		return;
	}
	pr_info_ratelimited("privbox: %s[%d]: vault wiped by exception %u at %#x%s\n",
			    current->comm, task_pid_nr(current), vector, offset,
			    error == ENOMEM ? ": out of memory" : "");
	unwind(thread, EFAULT);
}

static void wait_at_the_gate(struct vault_thread *thread)
{
	struct vault *vault = thread->vault;

	if (READ_ONCE(vault->facts->wiped)) {
		unwind(thread, ENOTRECOVERABLE);
	} else if (!mutex_lock_interruptible(&vault->fork_lock)) {
		mutex_unlock(&vault->fork_lock);
		thread->saved.ip = vault_door(vault_door_retry);
	}
}

static void serve(struct vault_thread *thread)
{
	long result = vault_serve(thread->vault, &thread->saved);

	/* The ud2 asks again, once the signal is held. */
	if (result == -EINTR || (result <= -ERESTARTSYS && result >= -ERESTART_RESTARTBLOCK))
		return;
	thread->saved.ax = result;
	thread->saved.ip += UD2_SIZE;
}

/* The kernel makes the same access, under the same protection keys. */
static void fault_in_ring3(struct vault_thread *thread, unsigned long address, bool write)
{
	char __user *byte = (char __user *)address;

	if (write ? fault_in_writeable(byte, 1) : fault_in_readable(byte, 1)) {
		thread->saved.ax = -EFAULT;
		thread->saved.ip = vault_door(vault_door_copied);
	}
}

static void page_fault(struct vault_thread *thread, unsigned long address, unsigned long code)
{
	int error = -EFAULT;

	if (address < TASK_SIZE_MAX && thread->saved.ip == vault_door(vault_door_copying)) {
		fault_in_ring3(thread, address, code & X86_PF_WRITE);
		return;
	}
	/* The gate of a hidden vault, which is there once the thread resumes. */
	if (vault_is_hidden() && (address & PAGE_MASK) == vault_door(vault_doors) &&
	    address == thread->saved.ip)
		return;
	if (!(code & X86_PF_PROT))
		error = vault_populate(thread->vault, address - vault_window());
	if (error)
		fail(thread, X86_TRAP_PF, -error);
}

static void handle(struct pt_regs *regs, unsigned int vector, unsigned long address,
		   unsigned long code)
{
	struct vault_thread *thread = current->thread.vault;
	const unsigned long ip = thread->saved.ip;

	if (vector == X86_TRAP_DB)
		thread->saved.flags |= X86_EFLAGS_RF;	/* no step or breakpoint is reported */
	else if (ip == vault_door(vault_door_return))
		return_to_ring3(thread, regs);
	else if (vector == X86_TRAP_PF)
		page_fault(thread, address, code);
	else if (ip == vault_window() + PRIVBOX_VAULT_SERVICE)
		serve(thread);
	else if (ip == vault_door(vault_door_closed))
		wait_at_the_gate(thread);
	else
		fail(thread, vector, EFAULT);
}

__visible noinstr void vault_exception(struct pt_regs *regs, unsigned int vector)
{
	const unsigned long address = vector == X86_TRAP_PF ? read_cr2() : 0;
	const unsigned long code = regs->orig_ax;

	regs->orig_ax = -1;
	vault_suspend(regs);
	if (vector == X86_TRAP_DB)
		set_debugreg(DR6_RESERVED, 6);
	if (vector == X86_TRAP_PF && kvm_handle_async_pf(regs, (u32)address))
		return;

	irqentry_enter_from_user_mode(regs);
	instrumentation_begin();
	local_irq_enable();
	handle(regs, vector, address, code);
	local_irq_disable();
	instrumentation_end();
	irqentry_exit_to_user_mode(regs);
}
