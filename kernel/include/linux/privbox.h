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
bool privbox_denies_ptrace(struct task_struct *task, unsigned int mode);
void privbox_after_ptrace_stop(unsigned long message);
unsigned long privbox_call_site(struct privbox_thread *thread, unsigned long ip);

static inline unsigned long privbox_seccomp_ip(struct task_struct *task, unsigned long ip)
{
	if (unlikely(task->thread.privbox))
		return privbox_call_site(task->thread.privbox, ip);
	return ip;
}
#else
#define privbox_denies_ptrace(task, mode) false
#define privbox_after_ptrace_stop(message) do { } while (0)
#define privbox_seccomp_ip(task, ip) (ip)
#endif

#endif /* _LINUX_PRIVBOX_H */
