// SPDX-License-Identifier: GPL-2.0
/* /proc/PID/privbox. */
#include <linux/audit.h>
#include <linux/privbox.h>
#include <linux/ptrace.h>
#include <linux/sched/mm.h>
#include <linux/seq_file.h>

#include "box.h"

/* Counts of system calls tell as much as /proc/PID/io, and need the same right. */
static int show_counts(struct seq_file *m, struct task_struct *task, struct task_struct *only)
{
	struct mm_struct *mm = mm_access(task, PTRACE_MODE_READ_FSCREDS);
	struct privbox_tally box = {};
	struct vault_counts vault = {};
	bool apart = false, quick_io = false, audited = false;

	if (IS_ERR(mm) && PTR_ERR(mm) != -ESRCH)
		return PTR_ERR(mm);
	if (!IS_ERR_OR_NULL(mm)) {
		if (privbox_of(mm))
			box = privbox_count(privbox_of(mm), only);
		apart = READ_ONCE(mm->context.privbox_apart);
		quick_io = privbox_has_quick_io(task);
		audited = audit_enabled && test_task_syscall_work(task, SYSCALL_AUDIT);
		if (IS_ENABLED(CONFIG_PRIVBOX_VAULT))
			vault = vault_count(mm, only);
		mmput(mm);
	}
	seq_printf(m, "gate_calls: %llu\ninvokes: %llu\nside_exits: %llu\ncode_bytes: %llu\n",
		   box.counts.gate_calls, box.counts.invokes, box.counts.side_exits,
		   box.counts.code_bytes);
	seq_printf(m, "predictors_apart: %d\n", apart);
	seq_printf(m, "full_calls: %llu\nquick_io: %d\naudited: %d\n",
		   box.full_calls, quick_io, audited);
	seq_printf(m, "vault: %d\nvault_wiped: %d\nvault_sealed: %d\n",
		   vault.exists, vault.wiped, vault.sealed);
	seq_printf(m, "vault_calls: %llu\nvault_bytes: %llu\n", vault.calls, vault.bytes);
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
