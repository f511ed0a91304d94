// SPDX-License-Identifier: GPL-2.0
/*
 * Into a box and out of it. Ring 0 is only ever entered from state that user
 * space cannot write: thread->saved here, a gate frame in gate.c.
 */
#include <linux/privbox.h>
#include <linux/ptrace.h>
#include <linux/sched/task_stack.h>
#include <linux/sizes.h>

#include <asm/privbox.h>
#include <asm/trap_pf.h>

#include "box.h"

static_assert(offsetof(struct privbox_thread, twin_sp) == THREAD_twin_sp);
static_assert(offsetof(struct privbox_thread, twin) == THREAD_twin);
/* Leaves over 1 KiB for an interrupt's frame and privbox_sync_regs(). */
static_assert(sizeof(struct privbox_thread) + 2 * sizeof(struct pt_regs) + SZ_1K <
	      PRIVBOX_STACK_ROOM);

#define DOOR_SIZE (PRIVBOX_LEAVE - PRIVBOX_GATE_DONE)

/* The flags that mean the same in ring 0 as in ring 3. */
#define HARMLESS_FLAGS (X86_EFLAGS_CF | X86_EFLAGS_FIXED | X86_EFLAGS_PF | X86_EFLAGS_AF | \
			X86_EFLAGS_ZF | X86_EFLAGS_SF | X86_EFLAGS_IF | X86_EFLAGS_DF | \
			X86_EFLAGS_OF | X86_EFLAGS_RF | X86_EFLAGS_ID)

/* Sends the thread to the twin's entry, and lets privbox_resume() do the rest. */
long privbox_invoke(unsigned long entry)
{
	struct privbox_thread *thread = current->thread.privbox;
	struct privbox *box = privbox_of(current->mm);
	struct pt_regs *regs = current_pt_regs();
	unsigned long *floor;

	if (!box)
		return -ENOENT;
	if (!READ_ONCE(privbox_enabled))
		return -EPERM;
	if (privbox_has_shadow_stack())
		return -EOPNOTSUPP;
	/* The gate call in progress still needs the box's stack. */
	if (thread && thread->in_gate)
		return -EBUSY;
	if (privbox_label(box, entry) != PRIVBOX_LABEL_ENTRY || (long)(regs->r9 | regs->r10) < 0)
		return -EINVAL;
	if (!thread) {
		thread = privbox_new_thread(box);
		if (!thread)
			return -ENOMEM;
	}

	floor = (void *)thread + PRIVBOX_STACK_FLOOR;
	*floor = privbox_base + PRIVBOX_EMPTY;
	regs->ip = box->twin + entry;
	thread->twin_sp = regs->sp;
	thread->shown_ip = regs->ip;
	thread->shown_r11 = regs->r11;
	thread->saved = *regs;
	thread->saved.ax = 0;
	thread->saved.ip = privbox_base + entry;
	thread->saved.csx = __KERNEL_CS;
	thread->saved.flags |= X86_EFLAGS_AC | X86_EFLAGS_IF;
	thread->saved.sp = (unsigned long)floor;
	thread->saved.ssx = __KERNEL_DS;
	thread->resumable = !(regs->flags & ~HARMLESS_FLAGS);
	thread->evicted = false;
	WRITE_ONCE(thread->invokes, thread->invokes + 1);
	return 0;
}

/*
 * A debugger may have set breakpoints in the code that the box was made from.
 * The runtime can look for them only in ring 3. A system call's tracer sets none.
 */
void privbox_after_ptrace_stop(int exit_code, unsigned long message)
{
	struct privbox_thread *thread = current->thread.privbox;
	const int event = exit_code >> 8;

	if (!thread || (!event && (message == PTRACE_EVENTMSG_SYSCALL_ENTRY ||
				   message == PTRACE_EVENTMSG_SYSCALL_EXIT)))
		return;
	thread->resumable = false;
	thread->evicted = true;
}

/* The twin has other code in its doors, so show the start of the door. */
static __always_inline unsigned long shown_offset(unsigned long offset)
{
	if (offset >= PRIVBOX_CODE)
		return offset;
	if (offset >= PRIVBOX_LEAVE)
		return round_down(offset, DOOR_SIZE);
	if (offset - PRIVBOX_DOORS >= privbox_door_returned - privbox_doors)
		return PRIVBOX_GATE_DONE;
	return PRIVBOX_GATE;
}

