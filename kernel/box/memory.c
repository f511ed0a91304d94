// SPDX-License-Identifier: GPL-2.0
/* A box's address space: a top-level slot of its own mm, as the LDT has. */
#include <linux/mm.h>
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

void privbox_free_image(struct privbox_loaded *loaded)
{
	vfree(loaded->code);
	kvfree(loaded);
}

static void free_images(struct privbox *box)
{
	struct privbox_loaded *loaded, *next;

	list_for_each_entry_safe(loaded, next, &box->images, node) {
		privbox_free_image(loaded);
		cond_resched();
	}
	xa_destroy(&box->labels);
}

static void free_box(struct mm_struct *mm, struct privbox *box)
{
	struct mmu_gather tlb;

	/* As free_ldt_pgtables(). The flush comes before any page is freed. */
	tlb_gather_mmu_fullmm(&tlb, mm);
	free_pgd_range(&tlb, privbox_base, privbox_base + PRIVBOX_SIZE,
		       privbox_base, privbox_base + PGDIR_SIZE);
	tlb_finish_mmu(&tlb);

	free_images(box);
	add_mm_counter(mm, MM_ANONPAGES, -(long)((box->end - PRIVBOX_CODE) / PAGE_SIZE));
	vfree(box->table);
	kfree(box);
}

struct privbox *privbox_alloc(struct mm_struct *mm, unsigned long twin)
{
	struct privbox *box = kzalloc(sizeof(*box), GFP_KERNEL_ACCOUNT);

	if (!box)
		return NULL;
	box->twin = twin;
	box->end = PRIVBOX_CODE;
	xa_init_flags(&box->labels, XA_FLAGS_ACCOUNT);
	mutex_init(&box->load_lock);
	INIT_LIST_HEAD(&box->images);
	mutex_init(&box->threads_lock);
	INIT_LIST_HEAD(&box->threads);

	box->table = __vmalloc(TABLE_SIZE, GFP_KERNEL_ACCOUNT | __GFP_NOWARN);
	if (!box->table)
		goto fail;
	memset64(box->table, privbox_base + PRIVBOX_LEAVE, TABLE_SIZE / sizeof(u64));
	if (privbox_map(mm, PRIVBOX_TABLE, box->table, TABLE_SIZE, PAGE_KERNEL_RO) ||
	    privbox_map(mm, PRIVBOX_DOORS, privbox_doors, PAGE_SIZE, PAGE_KERNEL_ROX))
		goto fail;
	return box;

fail:
	free_box(mm, box);
	return NULL;
}

/* Every thread has left: each held the mm until after privbox_exit_thread(). */
void privbox_exit_mm(struct mm_struct *mm)
{
	struct privbox *box = mm->context.privbox;

	if (!box)
		return;
	WARN_ON_ONCE(!list_empty(&box->threads));
	mm->context.privbox = NULL;
	free_box(mm, box);
}
