// SPDX-License-Identifier: GPL-2.0
/* The threads of a vault: their rooms, their gate stacks, and fork. */
#include <linux/sched/signal.h>
#include <linux/slab.h>

#include "vault.h"

/* Not canonical, so the far call faults in ring 3. An unmapped address would be an oops. */
#define NO_GATE_STACK 0x8000000000001000UL

/* While a fork waits no privcall starts, and the one that it waits for may need another. */
#define FORK_PATIENCE (5 * HZ)

#define ASSERT_FRAME(name) static_assert(offsetof(struct vault_frame, name) == FRAME_##name)
ASSERT_FRAME(room_fs);
ASSERT_FRAME(room_stack);
ASSERT_FRAME(room);
ASSERT_FRAME(busy);
ASSERT_FRAME(calls);
ASSERT_FRAME(mxcsr);
ASSERT_FRAME(x87_control);
ASSERT_FRAME(gs);
static_assert(offsetof(struct thread_struct, vault) == offsetof(struct thread_struct, privbox) + 8);
static_assert(PRIVBOX_VAULT_ROOMS + (u64)PRIVBOX_VAULT_MAX_THREADS * PRIVBOX_VAULT_ROOM_SIZE ==
	      SZ_4G);

/* With preemption off. */
void vault_set_gate_stack(const struct vault_thread *thread)
{
	__this_cpu_write(cpu_tss_rw.x86_tss.sp2,
			 thread ? vault_frame_address(thread) + FRAME_room_fs : NO_GATE_STACK);
}

static int __init vault_close_gate_stacks(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		per_cpu(cpu_tss_rw, cpu).x86_tss.sp2 = NO_GATE_STACK;
	return 0;
}
arch_initcall(vault_close_gate_stacks);

static void set_own_thread(struct vault_thread *thread)
{
	guard(preempt)();
	current->thread.vault = thread;
	vault_set_gate_stack(thread);
}

/* A power of two, which kmalloc() aligns as XSAVE needs. */
static size_t thread_size(void)
{
	return roundup_pow_of_two(sizeof(struct vault_thread) + fpu_user_cfg.default_size);
}

static struct vault_thread *new_room(struct vault *vault, u32 room)
{
	const u32 start = PRIVBOX_VAULT_ROOMS + room * PRIVBOX_VAULT_ROOM_SIZE;
	struct vault_thread *thread = kzalloc(thread_size(), VAULT_GFP);
	unsigned long page;

	if (!thread)
		return NULL;
	page = get_zeroed_page(VAULT_GFP);
	if (!page)
		goto fail;
	thread->vault = vault;
	thread->frame = (struct vault_frame *)(page + PAGE_SIZE) - 1;
	thread->frame->room = room;
	thread->frame->room_stack = start + PRIVBOX_VAULT_ROOM_STACK;
	thread->frame->room_fs = vault_window() + start + PRIVBOX_VAULT_ROOM_FS;
	if (xa_insert(&vault->rooms, room, thread, VAULT_GFP))
		goto fail;
	if (!vault_map_frame(thread))
		return thread;
	xa_erase(&vault->rooms, room);
fail:
	vault_free_room(thread);
	return NULL;
}

static struct vault_thread *take_room(struct vault *vault, u32 room)
{
	struct vault_thread *thread = xa_load(&vault->rooms, room) ?: new_room(vault, room);

	if (thread) {
		thread->taken = true;
		vault->thread_count++;
	}
	return thread;
}

int vault_attach(struct vault *vault)
{
	struct vault_thread *thread;
	u32 room;

	if (current->thread.vault)
		return 0;
	guard(mutex)(&vault->lock);
	for (room = 0; room < PRIVBOX_VAULT_MAX_THREADS; room++) {
		thread = xa_load(&vault->rooms, room);
		if (thread && thread->taken)
			continue;
		thread = take_room(vault, room);
		if (!thread)
			return -ENOMEM;
		privbox_part_thread();
		set_own_thread(thread);
		vault_bar_events();
		return 0;
	}
	return -EAGAIN;
}

