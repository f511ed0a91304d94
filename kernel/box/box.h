/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A box is verified code that a thread runs in ring 0 while the rest of the
 * kernel believes that the thread is in user mode, in the box's twin.
 *
 * A file uses only those in the rows below its own:
 *
 *	control.c proc.c
 *	run.c
 *	load.c thread.c
 *	memory.c
 *	entry.S
 *	gate.c
 *	permission.c predictors.c
 *	base.c reason.c
 *
 * The vault uses the last two rows, and only proc.c uses the vault.
 */
#ifndef _X86_PRIVBOX_BOX_H
#define _X86_PRIVBOX_BOX_H

#include <uapi/asm/privbox.h>

#include "compat.h"

/*
 * Each thread that invokes a box has one page, which no box can address:
 *
 *	0xff8	the floor: the address of PRIVBOX_EMPTY
 *	0x7f8	up to 256 return addresses; the box's rsp stays at or above this
 *		the frame of one interrupt, or struct privbox_gate_frame
 *	0x000	struct privbox_thread
 */
#define THREAD_twin_sp	0x00
#define THREAD_twin	0x08

#ifndef __ASSEMBLY__
#include <linux/list.h>
#include <linux/mm_types.h>
#include <linux/mutex.h>
#include <linux/refcount.h>
#include <linux/sched.h>
#include <linux/xarray.h>

#include <asm/debugreg.h>
#include <asm/prctl.h>
#include <asm/ptrace.h>

#include "verifier/verify.h"

struct privbox_tally {
	struct privbox_counts counts;	/* the ABI's */
	u64 full_calls;
};

/*
 * One to an mm. Its code only grows, and lives as long as the mm. Until it is
 * open it maps nothing, and only holds what a fork left it.
 */
struct privbox {
	bool is_open;
	struct privbox_loaded *inherited;	/* the parent's newest image */
	unsigned long twin;
	u32 end;			/* of the code; published last by a load */
	struct xarray labels;		/* from a page of code to its label map */
	u64 *table;			/* the writable alias */
	struct privbox_loaded *newest;

	struct mutex load_lock;		/* for all writes to the four above */

	struct mutex threads_lock;	/* for the two below */
	struct list_head threads;
	struct privbox_tally of_dead_threads;
};

/* An image that has been added to a box. Nothing in it changes but @users. */
struct privbox_loaded {
	refcount_t users;		/* boxes, and the images that follow it */
	struct privbox_loaded *before;	/* with those before it, what it was verified against */
	u32 size;
	void *code;
	u8 labels[];
};

/* What a gate call leaves on the box's stack. */
struct privbox_gate_frame {
	unsigned long bx, r10, r9, return_to_door, flags;
};

/* Only the thread itself writes this, the list node aside. */
struct privbox_thread {
	unsigned long twin_sp;
	unsigned long twin;
	u64 gate_calls;
	u64 full_calls;			/* those of them that went to do_syscall_64() */

	bool in_gate;			/* in a full call */
	bool inside;			/* has not been in ring 3 since the box */
	bool resumable;			/* @saved and the return stack are valid */
	bool evicted;			/* stays in the twin until the next invoke */
	unsigned long shown_ip;		/* where the twin's view differs from @saved */
	unsigned long shown_r11;
	struct pt_regs saved;

	u64 invokes;
	u64 side_exits;
	struct task_struct *task;
	struct list_head node;
};

/* Why a call failed, for its caller. */
struct privbox_reason {
	char text[PRIVBOX_REASON_SIZE];
};

static inline struct privbox *privbox_of(struct mm_struct *mm)
{
	/* Pairs with the release in privbox_prepare(). */
	struct privbox *box = smp_load_acquire(&mm->context.privbox);

	/* Pairs with the release in create(). */
	return box && smp_load_acquire(&box->is_open) ? box : NULL;
}

/* The twin moves rsp as no shadow stack would allow. */
static __always_inline bool privbox_has_shadow_stack(void)
{
#ifdef CONFIG_X86_USER_SHADOW_STACK
	return current->thread.features & ARCH_SHSTK_SHSTK;
#else
	return false;
#endif
}

extern int privbox_enabled;

#define PRIVBOX_RING3_FLAGS (_TIF_SINGLESTEP | _TIF_BLOCKSTEP | _TIF_NOTSC)

/* False while the thread needs something that only ring 3 honours. */
static __always_inline bool privbox_may_run(void)
{
	struct thread_info *info = current_thread_info();

	return !(info->flags & PRIVBOX_RING3_FLAGS) &&
	       !(info->syscall_work & SYSCALL_WORK_SYSCALL_USER_DISPATCH) &&
	       !hw_breakpoint_active() && !privbox_has_shadow_stack() &&
	       READ_ONCE(privbox_enabled);
}

static __always_inline void privbox_erase_stack(void)
{
#if ERASES_KERNEL_STACK
	stackleak_erase_on_task_stack();
#endif
}

/* base.c */
extern unsigned long privbox_base;

/* reason.c */
__printf(3, 4) int privbox_fail(struct privbox_reason *reason, int error, const char *format, ...);
int privbox_refuse(struct privbox_verdict verdict, u32 *offset, struct privbox_reason *reason);
int privbox_report(char __user *to, struct privbox_reason *reason, int error);

/* permission.c */
int privbox_check_policy(struct privbox_reason *reason);
int privbox_check_exposure(struct privbox_reason *reason);
int privbox_check_grant(struct privbox_reason *reason);
void privbox_keep_grant(void);

/* memory.c */
struct privbox *privbox_prepare(struct mm_struct *mm, unsigned long twin);
int privbox_map(struct mm_struct *mm, u32 offset, const void *memory, u32 size, pgprot_t prot);
struct privbox_loaded *privbox_get_image(struct privbox_loaded *loaded);
void privbox_put_image(struct privbox_loaded *loaded);

/* load.c */
int privbox_load(struct privbox *box, struct privbox_load_args *args,
		 struct privbox_reason *reason);
enum privbox_label privbox_label(struct privbox *box, unsigned long offset);

/* predictors.c */
int privbox_part_predictors(int ring, struct privbox_reason *reason);
void privbox_part_thread(void);

/* thread.c */
struct privbox_thread *privbox_new_thread(struct privbox *box);
struct privbox_tally privbox_count(struct privbox *box, struct task_struct *only);

/* run.c, for control.c and the assembly */
long privbox_invoke(unsigned long entry);
struct pt_regs *privbox_sync_regs(struct pt_regs *frame);
struct pt_regs *privbox_resume(const struct pt_regs *regs, struct privbox_thread *thread);

/* gate.c, for proc.c and the assembly */
bool privbox_has_quick_io(struct task_struct *task);
DECLARE_PER_CPU(int, privbox_call_progress);
long privbox_quick_call(struct pt_regs *regs);
bool privbox_full_call(struct pt_regs *regs, struct privbox_gate_frame *frame);

/* entry.S */
extern const char privbox_doors[], privbox_door_returned[];

/* vault/thread.c, for proc.c */
struct vault_counts {
	bool exists, wiped, sealed;
	u64 calls;
	u64 bytes;			/* of writable memory */
};

struct vault_counts vault_count(struct mm_struct *mm, struct task_struct *only);
#endif /* __ASSEMBLY__ */

#endif /* _X86_PRIVBOX_BOX_H */
