/* SPDX-License-Identifier: GPL-2.0 */
/* All that our files need to know of the differences between Linux 6.12 and 7.2. */
#ifndef _X86_PRIVBOX_COMPAT_H
#define _X86_PRIVBOX_COMPAT_H

#include <linux/version.h>

#if LINUX_VERSION_MAJOR == 6 && LINUX_VERSION_PATCHLEVEL == 12
#define PER_CPU_TOP_OF_STACK	PER_CPU_VAR(pcpu_hot + X86_top_of_stack)
#define PER_CPU_CURRENT_TASK	PER_CPU_VAR(pcpu_hot + X86_current_task)
#define ERASES_KERNEL_STACK	IS_ENABLED(CONFIG_GCC_PLUGIN_STACKLEAK)
#define HANDLES_BUS_LOCKS	IS_ENABLED(CONFIG_CPU_SUP_INTEL)

#define denies_write_exec()			test_bit(MMF_HAS_MDWE, &current->mm->flags)
#define ignores_smt_siblings()			false
#define do_syscall_entry_work(regs, nr, work)	syscall_trace_enter(regs, nr, work)
#define cpuid_base_hypervisor			hypervisor_cpuid_base
#define rseq_syscall_exit_to_user_mode()	do { } while (0)

#ifndef __ASSEMBLY__
#include <linux/stackleak.h>
#endif

#elif LINUX_VERSION_MAJOR == 7 && LINUX_VERSION_PATCHLEVEL == 2
#define PER_CPU_TOP_OF_STACK	PER_CPU_VAR(cpu_current_top_of_stack)
#define PER_CPU_CURRENT_TASK	PER_CPU_VAR(current_task)
#define ERASES_KERNEL_STACK	IS_ENABLED(CONFIG_KSTACK_ERASE)
#define HANDLES_BUS_LOCKS	IS_ENABLED(CONFIG_X86_BUS_LOCK_DETECT)

#define denies_write_exec()			mm_flags_test(MMF_HAS_MDWE, current->mm)
#define ignores_smt_siblings()			(smt_mitigations == SMT_MITIGATIONS_OFF)
#define do_syscall_entry_work(regs, nr, work)	syscall_trace_enter(regs, work)

#ifndef __ASSEMBLY__
#include <linux/kstack_erase.h>
#include <asm/cpuid/api.h>
#endif

#else
#error "Privbox's safety rests on facts about Linux that nobody has checked for this series"
#endif

#endif /* _X86_PRIVBOX_COMPAT_H */
