// SPDX-License-Identifier: GPL-2.0
/* Tells a caller why its box or vault was refused. */
#include <linux/sprintf.h>
#include <linux/uaccess.h>

#include "box.h"

int privbox_fail(struct privbox_reason *reason, int error, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(reason->text, sizeof(reason->text), format, arguments);
	va_end(arguments);
	return error;
}

int privbox_report(char __user *to, struct privbox_reason *reason, int error)
{
	if (error == -ENOMEM)
		privbox_fail(reason, error, "out of memory");
	else if (error == -EFAULT)
		privbox_fail(reason, error, "the image cannot be read");
	return copy_to_user(to, reason->text, sizeof(reason->text)) ? -EFAULT : error;
}

/* For any verdict but PRIVBOX_ACCEPTED. */
int privbox_refuse(struct privbox_verdict verdict, u32 *offset, struct privbox_reason *reason)
{
	static const int errors[] = {
		[PRIVBOX_MALFORMED] = -EINVAL,
		[PRIVBOX_TOO_BIG] = -E2BIG,
		[PRIVBOX_REJECTED] = -ENOEXEC,
		[PRIVBOX_INTERRUPTED] = -EINTR,
	};

	*offset = verdict.offset;
	return privbox_fail(reason, errors[verdict.outcome], "%s%s%s", verdict.subject,
			    *verdict.subject ? " " : "", verdict.reason);
}
