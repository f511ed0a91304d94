// SPDX-License-Identifier: GPL-2.0
/* The vault's arch_prctl() calls, and who may make them. */
#include <linux/capability.h>
#include <linux/cc_platform.h>
#include <linux/cred.h>
#include <linux/security.h>
#include <linux/sysctl.h>
#include <linux/uaccess.h>

#include <asm/cpufeature.h>
#include <asm/desc.h>

#include "vault.h"

#define CALL_GATE_TYPE 0xc

static_assert(PRIVBOX_VAULT_REASON_SIZE == PRIVBOX_REASON_SIZE);

static int vault_group = -1;

static const char *incompatibility(void)
{
	if (cpu_feature_enabled(X86_FEATURE_FRED))
		return "FRED has no ring 2; boot with fred=off";
	if (cpu_feature_enabled(X86_FEATURE_XENPV))
		return "a Xen PV guest has no ring 2";
	/* Their #VC and #VE would need handlers that know of ring 2. */
	if (cc_platform_has(CC_ATTR_GUEST_STATE_ENCRYPT) ||
	    cpu_feature_enabled(X86_FEATURE_TDX_GUEST))
		return "SEV-ES, SEV-SNP and TDX guests cannot run vaults";
	/* Without it, an NMI would take the window in gs for the kernel's own base. */
	if (!boot_cpu_has(X86_FEATURE_FSGSBASE))
		return "the CPU lacks FSGSBASE, or the kernel was booted with nofsgsbase";
	if (!boot_cpu_has(X86_FEATURE_XSAVE))
		return "the CPU lacks XSAVE, or the kernel was booted with noxsave";
	if (vault_is_hidden() && !boot_cpu_has(X86_FEATURE_PTI))
		return "this CPU has Meltdown, so ring 3 could read a vault; boot with pti=on";
	if (privbox_has_shadow_stack())
		return "the thread has a shadow stack; turn it off for this program";
	return NULL;
}

/* Paging takes ring 2 for the kernel, so only the verifier stands between the two. */
static int check_policy(struct privbox_reason *reason)
{
	kgid_t group = make_kgid(&init_user_ns, READ_ONCE(vault_group));

	if (!READ_ONCE(privbox_enabled))
		return privbox_fail(reason, -EPERM, "sysctl kernel.privbox_enabled is 0");
	if (security_locked_down(LOCKDOWN_MODULE_SIGNATURE))
		return privbox_fail(reason, -EPERM, "the kernel is locked down");
	if (!(gid_valid(group) && in_group_p(group)) && !capable(CAP_SYS_ADMIN))
		return privbox_fail(reason, -EPERM,
				    "needs CAP_SYS_ADMIN or the group in sysctl kernel.privbox_vault_group");
	return privbox_check_exposure(reason);
}

static int install_gate(struct mm_struct *mm)
{
	const bool emulated = cpuid_base_hypervisor("TCGTCGTCGTCG", 0);
	const unsigned long entry = vault_door(emulated ? vault_door_enter_tcg : vault_door_enter);
	struct {
		gate_desc gate;
		struct desc_struct code;
	} ldt = { .code = GDT_ENTRY_INIT(DESC_CODE64 | _DESC_DPL(2), 0, 0xfffff) };

	pack_gate(&ldt.gate, CALL_GATE_TYPE, entry, USER_RPL, 0, VAULT_CS);
	ldt.gate.segment = VAULT_CS;
	return ldt_install_first(mm, &ldt, sizeof(ldt) / sizeof(struct desc_struct));
}

