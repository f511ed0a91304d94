// SPDX-License-Identifier: GPL-2.0
/* Keeps a privcall's registers from signal frames, tracers, core dumps and perf. */
#include <linux/perf_event.h>
#include <linux/sched/signal.h>
#include <linux/sched/task_stack.h>

#include <asm/fpu/api.h>
#include <asm/fsgsbase.h>

#include "vault.h"

static void load_fpu(const void *state)
{
	asm volatile("xrstor64 (%0)" : : "r" (state), "a" (VAULT_XFEATURES), "d" (0) : "memory");
}

static void hide_fpu(struct vault_thread *thread)
{
	fpregs_lock_and_load();
	asm volatile("xsave64 (%0)" : : "r" (thread->fpu), "a" (VAULT_XFEATURES), "d" (0)
		     : "memory");
	load_fpu(&thread->vault->facts->clean_fpu);
	fpregs_unlock();
}

static void restore_fpu(struct vault_thread *thread)
{
	fpregs_lock_and_load();
	load_fpu(thread->fpu);
	fpregs_unlock();
}

static void set_bases(unsigned long fs, unsigned long gs)
{
	x86_fsbase_write_cpu(fs);
	x86_gsbase_write_cpu_inactive(gs);
}

static void hold(struct vault_thread *thread, const sigset_t *signals)
{
	sigset_t set;

	sigandnsets(&set, signals, &current->blocked);
	sigorsets(&thread->held, &thread->held, &set);
	sigorsets(&set, &set, &current->blocked);
	__set_current_blocked(&set);
}

/* Only a task itself changes that pointer. */
static struct sighand_struct *own_handlers(void)
{
	return rcu_dereference_protected(current->sighand, true);
}

static void hold_those_with_handlers(struct vault_thread *thread)
{
	struct sighand_struct *handlers = own_handlers();
	sigset_t handled;
	int number;

	sigemptyset(&handled);
	spin_lock_irq(&handlers->siglock);
	for (number = 1; number <= _NSIG; number++) {
		__sighandler_t handler = handlers->action[number - 1].sa.sa_handler;

		if (handler != SIG_DFL && handler != SIG_IGN)
			sigaddset(&handled, number);
	}
	spin_unlock_irq(&handlers->siglock);
	hold(thread, &handled);
}

/* For a signal that got its handler, or lost its block, after we looked. */
static void put_back(struct vault_thread *thread, struct ksignal *taken)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, taken->sig);
	hold(thread, &set);
	if (taken->ka.sa.sa_flags & SA_ONESHOT) {
		struct sighand_struct *handlers = own_handlers();

		spin_lock_irq(&handlers->siglock);
		handlers->action[taken->sig - 1] = taken->ka;
		spin_unlock_irq(&handlers->siglock);
	}
	send_sig_info(taken->sig, &taken->info, current);
}

/*
 * Stands in for arch_do_signal_or_restart() during a privcall. Every stop, freeze,
 * core dump and death is in get_signal(), so only there can another task see
 * or set what vault_suspend() left: the FPU's state and the two bases.
 */
bool vault_hold_signals(struct vault_thread *thread)
{
	unsigned long fs, gs;
	struct ksignal taken;

	if (!thread->suspended)
		return false;
	fs = x86_fsbase_read_cpu();
	gs = x86_gsbase_read_cpu_inactive();
	if (fs == thread->frame->room_fs)
		set_bases(thread->frame->fs, thread->frame->gs);
	hide_fpu(thread);

	hold_those_with_handlers(thread);
	while (get_signal(&taken))
		put_back(thread, &taken);
	if (!sigisemptyset(&thread->held))
		vault_divert_return(thread);

	restore_fpu(thread);
	set_bases(fs, gs);
	return true;
}

void vault_release_signals(struct vault_thread *thread)
{
	sigset_t set;

	sigandnsets(&set, &current->blocked, &thread->held);
	sigemptyset(&thread->held);
	__set_current_blocked(&set);
}

#ifdef CONFIG_PERF_EVENTS
/*
 * The CPU's counters and tracers take ring 2 for user mode. So one of them runs
 * on an attached thread only if it counts the kernel too, which is a privilege.
 * Intel PT calls itself a software event, but has an AUX buffer.
 */
bool vault_bars_event(struct perf_event *event)
{
	return current->thread.vault && event->ctx->task && event->attr.exclude_kernel &&
	       (!is_software_event(event) || has_aux(event));
}

/* Stops those that were running when the thread attached. */
void vault_bar_events(void)
{
	guard(irq)();
	if (READ_ONCE(current->perf_event_ctxp))
		perf_pmu_resched(NULL);
}

/*
 * A sample by an ordinary interrupt shows the call site. An NMI passes by
 * vault_suspend(), and the CPU's own records know nothing of it.
 */
bool vault_hides_sample(struct perf_event *event, struct pt_regs *regs)
{
	const u64 registers = PERF_SAMPLE_REGS_INTR | PERF_SAMPLE_REGS_USER;

	if (!regs)
		return false;
	if (regs->ip - vault_window() < SZ_4G)
		return true;
	if (likely(!current->thread.vault))
		return false;
	if (task_pt_regs(current)->cs == VAULT_CS || has_branch_stack(event))
		return true;
	/* Entry code may not yet have put the vault's registers away. */
	if (in_nmi() && !user_mode(regs))
		return event->attr.exclude_kernel || (event->attr.sample_type & registers);
	return false;
}
#else
void vault_bar_events(void) { }
#endif
