// SPDX-License-Identifier: GPL-2.0
/*
 * System calls from a box. A full call is do_syscall_64() on the frame that a
 * SYSCALL in the twin would have made. A quick call is the same for the case in
 * which nothing looks at that frame but for the arguments.
 *
 * Either may supply any register to the box but r9 and r10: the verifier
 * assumes nothing else after a call.
 */
#include <linux/audit.h>
#include <linux/entry-common.h>
#include <linux/nospec.h>
#include <linux/privbox.h>
#include <linux/randomize_kstack.h>
#include <linux/sched/signal.h>

#include <asm/syscall.h>
#include <asm/unistd.h>

#include "box.h"

/* The calls of an event loop. None uses more of pt_regs than its arguments. */
static const bool is_quick[] = {
	[__NR_read] = true,		[__NR_write] = true,
	[__NR_readv] = true,		[__NR_writev] = true,
	[__NR_pread64] = true,		[__NR_pwrite64] = true,
	[__NR_recvfrom] = true,		[__NR_sendto] = true,
	[__NR_recvmsg] = true,		[__NR_sendmsg] = true,
	[__NR_recvmmsg] = true,		[__NR_sendmmsg] = true,
	[__NR_accept] = true,		[__NR_accept4] = true,
	[__NR_close] = true,		[__NR_lseek] = true,
	[__NR_sendfile] = true,		[__NR_futex] = true,
	[__NR_epoll_wait] = true,	[__NR_epoll_pwait] = true,
	[__NR_epoll_ctl] = true,	[__NR_poll] = true,
	[__NR_clock_gettime] = true,	[__NR_gettimeofday] = true,
	[__NR_getpid] = true,		[__NR_getppid] = true,
	[__NR_gettid] = true,
};

/* How far a quick call got. Interrupts stay off until privbox_full_call() resets it. */
enum { CALL_DONE, CALL_MADE, CALL_NOT_MADE };
DEFINE_PER_CPU(int, privbox_call_progress);

/* With any of these the way back to the box is not straight. */
#define SLOW_EXIT_FLAGS (EXIT_TO_USER_MODE_WORK | PRIVBOX_RING3_FLAGS | _TIF_NEED_FPU_LOAD | \
			 _TIF_USER_RETURN_NOTIFY | _TIF_IO_BITMAP)

/*
 * What is left of syscall_exit_to_user_mode() when no work flag is set and the
 * thread stays in ring 0. It leaves out only debugging checks: of the context
 * tracking state, that the call left interrupts on, and rseq's.
 */
static __always_inline void exit_to_box(struct pt_regs *regs)
{
	instrumentation_begin();
	arch_exit_to_user_mode_prepare(regs, 0);
	rseq_syscall_exit_to_user_mode();
	kmap_assert_nomap();
	lockdep_sys_exit();
	instrumentation_end();
	exit_to_user_mode();
	privbox_erase_stack();
}

/*
 * The syscall_work that a quick call can do. Ptrace, tracepoints, user dispatch,
 * the delegate and any bit that Linux gains later all make it a full call.
 *
 * Seccomp
 *	For a call in its action cache a real entry runs no filter, and has no
 *	effect. That cache covers all of the task's filters, and is read afresh
 *	for each call, as a real entry reads it. So a later filter binds at the
 *	same moment, by TSYNC too. Seccomp has no work at the exit.
 * Audit
 *	Its two hooks read only the number, four arguments and the result, so a
 *	quick call runs them itself, whatever the rules. It must even with none:
 *	a security module's denial turns on the record of the call.
 */
#define QUICK_WORK (SYSCALL_WORK_SECCOMP | SYSCALL_WORK_SYSCALL_AUDIT)

/* @nr is a quick call's. Any task but the current one needs its siglock held. */
static __always_inline bool stays_quick(struct task_struct *task, unsigned long nr)
{
	const unsigned long work = READ_ONCE(task_thread_info(task)->syscall_work);

	if (work & ~QUICK_WORK)
		return false;
	return !(work & SYSCALL_WORK_SECCOMP) ||
	       (IS_ENABLED(CONFIG_SECCOMP_FILTER) && seccomp_always_allows(task, nr));
}

