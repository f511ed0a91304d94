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
	/* Pairs with the release in append(). */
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

static int seal(struct privbox_loaded *loaded, const void *code)
{
	loaded->code = __vmalloc(loaded->size, LOAD_GFP);
	if (!loaded->code)
		return -ENOMEM;
	memcpy(loaded->code, code, loaded->size);
	/*
	 * Seals the direct map's alias too. Its IPI is what serializes the other
	 * CPUs between our stores and their first fetch of this code.
	 */
	set_vm_flush_reset_perms(loaded->code);
	return set_memory_ro((unsigned long)loaded->code, loaded->size / PAGE_SIZE) ? -ENOMEM : 0;
}

/* Adds all of a sealed image, or none of it. Its @before must be the box's newest. */
static int append(struct privbox *box, struct privbox_loaded *loaded)
{
	u32 at;

	/* Entries that a failed load leaves beyond box->end are never read. */
	for (at = 0; at < loaded->size; at += PAGE_SIZE) {
		if (xa_is_err(xa_store(&box->labels, (box->end + at) / PAGE_SIZE,
				       loaded->labels + PRIVBOX_LABEL_BYTES(at), LOAD_GFP)))
			return -ENOMEM;
	}
	if (privbox_map(current->mm, box->end, loaded->code, loaded->size, PAGE_KERNEL_ROX))
		return -ENOMEM;

	/* For the OOM killer's score. */
	add_mm_counter(current->mm, MM_ANONPAGES, loaded->size / PAGE_SIZE);
	/* Pairs with privbox_dup_mm(). The box now holds the one before through this one. */
	smp_store_release(&box->newest, privbox_get_image(loaded));
	privbox_put_image(loaded->before);
	/* The code and its labels come first. Pairs with privbox_label(). */
	smp_store_release(&box->end, box->end + loaded->size);
	return 0;
}

/* Other threads may be dispatching: each slot holds an entry at every moment. */
static void set_slots(struct privbox *box, const struct privbox_image *image)
{
	const struct privbox_slot *slots = (const void *)(image + 1) + image->code_size;
	u32 i;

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
	int error = 0;

	loaded = kvzalloc(struct_size(loaded, labels, PRIVBOX_LABEL_BYTES(image->code_size)),
			  LOAD_GFP);
	if (!loaded)
		return -ENOMEM;
	refcount_set(&loaded->users, 1);
	loaded->before = privbox_get_image(box->newest);
	loaded->size = image->code_size;

	verdict = privbox_verify(image, args->size, &host, loaded->labels);
	if (verdict.outcome != PRIVBOX_ACCEPTED)
		error = privbox_refuse(verdict, &args->offset, reason);
	else if (loaded->size)
		error = seal(loaded, image + 1) ?: append(box, loaded);
	if (!error)
		set_slots(box, image);
	privbox_put_image(loaded);
	return error;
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

/*
 * A verdict depends only on an image and on those before it. So to append them
 * all in their order to an empty box is to load each again.
 */
static int add_inherited(struct privbox *box, const struct privbox_load_args *args,
			 struct privbox_reason *reason)
{
	struct privbox_loaded *loaded, **images;
	u32 count = 0, i = 0;
	int error = 0;

	if (args->image || args->size)
		return privbox_fail(reason, -EINVAL, "a load of inherited code takes no image");
	if (box->newest)
		return privbox_fail(reason, -EEXIST, "the box has code already");
	for (loaded = box->inherited; loaded; loaded = loaded->before)
		count++;
	images = kvmalloc_array(count, sizeof(*images), LOAD_GFP);
	if (!images)
		return -ENOMEM;
	for (loaded = box->inherited; loaded; loaded = loaded->before)
		images[i++] = loaded;
	while (i && !error) {
		error = append(box, images[--i]);
		cond_resched();
	}
	kvfree(images);
	return error ?: box->end;
}

int privbox_load(struct privbox *box, struct privbox_load_args *args,
		 struct privbox_reason *reason)
{
	int result;

	if (mutex_lock_killable(&box->load_lock))
		return -EINTR;
	if (args->flags & PRIVBOX_LOAD_INHERITED)
		result = add_inherited(box, args, reason);
	else
		result = copy_and_add(box, args, reason);
	mutex_unlock(&box->load_lock);
	return result;
}