/* At exit and at exec, on the thread itself, before it lets go of its mm. */
void vault_exit_thread(struct task_struct *task)
{
	struct vault_thread *thread = task->thread.vault;
	const size_t own = offsetof(struct vault_thread, suspended);

	if (!thread)
		return;
	set_own_thread(NULL);
	/* Whoever shares the mm and lives on must not find the vault's work half done. */
	if (thread->frame->busy)
		vault_wipe(thread->vault, 0, 0, EINTR);
	WRITE_ONCE(thread->frame->busy, 0);
	memset((void *)thread + own, 0, thread_size() - own);

	guard(mutex)(&thread->vault->lock);
	thread->taken = false;
	thread->vault->thread_count--;
	thread->vault->calls_of_dead_threads += thread->frame->calls;
	thread->frame->calls = 0;
}

/* With the calls of one task, or with NULL of all that ever used the vault. */
struct vault_counts vault_count(struct mm_struct *mm, struct task_struct *only)
{
	struct vault *vault = vault_of(mm);
	struct vault_counts counts = {};
	struct vault_thread *thread;
	unsigned long room;

	if (!vault)
		return counts;
	guard(mutex)(&vault->lock);
	counts.exists = true;
	counts.wiped = vault->facts->wiped;
	counts.sealed = vault->sealed;
	counts.bytes = vault->page_count * PAGE_SIZE;
	counts.calls = only ? 0 : vault->calls_of_dead_threads;
	xa_for_each(&vault->rooms, room, thread) {
		if (!only || READ_ONCE(only->thread.vault) == thread)
			counts.calls += READ_ONCE(thread->frame->calls);
	}
	return counts;
}

static bool is_busy(struct vault *vault)
{
	struct vault_thread *thread;
	unsigned long room;

	guard(mutex)(&vault->lock);
	xa_for_each(&vault->rooms, room, thread) {
		if (READ_ONCE(thread->frame->busy))
			return true;
	}
	return false;
}

/* With the gate closed. A copy made during a privcall could be torn, or hold a lock. */
static int copy_when_idle(struct vault *child, struct vault *parent)
{
	int ticks_left = FORK_PATIENCE;

	while (is_busy(parent)) {
		if (!ticks_left--)
			return -EAGAIN;
		schedule_timeout_interruptible(1);
		if (signal_pending(current))
			return -ERESTARTNOINTR;
	}
	return vault_copy_memory(child, parent);
}

/* Whatever this leaves in the child's mm goes with that mm, should the fork fail. */
int vault_copy_process(struct task_struct *task, u64 clone_flags)
{
	struct vault *parent = NULL, *child;
	int error;

	task->thread.vault = NULL;
	/* Without the LDT, the mm was copied before the vault was created. */
	if ((clone_flags & CLONE_VM) || !task->mm || !task->mm->context.ldt)
		return 0;
	/* A create may have installed the gate, and not yet published its vault. */
	scoped_guard(rwsem_read, &current->mm->context.ldt_usr_sem)
		parent = vault_of(current->mm);
	if (!parent)
		return 0;
	child = vault_alloc(task->mm, parent->image);
	if (IS_ERR(child))
		return PTR_ERR(child);
	vault_publish(child);

	if (mutex_lock_interruptible(&parent->fork_lock))
		return -ERESTARTNOINTR;
	/* Pairs with the xchg in doors.S. */
	smp_store_mb(parent->facts->forking, 1);
	error = copy_when_idle(child, parent);
	WRITE_ONCE(parent->facts->forking, 0);
	mutex_unlock(&parent->fork_lock);
	if (error || !current->thread.vault)
		return error;

	task->thread.vault = take_room(child, current->thread.vault->frame->room);
	return task->thread.vault ? 0 : -ENOMEM;
}
