// SPDX-License-Identifier: GPL-2.0
/* A vault's mappings and pages. No page is on an LRU list, so none is ever swapped. */
#include <linux/highmem.h>
#include <linux/mm.h>
#include <linux/slab.h>
#include <linux/suspend.h>
#include <linux/vmalloc.h>

#include <asm/fpu/xcr.h>
#include <asm/tlb.h>

#include "vault.h"

#define ASSERT_FACT(name) static_assert(offsetof(struct vault_facts, name) == FACTS_##name)
ASSERT_FACT(window);
ASSERT_FACT(user_limit);
ASSERT_FACT(fs_to_frame);
ASSERT_FACT(call_count);
ASSERT_FACT(copy_flags);
ASSERT_FACT(verw_selector);
ASSERT_FACT(clean_fpu);
static_assert(offsetof(struct vault_facts, forking) == FACTS_closed);
static_assert(offsetof(struct vault_facts, clean_fpu.i387.mxcsr) == FACTS_clean_mxcsr);
static_assert(PRIVBOX_VAULT_PAGE == PAGE_SIZE);

/* -1 from the start of a hibernation to its end. */
static atomic_t live_vaults;

/* Only where nothing was, so there is no TLB entry to flush. */
static int map_page(struct vault *vault, long offset, unsigned long pfn, pgprot_t prot)
{
	const unsigned long address = vault_window() + offset;
	spinlock_t *lock;	/* of a page table */
	pte_t *pte = get_locked_pte(vault->mm, address, &lock);

	if (!pte)
		return -ENOMEM;
	__acquire(RCU);		/* as get_locked_pte() did, without telling sparse */
	/* Another process has another vault at the same address. */
	pgprot_val(prot) &= ~_PAGE_GLOBAL;
	set_pte_at(vault->mm, address, pte, pfn_pte(pfn, prot));
	pte_unmap_unlock(pte, lock);
	return 0;
}

static void unmap_page(struct vault *vault, long offset)
{
	const unsigned long address = vault_window() + offset;
	spinlock_t *lock;	/* of a page table, which is there already */
	pte_t *pte = get_locked_pte(vault->mm, address, &lock);

	pte_clear(vault->mm, address, pte);
	pte_unmap_unlock(pte, lock);
}

static int map_range(struct vault *vault, long offset, const void *memory, u32 size, pgprot_t prot)
{
	u32 at;

	for (at = 0; at < size; at += PAGE_SIZE) {
		if (map_page(vault, offset + at, vmalloc_to_pfn(memory + at), prot))
			return -ENOMEM;
		cond_resched();
	}
	return 0;
}

static int map_read_only_parts(struct vault *vault)
{
	const struct vault_image *image = vault->image;
	const void *code = image->memory + image->table_size;
	const u32 code_size = image->header.code_size;

	return map_page(vault, PRIVBOX_VAULT_FACTS, PHYS_PFN(__pa(vault->facts)), PAGE_KERNEL_RO) ?:
	       map_page(vault, PRIVBOX_VAULT_DOORS, PHYS_PFN(__pa_symbol(vault_doors)),
			PAGE_KERNEL_ROX) ?:
	       map_range(vault, -(long)image->table_size, image->memory, image->table_size,
			 PAGE_KERNEL_RO) ?:
	       map_range(vault, PRIVBOX_VAULT_CODE, code, code_size, PAGE_KERNEL_ROX) ?:
	       map_range(vault, PRIVBOX_VAULT_DATA, code + code_size, image->header.constant_size,
			 PAGE_KERNEL_RO);
}

/* A far call does not change CR3. */
static void map_slot_for_ring3(struct vault *vault, unsigned long address)
{
#ifdef CONFIG_MITIGATION_PAGE_TABLE_ISOLATION
	pgd_t *pgd = pgd_offset(vault->mm, address);

	if (boot_cpu_has(X86_FEATURE_PTI))
		set_pgd(kernel_to_user_pgdp(pgd), *pgd);
#endif
}

int vault_map_frame(struct vault_thread *thread)
{
	const unsigned long address = vault_frame_address(thread) & PAGE_MASK;
	int error = map_page(thread->vault, address - vault_window(),
			     PHYS_PFN(__pa(thread->frame)), PAGE_KERNEL);

	if (!error)
		map_slot_for_ring3(thread->vault, address);
	return error;
}

