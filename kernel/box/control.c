// SPDX-License-Identifier: GPL-2.0
/* The arch_prctl() calls, and who may make them. */
#include <linux/capability.h>
#include <linux/cc_platform.h>
#include <linux/cred.h>
#include <linux/mman.h>
#include <linux/privbox.h>
#include <linux/ptrace.h>
#include <linux/resume_user_mode.h>
#include <linux/sched/signal.h>
#include <linux/security.h>
#include <linux/smp.h>
#include <linux/sysctl.h>
#include <linux/uaccess.h>

#include <asm/cpufeature.h>
#include <asm/privbox.h>

#include "box.h"

int privbox_enabled __read_mostly = 1;
static int privbox_group = -1;
static bool privbox_used;

int privbox_fail(struct privbox_reason *reason, int error, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reason->text, sizeof(reason->text), format, arguments);
	va_end(arguments);
	return error;
}

static int report(char __user *to, struct privbox_reason *reason, int error)
{
	if (error == -ENOMEM)
		privbox_fail(reason, error, "out of memory");
	else if (error == -EFAULT)
		privbox_fail(reason, error, "the image cannot be read");
	return copy_to_user(to, reason->text, sizeof(reason->text)) ? -EFAULT : error;
}

static const char *incompatibility(void)
{
	if (cpu_feature_enabled(X86_FEATURE_FRED))
		return "the kernel is entered through FRED; boot with fred=off";
	if (cpu_feature_enabled(X86_FEATURE_XENPV))
		return "a Xen PV guest has no ring 0";
	/* Their #VC and #VE would emulate a box's instructions as the kernel's. */
	if (cc_platform_has(CC_ATTR_GUEST_STATE_ENCRYPT) ||
	    cpu_feature_enabled(X86_FEATURE_TDX_GUEST))
		return "SEV-ES, SEV-SNP and TDX guests cannot run boxes";
	if (!boot_cpu_has(X86_FEATURE_BMI2))
		return "the CPU lacks BMI2";
	/* The trap fires only outside ring 0. */
	if (IS_ENABLED(CONFIG_CPU_SUP_INTEL) && bus_lock_trap_is_enforced())
		return "a box would escape the limit on bus locks; boot with split_lock_detect=warn";
	if (privbox_has_shadow_stack())
		return "the thread has a shadow stack; turn it off for this program";
	return NULL;
}

/* Whether new code may enter ring 0 at all. */
static int check_policy(struct privbox_reason *reason)
{
	if (!READ_ONCE(privbox_enabled))
		return privbox_fail(reason, -EPERM, "sysctl kernel.privbox_enabled is 0");
	/* An image is unsigned code for ring 0. */
	if (security_locked_down(LOCKDOWN_MODULE_SIGNATURE))
		return privbox_fail(reason, -EPERM, "the kernel is locked down");
	/* It is also new code for the process, as an anonymous executable mapping is. */
	if (map_deny_write_exec(VM_WRITE, VM_EXEC) ||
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

static int create(const struct privbox_create_args *args, struct privbox_reason *reason)
{
	struct mm_struct *mm = current->mm;
	const char *obstacle = incompatibility();
	struct privbox *box;
	int error;

	if (args->abi_version != PRIVBOX_ABI_VERSION)
		return privbox_fail(reason, -EPROTO,
				    "the program has Privbox ABI version %u, the kernel %u",
				    args->abi_version, PRIVBOX_ABI_VERSION);
	if (args->flags)
		return privbox_fail(reason, -EINVAL, "unknown flags");
	if (!PAGE_ALIGNED(args->twin) || args->twin > TASK_SIZE_MAX - PRIVBOX_SIZE)
		return privbox_fail(reason, -EINVAL, "the twin is not whole pages of user memory");
	if (obstacle)
		return privbox_fail(reason, -EOPNOTSUPP, "%s", obstacle);
	error = check_policy(reason);
	if (error)
		return error;
	if (!is_granted(current) && !capable(CAP_SYS_ADMIN))
		return privbox_fail(reason, -EPERM,
				    "needs CAP_SYS_ADMIN or the group in sysctl kernel.privbox_group");
	error = mm->context.privbox_granted ? 0 : privbox_check_exposure(reason);
	if (error)
		return error;

	guard(mutex)(&mm->context.lock);
	if (mm->context.privbox)
		return privbox_fail(reason, -EEXIST, "the process already has a box");
	error = privbox_part_predictors(0, reason);
	if (error)
		return error;
	box = privbox_alloc(mm, args->twin);
	if (!box)
		return -ENOMEM;
	pr_notice_once("privbox: %s[%d] created a box; user code now runs in ring 0\n",
		       current->comm, task_pid_nr(current));
	WRITE_ONCE(privbox_used, true);
	mm->context.privbox_granted = true;
	/* Pairs with privbox_of(). */
	smp_store_release(&mm->context.privbox, box);
	return 0;
}

static int load(struct privbox_load_args *args, struct privbox_reason *reason)
{
	struct privbox *box = privbox_of(current->mm);

	if (!box)
		return privbox_fail(reason, -ENOENT, "the process has no box");
	if (args->flags)
		return privbox_fail(reason, -EINVAL, "unknown flags");
	return check_policy(reason) ?: privbox_load(box, args, reason);
}

static noinline long prctl_create(struct privbox_create_args __user *user)
{
	struct privbox_reason reason = {};
	struct privbox_create_args args;
	int error;

	if (copy_from_user(&args, user, offsetof(typeof(args), reason)))
		return -EFAULT;
	error = create(&args, &reason);
	return error ? report(user->reason, &reason, error) : 0;
}

static noinline long prctl_load(struct privbox_load_args __user *user)
{
	struct privbox_reason reason = {};
	struct privbox_load_args args;
	int error;

	if (copy_from_user(&args, user, offsetof(typeof(args), reason)))
		return -EFAULT;
	args.offset = 0;
	error = load(&args, &reason);
	if (!error)
		return 0;
	return put_user(args.offset, &user->offset) ?: report(user->reason, &reason, error);
}

static noinline long prctl_counts(struct privbox_counts __user *user)
{
	struct privbox *box = privbox_of(current->mm);
	struct privbox_counts counts;

	if (!box)
		return -ENOENT;
	counts = privbox_count(box, NULL);
	return copy_to_user(user, &counts, sizeof(counts)) ? -EFAULT : 0;
}

long privbox_prctl(int option, unsigned long arg)
{
	switch (option) {
	case ARCH_PRIVBOX_INVOKE:
		return privbox_invoke(arg);
	case ARCH_PRIVBOX_VERSION:
		return PRIVBOX_ABI_VERSION;
	case ARCH_PRIVBOX_CREATE:
		return prctl_create((void __user *)arg);
	case ARCH_PRIVBOX_LOAD:
		return prctl_load((void __user *)arg);
	case ARCH_PRIVBOX_COUNTS:
		return prctl_counts((void __user *)arg);
	default:
		return -EINVAL;
	}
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
