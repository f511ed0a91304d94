/* SPDX-License-Identifier: GPL-2.0 */
/* The hooks of Privbox's vault. */
#ifndef _LINUX_PRIVBOX_VAULT_H
#define _LINUX_PRIVBOX_VAULT_H

#include <linux/mm_types.h>
#include <linux/sched.h>

#ifdef CONFIG_PRIVBOX_VAULT
struct perf_event;

long vault_prctl(int option, unsigned long arg);
int vault_copy_process(struct task_struct *child, u64 clone_flags);
void vault_exit_thread(struct task_struct *task);
void vault_exit_mm(struct mm_struct *mm);
void vault_set_gate_stack(const struct vault_thread *thread);
bool vault_hold_signals(struct vault_thread *thread);
bool vault_bars_event(struct perf_event *event);
bool vault_hides_sample(struct perf_event *event, struct pt_regs *regs);

/* In ldt.c, for the vault. */
int ldt_install_first(struct mm_struct *mm, const void *entries, unsigned int count);

/* All of ARCH_PRIVBOX_VAULT_*, present and future. */
static inline bool vault_owns_option(int option)
{
	return (option & ~0xf) == 0x7010;
}

static inline void vault_init_mm(struct mm_struct *mm)
{
	mm->context.vault = NULL;
}

static inline bool vault_is_attached(const struct task_struct *task)
{
	return task->thread.vault;
}

/* With ldt_usr_sem held. */
static inline bool vault_owns_ldt(const struct mm_struct *mm)
{
	return mm->context.vault;
}

static __always_inline void vault_switch(const struct thread_struct *prev,
					 const struct thread_struct *next)
{
	if (unlikely(prev->vault != next->vault))
		vault_set_gate_stack(next->vault);
}

/* True if the thread is in a privcall, and its signals have been seen to. */
static inline bool vault_takes_signals(void)
{
	return unlikely(current->thread.vault) && vault_hold_signals(current->thread.vault);
}
#else
#define vault_prctl(option, arg) (-EINVAL)
#define vault_exit_thread(task) do { } while (0)
#define vault_exit_mm(mm) do { } while (0)
#define vault_bars_event(event) false
#define vault_is_attached(task) false
#define vault_hides_sample(event, regs) false
#define vault_owns_option(option) false
#define vault_init_mm(mm) do { } while (0)
#define vault_owns_ldt(mm) false
#define vault_switch(prev, next) do { } while (0)
#define vault_takes_signals() false
#endif

#endif /* _LINUX_PRIVBOX_VAULT_H */
