/* SPDX-License-Identifier: GPL-2.0 */
/* The delegate's hooks. */
#ifndef _LINUX_PRIVBOX_DELEGATE_H
#define _LINUX_PRIVBOX_DELEGATE_H

#include <linux/sched.h>

#ifdef CONFIG_PRIVBOX_DELEGATE
#include <uapi/asm/privbox_delegate.h>

/* Set exactly while thread.privbox_delegate is. Linux's own bits count up from 0. */
#define SYSCALL_WORK_BIT_DELEGATE	30
#define SYSCALL_WORK_DELEGATE		BIT(SYSCALL_WORK_BIT_DELEGATE)

/* Only its own thread reads or changes it. */
struct privbox_delegate {
	bool pass[PRIVBOX_DELEGATE_CALLS];
	unsigned long entry;
	struct privbox_delegate_record __user *record;
	u32 untrusted;
	u32 pkru;
};

bool privbox_delegate_call(struct pt_regs *regs);
long privbox_delegate_prctl(unsigned long args, unsigned long size, unsigned long reserved);
void privbox_delegate_drop(struct task_struct *task);

static inline void privbox_delegate_init(struct task_struct *task)
{
	clear_task_syscall_work(task, DELEGATE);
	task->thread.privbox_delegate = NULL;
}
#else
#define SYSCALL_WORK_DELEGATE		0
static inline bool privbox_delegate_call(struct pt_regs *regs) { return false; }
static inline void privbox_delegate_drop(struct task_struct *task) { }
static inline void privbox_delegate_init(struct task_struct *task) { }
#endif

#endif /* _LINUX_PRIVBOX_DELEGATE_H */
