/* SPDX-License-Identifier: GPL-2.0 */
/* Privbox's hooks in generic code. */
#ifndef _LINUX_PRIVBOX_H
#define _LINUX_PRIVBOX_H

#include <linux/sched.h>

#ifdef CONFIG_PRIVBOX
struct pid;
struct pid_namespace;
struct seq_file;

int proc_tgid_privbox(struct seq_file *m, struct pid_namespace *ns,
		      struct pid *pid, struct task_struct *task);
int proc_tid_privbox(struct seq_file *m, struct pid_namespace *ns,
		     struct pid *pid, struct task_struct *task);
void privbox_dup_mm(struct mm_struct *mm, struct mm_struct *parent);
bool privbox_denies_ptrace(struct task_struct *task, unsigned int mode);
bool privbox_denies_traceme(void);
void privbox_after_ptrace_stop(int exit_code, unsigned long message);
void privbox_show_gate(u64 *ip);
bool seccomp_always_allows(struct task_struct *task, unsigned long nr);

/* Ends in a tail call, so that others pay only for the test. */
static inline void privbox_seccomp_ip(struct task_struct *task, u64 *ip)
{
	if (unlikely(task->thread.privbox))
		privbox_show_gate(ip);
}
#else
#define privbox_dup_mm(mm, parent) do { } while (0)
#define privbox_denies_ptrace(task, mode) false
#define privbox_denies_traceme() false
#define privbox_after_ptrace_stop(exit_code, message) do { } while (0)
#define privbox_seccomp_ip(task, ip) do { } while (0)
#endif

#endif /* _LINUX_PRIVBOX_H */
