// SPDX-License-Identifier: GPL-2.0
/* Adds an image to a box: copy, verify, seal, map, publish. */
#include <linux/mm.h>
#include <linux/sched/signal.h>
#include <linux/set_memory.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "box.h"

#define LOAD_GFP (GFP_KERNEL_ACCOUNT | __GFP_NOWARN)

/* Takes no lock, and any offset. */
enum privbox_label privbox_label(struct privbox *box, unsigned long offset)
{
	/* Pairs with the release in publish(). */
	if (offset < PRIVBOX_CODE || offset >= smp_load_acquire(&box->end))
		return PRIVBOX_LABEL_NONE;
	return privbox_label_at(xa_load(&box->labels, offset / PAGE_SIZE), offset % PAGE_SIZE);
}

static enum privbox_label earlier_label(void *box, u32 offset)
{
	return privbox_label(box, offset);
}

static int interrupted(void *box)
{
	cond_resched();
	return fatal_signal_pending(current);
}

/* All that can fail once an image is verified. Nothing can reach the code yet. */
static int install(struct privbox *box, const struct privbox_image *image,
		   struct privbox_loaded *loaded)
{
	u32 at;

	loaded->code = __vmalloc(image->code_size, LOAD_GFP);
	if (!loaded->code)
		return -ENOMEM;
	memcpy(loaded->code, image + 1, image->code_size);
	/*
	 * Seals the direct map's alias too. Its IPI is what serializes the other
	 * CPUs between our stores and their first fetch of this code.
	 */
	set_vm_flush_reset_perms(loaded->code);
	if (set_memory_ro((unsigned long)loaded->code, image->code_size / PAGE_SIZE))
		return -ENOMEM;

	/* Entries that a failed load leaves beyond box->end are never read. */
	for (at = 0; at < image->code_size; at += PAGE_SIZE) {
		if (xa_is_err(xa_store(&box->labels, (box->end + at) / PAGE_SIZE,
				       loaded->labels + PRIVBOX_LABEL_BYTES(at), LOAD_GFP)))
			return -ENOMEM;
	}
	return privbox_map(current->mm, box->end, loaded->code, image->code_size, PAGE_KERNEL_ROX);
}

/* Other threads may be dispatching: each slot holds an entry at every moment. */
static void publish(struct privbox *box, const struct privbox_image *image)
{
	const struct privbox_slot *slots = (const void *)(image + 1) + image->code_size;
	u32 i;

	/* The code and its labels come first. Pairs with privbox_label(). */
	smp_store_release(&box->end, box->end + image->code_size);
	if (image->flags & PRIVBOX_IMAGE_RESET) {
		for (i = 0; i < PRIVBOX_EMPTY_SLOT; i++)
			WRITE_ONCE(box->table[i], privbox_base + PRIVBOX_LEAVE);
	}
	for (i = 0; i < image->slot_count; i++)
		WRITE_ONCE(box->table[slots[i].index], privbox_base + slots[i].entry);
}

/* @image is the kernel's own copy. */
static int verify_and_add(struct privbox *box, const struct privbox_image *image,
			  struct privbox_load_args *args, struct privbox_reason *reason)
{
	const struct privbox_host host = {
		.end = box->end,
		.data = box,
		.label = earlier_label,
		.interrupted = interrupted,
	};
	struct privbox_verdict verdict;
	struct privbox_loaded *loaded;
	int error;

	loaded = kvzalloc(struct_size(loaded, labels, PRIVBOX_LABEL_BYTES(image->code_size)),
			  LOAD_GFP);
	if (!loaded)
		return -ENOMEM;

	verdict = privbox_verify(image, args->size, &host, loaded->labels);
	if (verdict.outcome != PRIVBOX_ACCEPTED)
		error = privbox_refuse(verdict, &args->offset, reason);
	else
		error = image->code_size ? install(box, image, loaded) : 0;
	if (error) {
		privbox_free_image(loaded);
		return error;
	}
	if (image->code_size)
		list_add(&loaded->node, &box->images);
	else
		privbox_free_image(loaded);
	/* For the OOM killer's score. */
	add_mm_counter(current->mm, MM_ANONPAGES, image->code_size / PAGE_SIZE);
	publish(box, image);
	return 0;
}

static int copy_and_add(struct privbox *box, struct privbox_load_args *args,
			struct privbox_reason *reason)
{
	const struct privbox_image __user *source = u64_to_user_ptr(args->image);
	struct privbox_image header = {}, *image;
	struct privbox_verdict verdict;
	int error = -EFAULT;

	if (copy_from_user(&header, source, min_t(u64, args->size, sizeof(header))))
		return -EFAULT;
	verdict = privbox_check_header(&header, args->size, box->end);
	if (verdict.outcome != PRIVBOX_ACCEPTED)
		return privbox_refuse(verdict, &args->offset, reason);

	image = kvmalloc(args->size, LOAD_GFP);
	if (!image)
		return -ENOMEM;
	/* The header sized the buffer, so it is not read twice. */
	*image = header;
	if (!copy_from_user(image + 1, source + 1, args->size - sizeof(header)))
		error = verify_and_add(box, image, args, reason);
	kvfree(image);
	return error;
}

int privbox_load(struct privbox *box, struct privbox_load_args *args,
		 struct privbox_reason *reason)
{
	int error;

	if (mutex_lock_killable(&box->load_lock))
		return -EINTR;
	error = copy_and_add(box, args, reason);
	mutex_unlock(&box->load_lock);
	return error;
}
