/* SPDX-License-Identifier: GPL-2.0 */
/*
 * A vault is verified code in ring 2, with memory in a top-level slot of its own
 * mm. No VMA covers that, so no interface to a process's memory can name it.
 *
 *	-32 GiB		the table of slots, growing down from the window
 *	0		the window
 *	4 GiB		a guard, wider than fs reaches
 *
 * The slot below has the window's layout again, with a room's frame where its fs
 * points. Frames hold no secret, and stay mapped for ring 3 when all else is hidden.
 *
 * A file uses only those in the rows below its own:
 *
 *	control.c trap.c
 *	image.c service.c thread.c
 *	hide.c memory.c
 *	doors.S
 */
#ifndef _X86_PRIVBOX_VAULT_H
#define _X86_PRIVBOX_VAULT_H

#include <linux/privbox_vault.h>
#include <linux/refcount.h>
#include <linux/signal.h>
#include <linux/sizes.h>

#include <asm/fpu/types.h>

#include "../box.h"
#include "../verifier/vault_verify.h"
#include "layout.h"

#define VAULT_GFP	(GFP_KERNEL_ACCOUNT | __GFP_NOWARN)
#define VAULT_FRAMES	(-PGDIR_SIZE)

/* The read-only part of a vault, which a fork shares. */
struct vault_image {
	refcount_t users;
	struct privbox_vault_image header;
	u32 table_size;
	void *memory;			/* the table, the code and the constants */
};

/* The page at PRIVBOX_VAULT_FACTS. Ring 2 can only read it. */
struct vault_facts {
	struct privbox_vault_facts public;
	u64 unused;
	u64 window;
	u64 user_limit;
	u64 fs_to_frame;
	u64 call_count;
	u64 copy_flags[2];		/* during a copy, and after it */
	u16 forking, wiped;		/* either closes the gate */
	u16 verw_selector;		/* 0 unless the kernel clears CPU buffers */
	struct xregs_state clean_fpu;
};

/*
 * The top of the page that the call gate uses as its stack. It decides where
 * ring 2 returns to, so it lies beyond the reach of the vault's own code.
 */
struct vault_frame {
	u32 mxcsr, x87_control;		/* ring 3's, pushed by the gate's code */
	u64 gs, fs, r15, r14, r13, r12, bp, bx, flags;
	u64 ip, cs, sp, ss;		/* pushed by the CPU */
	u64 room_fs;			/* the stack starts below this */
	u32 room_stack, room;
	u32 busy;			/* in a privcall */
	u64 calls;			/* by the room's present thread */
};

#define VAULT_FS_TO_FRAME (VAULT_FRAMES + PAGE_SIZE - sizeof(struct vault_frame))

/* One to a room, for the life of the vault. Past @taken it is its thread's alone. */
struct vault_thread {
	struct vault *vault;
	struct vault_frame *frame;	/* the kernel's alias */
	bool taken;

	bool suspended;			/* the kernel was entered from ring 2: @saved is valid */
	u16 diverted_cs;		/* see vault_divert_return() */
	unsigned long trap_flag;	/* ring 3's, kept out of ring 2 */
	sigset_t held;			/* blocked until the privcall ends */
	struct pt_regs saved;
	u8 fpu[] __aligned(64);		/* while others may read the thread's */
};

/* One to an mm, and lives as long. */
struct vault {
	struct mm_struct *mm;
	struct vault_image *image;
	struct vault_facts *facts;

	struct mutex fork_lock;		/* held while facts->forking; taken before @lock */
	struct mutex lock;		/* for all below, and facts->wiped */
	struct xarray pages;		/* the writable ones, by page of the window */
	struct xarray rooms;		/* struct vault_thread */
	unsigned long page_count;
	u64 calls_of_dead_threads;
	bool sealed;			/* reads no more files; never cleared */
	u32 thread_count;
	u32 fault_vector, fault_offset, fault_error;
};

static inline struct vault *vault_of(struct mm_struct *mm)
{
	/* Pairs with the release in vault_publish(). */
	return smp_load_acquire(&mm->context.vault);
}

/* The slot below the box's. Public knowledge, and unrelated to the kernel's address. */
static __always_inline unsigned long vault_slot(void)
{
	return (LDT_PGD_ENTRY - 2) << PGDIR_SHIFT;
}

static __always_inline unsigned long vault_window(void)
{
	return vault_slot() + 2 * SZ_32G;
}

static inline unsigned long vault_frame_address(const struct vault_thread *thread)
{
	return thread->frame->room_fs + VAULT_FS_TO_FRAME;
}

/*
 * With Meltdown, ring 3 can read all that is mapped. So a hidden vault is only in
 * the kernel's page tables, which ring 2 then runs on. A privcall faults at its
 * first instruction and at its last, and the kernel switches tables each time.
 */
static __always_inline bool vault_is_hidden(void)
{
	return static_cpu_has_bug(X86_BUG_CPU_MELTDOWN);
}

/* Makes the far return to ring 3 fault, so that the kernel sees the privcall end. */
static __always_inline void vault_divert_return(struct vault_thread *thread)
{
	if (thread->diverted_cs)
		return;
	thread->diverted_cs = thread->frame->cs;
	thread->frame->cs = 0;
}

/* doors.S */
extern const char vault_doors[], vault_door_enter[], vault_door_enter_tcg[], vault_door_retry[],
		  vault_door_closed[], vault_door_unwind[], vault_door_return[],
		  vault_door_copying[], vault_door_copied[], vault_door_empty[];

/* Where ring 2 finds a label of doors.S. */
static inline unsigned long vault_door(const char *label)
{
	return vault_window() + PRIVBOX_VAULT_DOORS + (label - vault_doors);
}

/* image.c */
struct vault *vault_load(struct privbox_vault_create_args *args, struct privbox_reason *reason);

/* memory.c */
struct vault *vault_alloc(struct mm_struct *mm, struct vault_image *image);
void vault_publish(struct vault *vault);
void vault_free(struct vault *vault);
void vault_free_room(struct vault_thread *thread);
void vault_put_image(struct vault_image *image);
int vault_map_frame(struct vault_thread *thread);
int vault_populate(struct vault *vault, unsigned long offset);
int vault_store(struct vault *vault, unsigned long offset, const void *from, size_t size);
int vault_copy_memory(struct vault *child, struct vault *parent);
bool vault_wipe(struct vault *vault, u32 vector, u32 offset, u32 error);

/* thread.c */
int vault_attach(struct vault *vault);

/* service.c */
long vault_serve(struct vault *vault, const struct pt_regs *regs);

/* hide.c */
void vault_release_signals(struct vault_thread *thread);
void vault_bar_events(void);

/* trap.c, for hooks.S */
void vault_suspend(struct pt_regs *regs);
bool vault_resume(struct pt_regs *regs, struct vault_thread *thread);
void vault_exception(struct pt_regs *regs, unsigned int vector);

#endif /* _X86_PRIVBOX_VAULT_H */