static bool is_writable(const struct privbox_vault_image *header, unsigned long offset)
{
	const unsigned long data = PRIVBOX_VAULT_DATA + header->constant_size;

	if (offset >= PRIVBOX_VAULT_ROOMS)
		return offset < SZ_4G &&
		       offset % PRIVBOX_VAULT_ROOM_SIZE >= PRIVBOX_VAULT_ROOM_GUARD;
	return offset >= data && offset < data + header->data_size + header->zero_size;
}

/* With the lock held: the writable page at any @offset, mapped and zero if it is new. */
static struct page *page_at(struct vault *vault, unsigned long offset)
{
	const unsigned long index = offset / PAGE_SIZE;
	struct page *page;

	if (vault->facts->wiped || !is_writable(&vault->image->header, offset))
		return ERR_PTR(-EFAULT);
	page = xa_load(&vault->pages, index);
	if (page)
		return page;
	page = alloc_page(VAULT_GFP | __GFP_ZERO);
	if (!page)
		return ERR_PTR(-ENOMEM);
	if (xa_insert(&vault->pages, index, page, VAULT_GFP) ||
	    map_page(vault, offset & PAGE_MASK, page_to_pfn(page), PAGE_KERNEL)) {
		xa_erase(&vault->pages, index);
		__free_page(page);
		return ERR_PTR(-ENOMEM);
	}
	vault->page_count++;
	/* So that the OOM killer knows whom to blame. */
	inc_mm_counter(vault->mm, MM_ANONPAGES);
	return page;
}

int vault_populate(struct vault *vault, unsigned long offset)
{
	guard(mutex)(&vault->lock);
	return PTR_ERR_OR_ZERO(page_at(vault, offset));
}

int vault_store(struct vault *vault, unsigned long offset, const void *from, size_t size)
{
	guard(mutex)(&vault->lock);
	while (size) {
		const size_t part = min(size, PAGE_SIZE - offset_in_page(offset));
		struct page *page = page_at(vault, offset);

		if (IS_ERR(page))
			return PTR_ERR(page);
		memcpy_to_page(page, offset_in_page(offset), from, part);
		offset += part;
		from += part;
		size -= part;
		cond_resched();
	}
	return 0;
}

/* Nothing else can reach @child yet. */
int vault_copy_memory(struct vault *child, struct vault *parent)
{
	struct page *from, *to;
	unsigned long index;

	guard(mutex)(&parent->lock);
	child->facts->public.generation = parent->facts->public.generation + 1;
	child->facts->wiped = parent->facts->wiped;
	child->sealed = parent->sealed;
	child->fault_vector = parent->fault_vector;
	child->fault_offset = parent->fault_offset;
	child->fault_error = parent->fault_error;
	xa_for_each(&parent->pages, index, from) {
		to = page_at(child, index * PAGE_SIZE);
		if (IS_ERR(to))
			return PTR_ERR(to);
		copy_highpage(to, from);
		cond_resched();
	}
	return 0;
}

/* Once no TLB has them: a thread that computed on with zeros could give its key away. */
static void free_writable_pages(struct vault *vault)
{
	unsigned long index;
	struct page *page;

	xa_for_each(&vault->pages, index, page) {
		clear_highpage(page);
		__free_page(page);
		cond_resched();
	}
	xa_destroy(&vault->pages);
	add_mm_counter(vault->mm, MM_ANONPAGES, -vault->page_count);
	vault->page_count = 0;
}

/* Returns false if the vault was wiped before. */
bool vault_wipe(struct vault *vault, u32 vector, u32 offset, u32 error)
{
	unsigned long index;
	struct page *page;

	guard(mutex)(&vault->lock);
	if (vault->facts->wiped)
		return false;
	WRITE_ONCE(vault->facts->wiped, 1);
	vault->fault_vector = vector;
	vault->fault_offset = offset;
	vault->fault_error = error;
	xa_for_each(&vault->pages, index, page) {
		unmap_page(vault, index * PAGE_SIZE);
		cond_resched();
	}
	flush_tlb_mm(vault->mm);
	free_writable_pages(vault);
	return true;
}

void vault_put_image(struct vault_image *image)
{
	if (!refcount_dec_and_test(&image->users))
		return;
	vfree(image->memory);
	kfree(image);
}

