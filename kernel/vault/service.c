// SPDX-License-Identifier: GPL-2.0
/* What a vault may ask of the kernel. None of it passes through ring 3. */
#include <linux/delay.h>
#include <linux/file.h>
#include <linux/fs.h>
#include <linux/random.h>
#include <linux/slab.h>
#include <linux/timekeeping.h>
#include <linux/uio.h>

#include "vault.h"

/* Only files that read into kernel memory without a thought: no device, no socket. */
static long read_file(struct file *file, void *buffer, size_t size, loff_t position)
{
	const umode_t mode = file_inode(file)->i_mode;
	struct kvec vector = { buffer, size };
	struct iov_iter iter;
	long result;

	if (S_ISDIR(mode))
		return -EISDIR;
	if (!S_ISREG(mode) && !S_ISFIFO(mode))
		return -EINVAL;
	iov_iter_kvec(&iter, ITER_DEST, &vector, 1, size);
	if (position != -1)
		return file->f_mode & FMODE_PREAD ? vfs_iter_read(file, &iter, &position, 0) :
						    -ESPIPE;
	if (file->f_mode & FMODE_STREAM)
		return vfs_iter_read(file, &iter, NULL, 0);
	position = file->f_pos;
	result = vfs_iter_read(file, &iter, &position, 0);
	if (result >= 0)
		file->f_pos = position;
	return result;
}

static long fill_from_descriptor(void *buffer, size_t size, const struct pt_regs *regs)
{
	struct fd fd = fdget_pos(regs->si);
	long result;

	if (!fd_file(fd))
		return -EBADF;
	result = read_file(fd_file(fd), buffer, size, regs->r8);
	fdput_pos(fd);
	return result;
}

static long fill_at_random(void *buffer, size_t size, const struct pt_regs *regs)
{
	long result = get_random_bytes_wait(buffer, size);

	return result ?: size;
}

static long transfer(struct vault *vault, u32 to, size_t size, const struct pt_regs *regs,
		     long (*fill)(void *buffer, size_t size, const struct pt_regs *regs))
{
	void *buffer;
	long result;

	size = min_t(size_t, size, PRIVBOX_VAULT_MAX_TRANSFER);
	buffer = kvzalloc(size, VAULT_GFP);
	if (!buffer)
		return -ENOMEM;
	result = fill(buffer, size, regs);
	if (result > 0)
		result = vault_store(vault, to, buffer, result) ?: result;
	kvfree_sensitive(buffer, size);
	return result;
}

static long identify_cpu(struct vault *vault, u32 leaf, u32 subleaf, u32 to)
{
	u32 answer[4];

	cpuid_count(leaf, subleaf, &answer[0], &answer[1], &answer[2], &answer[3]);
	return vault_store(vault, to, answer, sizeof(answer));
}

static long seal(struct vault *vault)
{
	guard(mutex)(&vault->lock);
	WRITE_ONCE(vault->sealed, true);
	return 0;
}

/* @regs are the vault's, at its jump to PRIVBOX_VAULT_SERVICE. */
long vault_serve(struct vault *vault, const struct pt_regs *regs)
{
	switch (regs->di) {
	case PRIVBOX_VAULT_READ:
		if (READ_ONCE(vault->sealed))
			return -EPERM;
		return transfer(vault, regs->dx, regs->cx, regs, fill_from_descriptor);
	case PRIVBOX_VAULT_RANDOM:
		return transfer(vault, regs->si, regs->dx, regs, fill_at_random);
	case PRIVBOX_VAULT_TIME:
		return ktime_get_real_ns();
	case PRIVBOX_VAULT_CPUID:
		return identify_cpu(vault, regs->si, regs->dx, regs->cx);
	case PRIVBOX_VAULT_YIELD:
		/* A sleep lets the holder of a lock run, whatever its priority. */
		usleep_range(10, 50);
		return 0;
	case PRIVBOX_VAULT_SEAL:
		return seal(vault);
	default:
		return -ENOSYS;
	}
}