/* Each byte that matches shows that the instruction has one more. */
static __always_inline bool at_dispatch_jump(const u8 *ip)
{
	return READ_ONCE(ip[0]) == 0x41 && READ_ONCE(ip[1]) == 0xff && READ_ONCE(ip[2]) == 0x24;
}

/*
 * sync_regs() for an interrupt or exception in a box: keeps the true registers,
 * and puts the twin's view of them in task_pt_regs. Runs on the box's stack, or
 * on that of a machine check.
 */
__visible noinstr struct pt_regs *privbox_sync_regs(struct pt_regs *frame)
{
	struct pt_regs *regs = (struct pt_regs *)current_top_of_stack() - 1;
	struct privbox_thread *thread = current->thread.privbox;
	const bool machine_check = ((unsigned long)frame & PAGE_MASK) != (unsigned long)thread;

	/* Kernel code that strayed into a box's range deserves its oops. */
	if (((frame->sp - 1) & PAGE_MASK) != (unsigned long)thread)
		return frame;

	thread->saved = *frame;
	thread->shown_ip = thread->twin + shown_offset(frame->ip - privbox_base);
	thread->shown_r11 = frame->r11;
	/* After a machine check the code may be poisoned, and the CPU may not vouch for ip. */
	if (machine_check ? frame->r11 == privbox_base + PRIVBOX_TABLE :
			    at_dispatch_jump((const u8 *)frame->ip))
		thread->shown_r11 = thread->twin + PRIVBOX_TABLE;
	thread->resumable = !machine_check;

	frame->r11 = thread->shown_r11;
	frame->ip = thread->shown_ip;
	frame->csx = __USER_CS;
	frame->flags &= ~X86_EFLAGS_AC;
	frame->sp = thread->twin_sp;
	frame->ssx = __USER_DS;
	/* A perf NMI reads task_pt_regs, so the true rsp must never be there. */
	barrier();
	*regs = *frame;
	return regs;
}

static __always_inline bool is_as_shown(const struct pt_regs *regs,
					const struct privbox_thread *thread)
{
	const struct pt_regs *saved = &thread->saved;

	return regs->ip == thread->shown_ip && regs->sp == thread->twin_sp &&
	       regs->cs == __USER_CS && regs->ss == __USER_DS &&
	       ((regs->flags ^ saved->flags) & ~X86_EFLAGS_RF) == X86_EFLAGS_AC &&
	       regs->ax == saved->ax && regs->bx == saved->bx && regs->cx == saved->cx &&
	       regs->dx == saved->dx && regs->si == saved->si && regs->di == saved->di &&
	       regs->bp == saved->bp && regs->r8 == saved->r8 && regs->r9 == saved->r9 &&
	       regs->r10 == saved->r10 && regs->r11 == thread->shown_r11 &&
	       regs->r12 == saved->r12 && regs->r13 == saved->r13 &&
	       regs->r14 == saved->r14 && regs->r15 == saved->r15;
}

/*
 * The thread is about to IRET to @regs. Returns the registers with which to go
 * on in the box instead, or NULL. A mismatch leaves them valid: it may be the
 * start of a signal handler.
 */
__visible noinstr struct pt_regs *privbox_resume(const struct pt_regs *regs,
						 struct privbox_thread *thread)
{
	if (thread->resumable && is_as_shown(regs, thread)) {
		thread->resumable = false;
		if (privbox_may_run()) {
			thread->inside = true;
			privbox_erase_stack();
			return &thread->saved;
		}
	}
	if (thread->inside) {
		thread->inside = false;
		WRITE_ONCE(thread->side_exits, thread->side_exits + 1);
	}
	return NULL;
}

/* The CPU reports a box's page fault as the kernel's. */
noinstr unsigned long privbox_fault_code(struct pt_regs *regs, unsigned long error_code)
{
	struct privbox_thread *thread;

	if ((error_code & X86_PF_USER) || !user_mode(regs))
		return error_code;
	thread = current->thread.privbox;
	return thread && thread->inside ? error_code | X86_PF_USER : error_code;
}
