/* SPDX-License-Identifier: GPL-2.0 */
/* Privbox's hooks in x86 code. */
#ifndef _ASM_X86_PRIVBOX_H
#define _ASM_X86_PRIVBOX_H

#include <linux/mm_types.h>
#include <linux/sched.h>

#ifdef CONFIG_PRIVBOX
bool bus_lock_trap_is_enforced(void);
void privbox_exit_mm(struct mm_struct *mm);
void privbox_exit_thread(struct task_struct *task);
long privbox_prctl(int option, unsigned long arg);
unsigned long privbox_fault_code(struct pt_regs *regs, unsigned long error_code);

/* All of ARCH_PRIVBOX_*, present and future. */
static inline bool privbox_owns_option(int option)
{
	return (option & ~0xff) == 0x7000;
}

static inline void privbox_init_mm(struct mm_struct *mm)
{
	mm->context.privbox = NULL;
	/* What a tracer made the process do, it can make the next program do. */
	mm->context.privbox_exposed = current->mm && current->mm->context.privbox_exposed;
}

/* Of the mm and not the thread: a switch between two of its threads has no barrier. */
static inline bool privbox_wants_ibpb(struct mm_struct *mm)
{
	return READ_ONCE(mm->context.privbox_apart);
}

static inline void privbox_init_thread(struct task_struct *task)
{
	task->thread.privbox = NULL;
}
#else
static inline void privbox_exit_mm(struct mm_struct *mm) { }
static inline void privbox_exit_thread(struct task_struct *task) { }
static inline long privbox_prctl(int option, unsigned long arg) { return -EINVAL; }
static inline bool privbox_owns_option(int option) { return false; }
static inline void privbox_init_mm(struct mm_struct *mm) { }
static inline void privbox_init_thread(struct task_struct *task) { }
#define privbox_wants_ibpb(mm) false
#define privbox_fault_code(regs, error_code) (error_code)
#endif

#endif /* _ASM_X86_PRIVBOX_H */
