// SPDX-License-Identifier: GPL-2.0
/*
 * Hands system calls to a monitor in user space. It needs no privilege: it does
 * nothing to a thread that the thread could not do to itself.
 */
#include <linux/compat.h>
#include <linux/nospec.h>
#include <linux/privbox_delegate.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include <asm/pkru.h>
#include <asm/syscall.h>

static_assert(NR_syscalls <= PRIVBOX_DELEGATE_CALLS);

/* Returns whether the call was taken from the thread, and must not be made. */
bool privbox_delegate_call(struct pt_regs *regs)
{
	const struct privbox_delegate *delegate = current->thread.privbox_delegate;
	const struct privbox_delegate_record record = {
		.entered = 1, .ip = regs->ip, .sp = regs->sp,
	};
	const unsigned int index = syscall_get_nr(current, regs);

	if (!(read_pkru() & delegate->untrusted))
		return false;
	if (unlikely(in_ia32_syscall() || !user_64bit_mode(regs))) {
		force_sig_fault(SIGSYS, SYS_USER_DISPATCH, (void __user *)regs->ip);
		return true;
	}
	if (index < NR_syscalls && delegate->pass[array_index_nospec(index, NR_syscalls)])
		return false;

	write_pkru(delegate->pkru);
	if (unlikely(copy_to_user(delegate->record, &record, sizeof(record)))) {
		/* No handler may run: the thread holds the monitor's keys. */
		force_exit_sig(SIGSEGV);
		return true;
	}
	/* The number goes back to rax, where a signal must not take it for an error. */
	regs->ax = regs->orig_ax;
	regs->orig_ax = -1;
	regs->r11 = regs->flags;
	regs->flags &= ~(X86_EFLAGS_TF | X86_EFLAGS_DF | X86_EFLAGS_AC | X86_EFLAGS_NT);
	regs->ip = delegate->entry;
	/* With this, and flags equal to r11, the way out is SYSRET. */
	regs->cx = delegate->entry;
	regs->sp = (unsigned long)delegate->record;
	return true;
}

void privbox_delegate_drop(struct task_struct *task)
{
	kfree(task->thread.privbox_delegate);
	privbox_delegate_init(task);
}

long privbox_delegate_prctl(unsigned long uargs, unsigned long size, unsigned long reserved)
{
	struct privbox_delegate *delegate = current->thread.privbox_delegate;
	struct privbox_delegate_args args;
	unsigned int nr;
	int err;

	if (reserved || in_compat_syscall())
		return -EINVAL;
	if (!cpu_feature_enabled(X86_FEATURE_OSPKE))
		return -EOPNOTSUPP;
	if (delegate && (read_pkru() & delegate->untrusted))
		return -EPERM;
	if (!uargs && !size) {
		privbox_delegate_drop(current);
		return 0;
	}

	if (size < sizeof(args) || size > PAGE_SIZE)
		return -EINVAL;
	err = copy_struct_from_user(&args, sizeof(args), (void __user *)uargs, size);
	if (err)
		return err;
	if (!args.untrusted || (args.pkru & args.untrusted) || args.entry >= TASK_SIZE_MAX ||
	    args.record >= TASK_SIZE_MAX)
		return -EINVAL;
	if (!delegate)
		delegate = kmalloc(sizeof(*delegate), GFP_KERNEL_ACCOUNT);
	if (!delegate)
		return -ENOMEM;

	for (nr = 0; nr < PRIVBOX_DELEGATE_CALLS; nr++)
		delegate->pass[nr] = args.pass[nr / 64] & BIT_ULL(nr % 64);
	delegate->entry = args.entry;
	delegate->record = u64_to_user_ptr(args.record);
	delegate->untrusted = args.untrusted;
	delegate->pkru = args.pkru;
	current->thread.privbox_delegate = delegate;
	set_syscall_work(DELEGATE);
	return 0;
}
