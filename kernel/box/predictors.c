// SPDX-License-Identifier: GPL-2.0
/*
 * A box's and a vault's indirect branches and returns are bare, in code that the
 * CPU takes for the kernel's. Where the kernel trusts no prediction of its own,
 * no other process may make one for them: IBPB whenever a CPU switches to their
 * mm, and STIBP while their threads run.
 */
#include <linux/cpu.h>
#include <linux/nospec.h>
#include <linux/prctl.h>
#include <linux/smp.h>

#include <asm/cpufeature.h>
#include <asm/nospec-branch.h>

#include "box.h"

static bool needs_parting(int ring)
{
	if (cpu_feature_enabled(X86_FEATURE_RETPOLINE) || cpu_feature_enabled(X86_FEATURE_RETHUNK))
		return true;
	/* These two protect ring 0 alone. Intel's enhanced IBRS covers ring 2. */
	return ring && !cpu_mitigations_off() &&
	       (cpu_feature_enabled(X86_FEATURE_KERNEL_IBRS) || boot_cpu_has(X86_FEATURE_AUTOIBRS));
}

static const char *obstacle_to_parting(void)
{
	if (!boot_cpu_has(X86_FEATURE_IBPB))
		return "the CPU has no IBPB; update its microcode, or pass it to this guest";
	if (!static_key_enabled(&switch_mm_cond_ibpb) && !static_key_enabled(&switch_mm_always_ibpb))
		return "IBPB is off; boot without spectre_v2_user=off";
	if ((cpu_feature_enabled(X86_FEATURE_SRSO) || cpu_feature_enabled(X86_FEATURE_SRSO_ALIAS)) &&
	    !boot_cpu_has(X86_FEATURE_IBPB_BRTYPE))
		return "IBPB does not stand in for safe RET; update the microcode";
	if (cpu_smt_possible() && !boot_cpu_has(X86_FEATURE_STIBP))
		return "the CPU has no STIBP; boot with nosmt=force";
	/* A thread's request for STIBP would then succeed, and do nothing. */
	if (cpu_smt_possible() && ignores_smt_siblings())
		return "STIBP is off; boot without no_cross_thread";
	return NULL;
}

static void barrier_here(void *unused)
{
	indirect_branch_prediction_barrier();
}

/* Before the process gets code in @ring. It lasts until exec, and a fork inherits it. */
int privbox_part_predictors(int ring, struct privbox_reason *reason)
{
	const char *obstacle = obstacle_to_parting();

	if (!needs_parting(ring))
		return 0;
	if (obstacle)
		return privbox_fail(reason, -EOPNOTSUPP,
				    "other processes could steer its branches: %s", obstacle);
	WRITE_ONCE(current->mm->context.privbox_apart, true);
	/* For the CPUs that have switched to this mm already. */
	on_each_cpu(barrier_here, NULL, true);
	return 0;
}

/* Before the thread first runs that code. It cannot fail once IBPB is in use. */
void privbox_part_thread(void)
{
	if (READ_ONCE(current->mm->context.privbox_apart))
		WARN_ON_ONCE(arch_prctl_spec_ctrl_set(current, PR_SPEC_INDIRECT_BRANCH,
						      PR_SPEC_FORCE_DISABLE));
}
