/* SPDX-License-Identifier: GPL-2.0 */
/* The delegate's hook in do_syscall_64(), the one entry whose calls may pass it by. */
#ifndef _X86_PRIVBOX_DOMAIN_ENTER_H
#define _X86_PRIVBOX_DOMAIN_ENTER_H

#include <linux/entry-common.h>

#ifdef CONFIG_PRIVBOX_DELEGATE
#include <asm/unistd.h>

#include "../compat.h"

static __always_inline bool privbox_delegate_passes(unsigned long work, unsigned int nr)
{
	if (work != SYSCALL_WORK_DELEGATE)
		return false;
	/* Or the compiler tests @nr first, for every thread that has a seccomp filter. */
	barrier();
	return nr < NR_syscalls && current->thread.privbox_delegate->pass[nr];
}

/* syscall_enter_from_user_mode(), with a short way for a call that the monitor does not want. */
static __always_inline int privbox_enter_from_user_mode(struct pt_regs *regs, int nr)
{
	unsigned long work;

	enter_from_user_mode(regs);

	instrumentation_begin();
	local_irq_enable();
	work = READ_ONCE(current_thread_info()->syscall_work);
	if ((work & SYSCALL_WORK_ENTER) && !privbox_delegate_passes(work, nr))
		nr = do_syscall_entry_work(regs, nr, work);
	instrumentation_end();

	return nr;
}
#else
#define privbox_enter_from_user_mode syscall_enter_from_user_mode
#endif

#endif /* _X86_PRIVBOX_DOMAIN_ENTER_H */