/* With ldt_usr_sem held, which keeps out modify_ldt() and another create. */
static int install(struct privbox_vault_create_args *args, struct privbox_reason *reason)
{
	struct mm_struct *mm = current->mm;
	struct vault *vault;
	int error;

	if (mm->context.vault)
		return privbox_fail(reason, -EEXIST, "the process already has a vault");
	if (mm->context.ldt)
		return privbox_fail(reason, -EBUSY,
				    "the process has used modify_ldt(), and a vault needs the LDT");
	error = privbox_part_predictors(2, reason);
	if (error)
		return error;
	vault = vault_load(args, reason);
	if (IS_ERR(vault))
		return PTR_ERR(vault);
	error = install_gate(mm);
	if (error) {
		vault_free(vault);
		return error;
	}
	pr_notice_once("privbox: %s[%d] created a vault; user code now runs in ring 2\n",
		       current->comm, task_pid_nr(current));
	vault_publish(vault);
	return 0;
}

static int create(struct privbox_vault_create_args *args, struct privbox_reason *reason)
{
	const char *obstacle = incompatibility();
	int error;

	if (args->abi_version != PRIVBOX_VAULT_ABI_VERSION)
		return privbox_fail(reason, -EPROTO,
				    "the program has vault ABI version %u, the kernel %u",
				    args->abi_version, PRIVBOX_VAULT_ABI_VERSION);
	if (args->flags || args->reserved)
		return privbox_fail(reason, -EINVAL, "unknown flags");
	if (obstacle)
		return privbox_fail(reason, -EOPNOTSUPP, "%s", obstacle);
	error = check_policy(reason);
	if (error)
		return error;

	if (down_write_killable(&current->mm->context.ldt_usr_sem))
		return -EINTR;
	error = install(args, reason);
	up_write(&current->mm->context.ldt_usr_sem);
	return error;
}

static noinline long prctl_create(struct privbox_vault_create_args __user *user)
{
	struct privbox_vault_create_args args;
	struct privbox_reason reason = {};
	int error;

	if (copy_from_user(&args, user, offsetof(typeof(args), reason)))
		return -EFAULT;
	args.offset = 0;
	error = create(&args, &reason);
	if (!error)
		return 0;
	return put_user(args.offset, &user->offset) ?: privbox_report(user->reason, &reason, error);
}

static long prctl_status(struct privbox_vault_status __user *user)
{
	struct vault *vault = vault_of(current->mm);
	struct privbox_vault_status status = {
		.abi_version = PRIVBOX_VAULT_ABI_VERSION,
		.state = PRIVBOX_VAULT_ABSENT,
		.window = vault_window(),
	};

	if (vault) {
		guard(mutex)(&vault->lock);
		status.state = vault->facts->wiped ? PRIVBOX_VAULT_WIPED : PRIVBOX_VAULT_READY;
		status.resident_bytes = vault->page_count * PAGE_SIZE;
		status.threads = vault->thread_count;
		status.fault_vector = vault->fault_vector;
		status.fault_offset = vault->fault_offset;
		status.fault_error = vault->fault_error;
	}
	return copy_to_user(user, &status, sizeof(status)) ? -EFAULT : 0;
}

static long prctl_attach(unsigned long flags)
{
	struct vault *vault = vault_of(current->mm);

	if (flags)
		return -EINVAL;
	if (!vault)
		return -ENOENT;
	if (privbox_has_shadow_stack())
		return -EOPNOTSUPP;
	return vault_attach(vault);
}

long vault_prctl(int option, unsigned long arg)
{
	switch (option) {
	case ARCH_PRIVBOX_VAULT_STATUS:
		return prctl_status((void __user *)arg);
	case ARCH_PRIVBOX_VAULT_CREATE:
		return prctl_create((void __user *)arg);
	case ARCH_PRIVBOX_VAULT_ATTACH:
		return prctl_attach(arg);
	default:
		return -EINVAL;
	}
}

static struct ctl_table vault_sysctls[] = {
	{
		.procname	= "privbox_vault_group",
		.data		= &vault_group,
		.maxlen		= sizeof(vault_group),
		.mode		= 0644,
		.proc_handler	= proc_dointvec_minmax,
		.extra1		= SYSCTL_NEG_ONE,
	},
};

static int __init vault_register_sysctls(void)
{
	register_sysctl_init("kernel", vault_sysctls);
	return 0;
}
arch_initcall(vault_register_sysctls);
