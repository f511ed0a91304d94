// SPDX-License-Identifier: GPL-2.0
/* The threads of a box: their pages and their counters. */
#include <linux/gfp.h>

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

static void add_counts(struct privbox_tally *sum, const struct privbox_thread *thread)
{
	sum->counts.gate_calls += READ_ONCE(thread->gate_calls);
	sum->counts.invokes += READ_ONCE(thread->invokes);
	sum->counts.side_exits += READ_ONCE(thread->side_exits);
	sum->full_calls += READ_ONCE(thread->full_calls);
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
struct privbox_tally privbox_count(struct privbox *box, struct task_struct *only)
{
	struct privbox_tally sum = {};
	struct privbox_thread *thread;

	guard(mutex)(&box->threads_lock);
	if (!only)
		sum = box->of_dead_threads;
	list_for_each_entry(thread, &box->threads, node) {
		if (!only || thread->task == only)
			add_counts(&sum, thread);
	}
	sum.counts.code_bytes = READ_ONCE(box->end) - PRIVBOX_CODE;
	return sum;
}