/* Whether the task's read() and write() would be quick calls. */
bool privbox_has_quick_io(struct task_struct *task)
{
	unsigned long flags;
	bool quick;

	if (!lock_task_sighand(task, &flags))
		return false;
	quick = stays_quick(task, __NR_read) && stays_quick(task, __NR_write);
	unlock_task_sighand(task, &flags);
	return quick;
}

static __always_inline long leave_to_full_call(void)
{
	this_cpu_write(privbox_call_progress, CALL_NOT_MADE);
	return -ENOSYS;
}

/* Its callers are flattened: with two of them, GCC would make a call of the exit's helper. */
static __always_inline long make_quick_call(struct pt_regs *regs, unsigned long nr,
					    const bool may_be_audited)
{
	struct thread_info *info = current_thread_info();
	long value;

	enter_from_user_mode(regs);
	instrumentation_begin();
	add_random_kstack_offset();
	local_irq_enable();
	if (may_be_audited)
		audit_syscall_entry(nr, regs->di, regs->si, regs->dx, regs->r10);
	value = sys_call_table[nr](regs);
	if (may_be_audited) {
		regs->ax = value;
		/* If this ends as a full call, the hook runs again and finds no call open. */
		audit_syscall_exit(regs);
	}
	local_irq_disable();
	tick_nohz_user_enter_prepare();
	instrumentation_end();

	if (unlikely((info->syscall_work & ~QUICK_WORK) || (info->flags & SLOW_EXIT_FLAGS) ||
		     hw_breakpoint_active()))
		this_cpu_write(privbox_call_progress, CALL_MADE);
	else
		exit_to_box(regs);
	return value;
}

/* Apart, so that a thread that nothing watches pays for none of it. */
static noinstr __flatten long watched_call(struct pt_regs *regs, unsigned long nr)
{
	return stays_quick(current, nr) ? make_quick_call(regs, nr, true) : leave_to_full_call();
}

/*
 * @regs has the number and the arguments. The rest of it is the twin's view of
 * an earlier moment in this box.
 */
__visible noinstr __flatten long privbox_quick_call(struct pt_regs *regs)
{
	const unsigned long asked = regs->orig_ax;
	const unsigned long nr = array_index_nospec(asked, ARRAY_SIZE(is_quick));

	current->thread.privbox->gate_calls++;
	if (unlikely(nr != asked || !is_quick[nr]))
		return leave_to_full_call();
	/* A task gets its audit context when it is made, and a work bit with it. */
	if (unlikely(current_thread_info()->syscall_work))
		return watched_call(regs, nr);
	return make_quick_call(regs, nr, false);
}

/* Completes @regs and the call. Returns whether the thread goes on in the box. */
__visible noinstr bool privbox_full_call(struct pt_regs *regs, struct privbox_gate_frame *frame)
{
	struct privbox_thread *thread = current->thread.privbox;
	const int progress = this_cpu_read(privbox_call_progress);
	const unsigned long flags = frame->flags & ~X86_EFLAGS_AC;
	const unsigned long ip = thread->twin + PRIVBOX_GATE_DONE;

	regs->bx = frame->bx;
	regs->ip = ip;
	regs->cx = ip;
	regs->flags = flags;
	regs->r11 = flags;
	thread->in_gate = true;
	this_cpu_write(privbox_call_progress, CALL_DONE);
	if (progress == CALL_MADE) {
		instrumentation_begin();
		local_irq_enable();
		instrumentation_end();
		syscall_exit_to_user_mode(regs);
	} else {
		thread->full_calls++;
		do_syscall_64(regs, regs->orig_ax);
	}

	/* An exec has freed @thread and @frame. */
	if (unlikely(!current->thread.privbox))
		return false;
	thread->in_gate = false;
	if (unlikely(regs->ip != ip || regs->flags != flags || regs->sp != thread->twin_sp ||
		     regs->cs != __USER_CS || regs->ss != __USER_DS || thread->evicted ||
		     !privbox_may_run()))
		return false;
	frame->bx = regs->bx;
	privbox_erase_stack();
	return true;
}

/* The process chose the twin's address, so a filter must not be shown it. */
void privbox_show_gate(u64 *ip)
{
	if (current->thread.privbox->in_gate)
		*ip = privbox_base + PRIVBOX_GATE;
}
