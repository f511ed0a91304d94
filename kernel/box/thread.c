// SPDX-License-Identifier: GPL-2.0
/* The threads of a box: their pages and their counters. */
#include <linux/gfp.h>
#include <linux/privbox.h>
#include <linux/ptrace.h>
#include <linux/sched/mm.h>
#include <linux/seq_file.h>

#include <asm/privbox.h>

#include "box.h"

struct privbox_thread *privbox_new_thread(struct privbox *box)
{
	struct privbox_thread *thread = (void *)get_zeroed_page(GFP_KERNEL_ACCOUNT | __GFP_NOWARN);

	if (!thread)
		return NULL;
	thread->twin = box->twin;
	thread->task = current;
	privbox_part_thread();

	guard(mutex)(&box->threads_lock);
	list_add(&thread->node, &box->threads);
	current->thread.privbox = thread;
	return thread;
}

static void add_counts(struct privbox_counts *sum, const struct privbox_thread *thread)
{
	sum->gate_calls += READ_ONCE(thread->gate_calls);
	sum->invokes += READ_ONCE(thread->invokes);
	sum->side_exits += READ_ONCE(thread->side_exits);
}

/* At exit and at exec, on the thread itself, before it lets go of its mm. */
void privbox_exit_thread(struct task_struct *task)
{
	struct privbox_thread *thread = task->thread.privbox;
	struct privbox *box;

	if (!thread)
		return;
	task->thread.privbox = NULL;
	box = privbox_of(task->mm);
	scoped_guard(mutex, &box->threads_lock) {
		add_counts(&box->of_dead_threads, thread);
		list_del(&thread->node);
	}
	free_page((unsigned long)thread);
}

/* The counts of one task, or with NULL of all that ever used the box. */
struct privbox_counts privbox_count(struct privbox *box, struct task_struct *only)
{
	struct privbox_counts sum = {};
	struct privbox_thread *thread;

	guard(mutex)(&box->threads_lock);
	if (!only)
		sum = box->of_dead_threads;
	list_for_each_entry(thread, &box->threads, node) {
		if (!only || thread->task == only)
			add_counts(&sum, thread);
	}
	sum.code_bytes = READ_ONCE(box->end) - PRIVBOX_CODE;
	return sum;
}

/* Counts of system calls tell as much as /proc/PID/io, and need the same right. */
static int show_counts(struct seq_file *m, struct task_struct *task, struct task_struct *only)
{
	struct mm_struct *mm = mm_access(task, PTRACE_MODE_READ_FSCREDS);
	struct privbox_counts counts = {};
	bool apart = false;

	if (IS_ERR(mm) && PTR_ERR(mm) != -ESRCH)
		return PTR_ERR(mm);
	if (!IS_ERR_OR_NULL(mm)) {
		if (privbox_of(mm))
			counts = privbox_count(privbox_of(mm), only);
		apart = READ_ONCE(mm->context.privbox_apart);
		mmput(mm);
	}
	seq_printf(m, "gate_calls: %llu\ninvokes: %llu\nside_exits: %llu\ncode_bytes: %llu\n",
		   counts.gate_calls, counts.invokes, counts.side_exits, counts.code_bytes);
	seq_printf(m, "predictors_apart: %d\n", apart);
	return 0;
}

int proc_tgid_privbox(struct seq_file *m, struct pid_namespace *ns,
		      struct pid *pid, struct task_struct *task)
{
	return show_counts(m, task, NULL);
}

int proc_tid_privbox(struct seq_file *m, struct pid_namespace *ns,
		     struct pid *pid, struct task_struct *task)
{
	return show_counts(m, task, task);
}
