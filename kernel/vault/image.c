// SPDX-License-Identifier: GPL-2.0
/* From an image in user memory to a vault: copy, verify, seal, map. */
#include <linux/mm.h>
#include <linux/sched/signal.h>
#include <linux/set_memory.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "vault.h"

static int interrupted(void)
{
	cond_resched();
	return fatal_signal_pending(current);
}

static int judge(struct privbox_verdict verdict, struct privbox_vault_create_args *args,
		 struct privbox_reason *reason)
{
	if (verdict.outcome == PRIVBOX_ACCEPTED)
		return 0;
	return privbox_refuse(verdict, &args->offset, reason);
}

static int verify(const struct privbox_vault_image *copy, struct privbox_vault_create_args *args,
		  struct privbox_reason *reason)
{
	u8 *starts __free(kvfree) = kvzalloc(PRIVBOX_VAULT_MAP_BYTES(copy->code_size), VAULT_GFP);

	if (!starts)
		return -ENOMEM;
	return judge(privbox_vault_verify(copy, args->size, starts, interrupted), args, reason);
}

/* Slot N is word N + 1 below the window. */
static void fill_table(u64 *table, u32 words, const struct privbox_vault_image *copy)
{
	const u32 *slots = privbox_vault_slots(copy);
	u32 i;

	memset64(table, vault_door(vault_door_empty), words);
	for (i = 0; i < copy->slot_count; i++) {
		if (slots[i])
			table[words - 1 - i] = vault_window() + slots[i];
	}
}

static struct vault_image *seal(const struct privbox_vault_image *copy)
{
	struct vault_image *image = kzalloc(sizeof(*image), VAULT_GFP);
	const u32 body = copy->code_size + copy->constant_size;

	if (!image)
		return NULL;
	refcount_set(&image->users, 1);
	image->header = *copy;
	image->table_size = PAGE_ALIGN(copy->slot_count * sizeof(u64));
	image->memory = __vmalloc(image->table_size + body, VAULT_GFP);
	if (!image->memory)
		goto fail;
	fill_table(image->memory, image->table_size / sizeof(u64), copy);
	memcpy(image->memory + image->table_size, copy + 1, body);
	/* As for a box: seals the direct map's alias too, and serializes the other CPUs. */
	set_vm_flush_reset_perms(image->memory);
	if (!set_memory_ro((unsigned long)image->memory, (image->table_size + body) / PAGE_SIZE))
		return image;
fail:
	vault_put_image(image);
	return NULL;
}

static struct vault *build(const struct privbox_vault_image *copy)
{
	const void *data = (const void *)(copy + 1) + copy->code_size + copy->constant_size;
	struct vault_image *image = seal(copy);
	struct vault *vault;

	if (!image)
		return ERR_PTR(-ENOMEM);
	vault = vault_alloc(current->mm, image);
	vault_put_image(image);
	if (!IS_ERR(vault) &&
	    vault_store(vault, PRIVBOX_VAULT_DATA + copy->constant_size, data, copy->data_size)) {
		vault_free(vault);
		return ERR_PTR(-ENOMEM);
	}
	return vault;
}

/* Returns a vault of the current mm that nothing can enter yet. */
struct vault *vault_load(struct privbox_vault_create_args *args, struct privbox_reason *reason)
{
	const struct privbox_vault_image __user *source = u64_to_user_ptr(args->image);
	struct privbox_vault_image header = {}, *copy;
	struct vault *vault;
	int error;

	if (copy_from_user(&header, source, min_t(u64, args->size, sizeof(header))))
		return ERR_PTR(-EFAULT);
	error = judge(privbox_vault_check_header(&header, args->size), args, reason);
	if (error)
		return ERR_PTR(error);

	copy = kvmalloc(args->size, VAULT_GFP);
	if (!copy)
		return ERR_PTR(-ENOMEM);
	/* The header sized the buffer, so it is not read twice. */
	*copy = header;
	if (copy_from_user(copy + 1, source + 1, args->size - sizeof(header)))
		error = -EFAULT;
	else
		error = verify(copy, args, reason);
	vault = error ? ERR_PTR(error) : build(copy);
	if (vault == ERR_PTR(-EBUSY))
		privbox_fail(reason, -EBUSY, "the machine is hibernating");
	kvfree_sensitive(copy, args->size);
	return vault;
}
