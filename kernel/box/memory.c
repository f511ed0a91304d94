// SPDX-License-Identifier: GPL-2.0
/* A box's address space: a top-level slot of its own mm, as the LDT has. */
#include <linux/mm.h>
#include <linux/privbox.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include <asm/privbox.h>
#include <asm/tlb.h>

#include "box.h"

#define TABLE_SIZE (PRIVBOX_PRIVATE - PRIVBOX_TABLE)

static_assert(PRIVBOX_PAGE == PAGE_SIZE);
static_assert(PRIVBOX_SLOTS * sizeof(u64) <= TABLE_SIZE);

static unsigned long pfn_of(const void *memory)
{
	return is_vmalloc_addr(memory) ? vmalloc_to_pfn(memory) : PHYS_PFN(__pa_symbol(memory));
}

/* Maps all of @memory or none of it, where nothing was: there is no TLB entry to flush. */
int privbox_map(struct mm_struct *mm, u32 offset, const void *memory, u32 size, pgprot_t prot)
{
	unsigned long start = privbox_base + offset;
	spinlock_t *lock;	/* of a page table */
	pte_t *pte;
	u32 at;

	for (at = 0; at < size; at += PAGE_SIZE) {
		pte = get_locked_pte(mm, start + at, &lock);
		if (!pte)
			return -ENOMEM;
		pte_unmap_unlock(pte, lock);
	}

	/* Another process has other code at the same address. */
	pgprot_val(prot) &= ~_PAGE_GLOBAL;
	for (at = 0; at < size; at += PAGE_SIZE) {
		pte = get_locked_pte(mm, start + at, &lock);
		set_pte_at(mm, start + at, pte, pfn_pte(pfn_of(memory + at), prot));
		pte_unmap_unlock(pte, lock);
	}
	return 0;
}

struct privbox_loaded *privbox_get_image(struct privbox_loaded *loaded)
{
	if (loaded)
		refcount_inc(&loaded->users);
	return loaded;
}

/* No box may map an image that it does not hold, itself or through a later one. */
void privbox_put_image(struct privbox_loaded *loaded)
{
	while (loaded && refcount_dec_and_test(&loaded->users)) {
		struct privbox_loaded *before = loaded->before;

		vfree(loaded->code);
		kvfree(loaded);
		loaded = before;
		cond_resched();
	}
}

static struct privbox *new_box(void)
{
	struct privbox *box = kzalloc(sizeof(*box), GFP_KERNEL_ACCOUNT);

	if (!box)
		return NULL;
	box->end = PRIVBOX_CODE;
	xa_init_flags(&box->labels, XA_FLAGS_ACCOUNT);
	mutex_init(&box->load_lock);
	mutex_init(&box->threads_lock);
	INIT_LIST_HEAD(&box->threads);
	return box;
}

static void unmap_box(struct mm_struct *mm, struct privbox *box)
{
	struct mmu_gather tlb;

	/* As free_ldt_pgtables(). The flush comes before any page is freed. */
	tlb_gather_mmu_fullmm(&tlb, mm);
	free_pgd_range(&tlb, privbox_base, privbox_base + PRIVBOX_SIZE,
		       privbox_base, privbox_base + PGDIR_SIZE);
	tlb_finish_mmu(&tlb);
	vfree(box->table);
}

/* Maps the table and the doors of a box that is not open. Needs mm->context.lock. */
struct privbox *privbox_prepare(struct mm_struct *mm, unsigned long twin)
{
	struct privbox *box = mm->context.privbox ?: new_box();

	if (!box)
		return NULL;
	/* Pairs with privbox_of() and privbox_dup_mm(). */
	smp_store_release(&mm->context.privbox, box);
	box->twin = twin;
	box->table = __vmalloc(TABLE_SIZE, GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!box->table)
		return NULL;
	memset64(box->table, privbox_base + PRIVBOX_LEAVE, TABLE_SIZE / sizeof(u64));
	if (privbox_map(mm, PRIVBOX_TABLE, box->table, TABLE_SIZE, PAGE_KERNEL_RO) ||
	    privbox_map(mm, PRIVBOX_DOORS, privbox_doors, PAGE_SIZE, PAGE_KERNEL_ROX)) {
		unmap_box(mm, box);
		return NULL;
	}
	return box;
}

/*
 * Lets the child of a fork load its parent's code later. Without memory it
 * inherits none. This comes before the copy of user memory, so the child never
 * gets an image that its memory knows nothing of. If the fork fails from here
 * on, mmput() reaches privbox_exit_mm().
 */
void privbox_dup_mm(struct mm_struct *mm, struct mm_struct *parent)
{
	/* Pairs with the release in privbox_prepare(). */
	struct privbox *from = smp_load_acquire(&parent->context.privbox);
	struct privbox_loaded *newest;

	if (!from)
		return;
	/* Pairs with append(). The parent's box holds each of its images for life. */
	newest = privbox_of(parent) ? smp_load_acquire(&from->newest) : from->inherited;
	if (!newest)
		return;
	mm->context.privbox = new_box();
	if (mm->context.privbox)
		mm->context.privbox->inherited = privbox_get_image(newest);
}

/* Every thread has left: each held the mm until after privbox_exit_thread(). */
void privbox_exit_mm(struct mm_struct *mm)
{
	struct privbox *box = mm->context.privbox;

	if (!box)
		return;
	WARN_ON_ONCE(!list_empty(&box->threads));
	mm->context.privbox = NULL;
	if (box->is_open)
		unmap_box(mm, box);
	xa_destroy(&box->labels);
	privbox_put_image(box->newest);
	privbox_put_image(box->inherited);
	add_mm_counter(mm, MM_ANONPAGES, -(long)((box->end - PRIVBOX_CODE) / PAGE_SIZE));
	kfree(box);
}