void vault_free_room(struct vault_thread *thread)
{
	free_page((unsigned long)thread->frame & PAGE_MASK);
	kfree_sensitive(thread);
}

/* Once nothing maps the frames. */
static void free_rooms(struct vault *vault)
{
	struct vault_thread *thread;
	unsigned long room;

	xa_for_each(&vault->rooms, room, thread)
		vault_free_room(thread);
	xa_destroy(&vault->rooms);
}

/* For a vault that was never published, or whose mm has no threads left. */
void vault_free(struct vault *vault)
{
	struct mmu_gather tlb;

	/* As free_ldt_pgtables(). The flush comes before any page is freed. */
	tlb_gather_mmu_fullmm(&tlb, vault->mm);
	free_pgd_range(&tlb, vault_slot() + VAULT_FRAMES, vault_window() + SZ_4G,
		       vault_slot() + VAULT_FRAMES, vault_slot() + PGDIR_SIZE);
	tlb_finish_mmu(&tlb);

	free_writable_pages(vault);
	free_rooms(vault);
	free_page((unsigned long)vault->facts);
	vault_put_image(vault->image);
	kfree(vault);
	atomic_dec(&live_vaults);
}

static void state_facts(struct vault_facts *facts, const struct vault_image *image)
{
	facts->public.generation = 1;
	facts->public.xcr0 = xgetbv(XCR_XFEATURE_ENABLED_MASK);
	facts->window = vault_window();
	facts->user_limit = TASK_SIZE_MAX;
	facts->fs_to_frame = VAULT_FS_TO_FRAME;
	facts->call_count = image->header.call_count;
	facts->copy_flags[0] = X86_EFLAGS_FIXED | X86_EFLAGS_AC;
	facts->copy_flags[1] = X86_EFLAGS_FIXED;
	if (cpu_feature_enabled(X86_FEATURE_CLEAR_CPU_BUF))
		facts->verw_selector = __USER_DS;
	/* Its header is zero, so XRSTOR resets all else. */
	facts->clean_fpu.i387.mxcsr = MXCSR_DEFAULT;
}

/* A vault with no writable page yet, in an mm that has none. Takes a reference to @image. */
struct vault *vault_alloc(struct mm_struct *mm, struct vault_image *image)
{
	struct vault *vault = kzalloc(sizeof(*vault), VAULT_GFP);

	if (!vault)
		return ERR_PTR(-ENOMEM);
	if (!atomic_inc_unless_negative(&live_vaults)) {
		kfree(vault);
		return ERR_PTR(-EBUSY);
	}
	refcount_inc(&image->users);
	vault->mm = mm;
	vault->image = image;
	mutex_init(&vault->fork_lock);
	mutex_init(&vault->lock);
	xa_init_flags(&vault->pages, XA_FLAGS_ACCOUNT);
	xa_init_flags(&vault->rooms, XA_FLAGS_ACCOUNT);
	vault->facts = (void *)get_zeroed_page(VAULT_GFP);
	if (!vault->facts || map_read_only_parts(vault)) {
		vault_free(vault);
		return ERR_PTR(-ENOMEM);
	}
	state_facts(vault->facts, image);
	return vault;
}

void vault_publish(struct vault *vault)
{
	if (!vault_is_hidden())
		map_slot_for_ring3(vault, vault_slot());
	/* Pairs with vault_of(). */
	smp_store_release(&vault->mm->context.vault, vault);
}

void vault_exit_mm(struct mm_struct *mm)
{
	struct vault *vault = mm->context.vault;

	mm->context.vault = NULL;
	if (vault)
		vault_free(vault);
}

/* Hibernation would write every vault to swap. secretmem refuses it likewise. */
static int vault_refuse_hibernation(struct notifier_block *block, unsigned long event, void *unused)
{
	if (event == PM_POST_HIBERNATION)
		atomic_cmpxchg(&live_vaults, -1, 0);
	if (event != PM_HIBERNATION_PREPARE || atomic_cmpxchg(&live_vaults, 0, -1) <= 0)
		return NOTIFY_DONE;
	pr_notice("privbox: cannot hibernate while a process has a vault\n");
	return notifier_from_errno(-EBUSY);
}

static int __init vault_watch_hibernation(void)
{
	pm_notifier(vault_refuse_hibernation, 0);
	return 0;
}
arch_initcall(vault_watch_hibernation);
