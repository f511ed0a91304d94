// SPDX-License-Identifier: GPL-2.0
/* Where every box lies. */
#include <linux/init.h>
#include <linux/pgtable.h>

#include "box.h"

/* The last slot of the hole that only Xen PV uses. */
#define PRIVBOX_PGD_ENTRY (LDT_PGD_ENTRY - 1)

/* Public knowledge, and unrelated to the kernel's address. No code is there at boot. */
unsigned long privbox_base __ro_after_init = PRIVBOX_PGD_ENTRY << P4D_SHIFT;

static int __init privbox_choose_base(void)
{
	privbox_base = PRIVBOX_PGD_ENTRY << PGDIR_SHIFT;
	return 0;
}
arch_initcall(privbox_choose_base);
