// SPDX-License-Identifier: GPL-2.0
/* The arch_prctl() calls. */
#include <linux/cc_platform.h>
#include <linux/mm.h>
#include <linux/pid.h>
#include <linux/uaccess.h>

#include <asm/cpufeature.h>
#include <asm/privbox.h>

#include "box.h"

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
	if (HANDLES_BUS_LOCKS && bus_lock_trap_is_enforced())
		return "a box would escape the limit on bus locks; boot with split_lock_detect=warn";
	if (privbox_has_shadow_stack())
		return "the thread has a shadow stack; turn it off for this program";
	return NULL;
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
	error = privbox_check_policy(reason) ?: privbox_check_grant(reason);
	if (error)
		return error;

	guard(mutex)(&mm->context.lock);
	if (privbox_of(mm))
		return privbox_fail(reason, -EEXIST, "the process already has a box");
	error = privbox_part_predictors(0, reason);
	if (error)
		return error;
	box = privbox_prepare(mm, args->twin);
	if (!box)
		return -ENOMEM;
	pr_notice_once("privbox: %s[%d] created a box; user code now runs in ring 0\n",
		       current->comm, task_pid_nr(current));
	privbox_keep_grant();
	/* Pairs with privbox_of(). */
	smp_store_release(&box->is_open, true);
	return 0;
}

static int load(struct privbox_load_args *args, struct privbox_reason *reason)
{
	struct privbox *box = privbox_of(current->mm);

	if (!box)
		return privbox_fail(reason, -ENOENT, "the process has no box");
	if (args->flags & ~PRIVBOX_LOAD_INHERITED)
		return privbox_fail(reason, -EINVAL, "unknown flags");
	return privbox_check_policy(reason) ?: privbox_load(box, args, reason);
}

static noinline long prctl_create(struct privbox_create_args __user *user)
{
	struct privbox_reason reason = {};
	struct privbox_create_args args;
	int error;

	if (copy_from_user(&args, user, offsetof(typeof(args), reason)))
		return -EFAULT;
	error = create(&args, &reason);
	return error ? privbox_report(user->reason, &reason, error) : 0;
}

static noinline long prctl_load(struct privbox_load_args __user *user)
{
	struct privbox_reason reason = {};
	struct privbox_load_args args;
	int result;

	if (copy_from_user(&args, user, offsetof(typeof(args), reason)))
		return -EFAULT;
	args.offset = 0;
	result = load(&args, &reason);
	if (result >= 0)
		return result;
	return put_user(args.offset, &user->offset) ?:
	       privbox_report(user->reason, &reason, result);
}

static noinline long prctl_counts(struct privbox_counts __user *user)
{
	struct privbox *box = privbox_of(current->mm);
	struct privbox_counts counts;

	if (!box)
		return -ENOENT;
	counts = privbox_count(box, NULL).counts;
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
