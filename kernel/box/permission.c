// SPDX-License-Identifier: GPL-2.0
/* Who may have a box, and who may trace such a process. The sysctls. */
#include <linux/capability.h>
#include <linux/cred.h>
#include <linux/mman.h>
#include <linux/privbox.h>
#include <linux/ptrace.h>
#include <linux/resume_user_mode.h>
#include <linux/sched/signal.h>
#include <linux/security.h>
#include <linux/smp.h>
#include <linux/sysctl.h>

#include "box.h"

int privbox_enabled __read_mostly = 1;
static int privbox_group = -1;
static bool privbox_used;

/* Whether new code may enter ring 0 at all. */
int privbox_check_policy(struct privbox_reason *reason)
{
	if (!READ_ONCE(privbox_enabled))
		return privbox_fail(reason, -EPERM, "sysctl kernel.privbox_enabled is 0");
	/* An image is unsigned code for ring 0. */
	if (security_locked_down(LOCKDOWN_MODULE_SIGNATURE))
		return privbox_fail(reason, -EPERM, "the kernel is locked down");
	/* It is also new code for the process, as an anonymous executable mapping is. */
	if (denies_write_exec() ||
	    security_mmap_file(NULL, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS))
		return privbox_fail(reason, -EPERM,
				    "the process may make no new code; lift PR_SET_MDWE or allow execmem");
	return 0;
}

static bool is_member(const struct cred *cred, kgid_t group)
{
	return gid_eq(cred->fsgid, group) || groups_search(cred->group_info, group);
}

static bool is_in_group(struct task_struct *task)
{
	kgid_t group = make_kgid(&init_user_ns, READ_ONCE(privbox_group));

	guard(rcu)();
	return gid_valid(group) && is_member(__task_cred(task), group);
}

/* Needs task_lock() for any task but the current one. */
static bool is_granted(struct task_struct *task)
{
	return (task->mm && task->mm->context.privbox_granted) || is_in_group(task);
}

static bool has_groups_of(struct task_struct *tracer, struct task_struct *task)
{
	const struct cred *own, *other;
	int i;

	guard(rcu)();
	own = __task_cred(tracer);
	other = __task_cred(task);
	for (i = 0; i < other->group_info->ngroups; i++)
		if (!is_member(own, other->group_info->gid[i]))
			return false;
	return is_member(own, other->fsgid);
}

/*
 * Ptrace's own check sees neither the grant nor a supplementary group. Without
 * this they would spread to every process of the same user. A group may also be
 * given a grant later, when the tracer has long since had its way.
 */
static bool denies(struct task_struct *tracer, bool tracer_is_granted, struct task_struct *task)
{
	/* mm_access() may hold the mm of a thread that has since exited. */
	const bool unknown = !task->mm && READ_ONCE(privbox_used);
	const bool needs_grant = !tracer_is_granted && (unknown || is_granted(task));
	const bool is_outsider = task->mm && !has_groups_of(tracer, task);

	if ((!needs_grant && !is_outsider) || has_capability_noaudit(tracer, CAP_SYS_PTRACE) ||
	    has_capability_noaudit(tracer, CAP_SYS_ADMIN))
		return false;
	if (!needs_grant)
		WRITE_ONCE(task->mm->context.privbox_exposed, true);
	return needs_grant;
}

bool privbox_denies_ptrace(struct task_struct *task, unsigned int mode)
{
	return (mode & PTRACE_MODE_ATTACH) && denies(current, is_granted(current), task);
}

/* With tasklist_lock held, under which the parent's own lock may not be taken. */
bool privbox_denies_traceme(void)
{
	struct task_struct *parent = rcu_dereference_protected(current->real_parent, true);

	return denies(parent, is_in_group(parent), current);
}

/* For a process that has its grant through a group. */
int privbox_check_exposure(struct privbox_reason *reason)
{
	if (!READ_ONCE(current->mm->context.privbox_exposed) || capable(CAP_SYS_ADMIN))
		return 0;
	return privbox_fail(reason, -EPERM,
			    "a process without its groups has traced it or an ancestor; start it afresh");
}

int privbox_check_grant(struct privbox_reason *reason)
{
	if (!is_granted(current) && !capable(CAP_SYS_ADMIN))
		return privbox_fail(reason, -EPERM,
				    "needs CAP_SYS_ADMIN or the group in sysctl kernel.privbox_group");
	return current->mm->context.privbox_granted ? 0 : privbox_check_exposure(reason);
}

/* From now on the grant is the process's, whatever becomes of its credentials. */
void privbox_keep_grant(void)
{
	WRITE_ONCE(privbox_used, true);
	current->mm->context.privbox_granted = true;
}

/* Sends every thread that may be in a box through privbox_may_run(). */
static void empty_the_boxes(void)
{
	struct task_struct *process, *task;

	/* From here on no thread enters a box, so the walk misses none. */
	kick_all_cpus_sync();
	guard(rcu)();
	for_each_process_thread(process, task) {
		/* For one that is in a quick call, which reads only its flags. */
		if (READ_ONCE(task->thread.privbox))
			set_notify_resume(task);
	}
}

static int set_enabled(const struct ctl_table *table, int write, void *buffer, size_t *size,
		       loff_t *position)
{
	int error = proc_dointvec_minmax(table, write, buffer, size, position);

	if (write && !READ_ONCE(privbox_enabled))
		empty_the_boxes();
	return error;
}

static struct ctl_table privbox_sysctls[] = {
	{
		.procname	= "privbox_enabled",
		.data		= &privbox_enabled,
		.maxlen		= sizeof(privbox_enabled),
		.mode		= 0644,
		.proc_handler	= set_enabled,
		.extra1		= SYSCTL_ZERO,
		.extra2		= SYSCTL_ONE,
	},
	{
		.procname	= "privbox_group",
		.data		= &privbox_group,
		.maxlen		= sizeof(privbox_group),
		.mode		= 0644,
		.proc_handler	= proc_dointvec_minmax,
		.extra1		= SYSCTL_NEG_ONE,
	},
};

static int __init privbox_register_sysctls(void)
{
	register_sysctl_init("kernel", privbox_sysctls);
	return 0;
}
arch_initcall(privbox_register_sysctls);
