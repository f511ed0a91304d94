// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The rules of docs/internals/vault-sandbox.md. Code is a row of units, each an
 * instruction or a dispatch, and each safe whatever the registers hold. So all
 * that is left to check is that control arrives only at the start of a unit.
 */
#ifndef PRIVBOX_VAULT_VERIFY_C
#define PRIVBOX_VAULT_VERIFY_C

#include "vault_verify.h"
#include "decode.h"

#define VAULT_PREFIX_FS		0x64
#define VAULT_PREFIX_GS		0x65
#define VAULT_PREFIX_ADDR32	0x67
#define VAULT_LONGEST_INSN	15

/* mov r11d, r11d; not r11; jmp gs:[r11*8] */
PRIVBOX_LOCAL const __u8 privbox_vault_dispatch[] = {
	0x45, 0x89, 0xdb, 0x49, 0xf7, 0xd3, 0x65, 0x42, 0xff, 0x24, 0xdd, 0x00, 0x00, 0x00, 0x00,
};

PRIVBOX_LOCAL const __u8 privbox_vault_window[] = { VAULT_PREFIX_GS, VAULT_PREFIX_ADDR32 };
PRIVBOX_LOCAL const __u8 privbox_vault_endbr64[] = { 0xf3, 0x0f, 0x1e, 0xfa };
/* KVM can be set to skip ud2; "kvm", and would go on inside an instruction. */
PRIVBOX_LOCAL const __u8 privbox_vault_kvm_prefix[] = { 0x0f, 0x0b, 'k', 'v', 'm' };

struct privbox_vault_code {
	const __u8 *bytes;
	__u32 size;
	__u8 *starts;		/* of units */
};

struct privbox_vault_unit {
	__u32 length;
	__u32 falls_through;
	__u32 branch;		/* the size of a direct branch's displacement, or 0 */
};

PRIVBOX_LOCAL struct privbox_verdict privbox_vault_say(enum privbox_outcome outcome, __u32 offset,
						       const char *reason)
{
	struct privbox_verdict verdict = { outcome, offset, reason, "" };

	return verdict;
}

#define VAULT_MATCHES(code, at, wanted) \
	privbox_matches((code)->bytes, (code)->size, at, wanted, sizeof(wanted))

/* The functions that return a string return the rule that is broken, or NULL. */
PRIVBOX_LOCAL const char *privbox_vault_check_operand(const struct privbox_insn *insn, __u32 prefix)
{
	if (insn->base == PRIVBOX_RIP)
		return "an address is relative to rip";
	if (!insn->has_memory || insn->form->kind == PRIVBOX_KIND_ADDRESS)
		return prefix ? "a segment prefix is on an instruction that accesses no memory" :
				PRIVBOX_NULL;
	if (!prefix)
		return "a memory operand lacks the prefixes gs and addr32";
	if (prefix == VAULT_PREFIX_FS &&
	    (insn->base != PRIVBOX_NO_REGISTER || insn->index != PRIVBOX_NO_REGISTER))
		return "an operand relative to fs has a base or an index";
	return PRIVBOX_NULL;
}

PRIVBOX_LOCAL const char *privbox_vault_read_unit(const struct privbox_vault_code *code, __u32 at,
						  struct privbox_vault_unit *unit)
{
	struct privbox_insn insn;
	__u32 skip = 0;

	(void)privbox_registers;	/* no rule here asks which registers are written */
	unit->branch = 0;
	unit->falls_through = 0;
	if (VAULT_MATCHES(code, at, privbox_vault_dispatch)) {
		unit->length = sizeof(privbox_vault_dispatch);
		return PRIVBOX_NULL;
	}
	if (VAULT_MATCHES(code, at, privbox_vault_kvm_prefix))
		return "ud2 and the bytes after it are KVM's emulation prefix";

	if (VAULT_MATCHES(code, at, privbox_vault_window))
		skip = sizeof(privbox_vault_window);
	else if (code->bytes[at] == VAULT_PREFIX_FS)
		skip = 1;
	if (!privbox_decode(code->bytes + at + skip, code->size - at - skip, &insn))
		return insn.form ? "the instruction runs past the end of the code" :
				   "the instruction is privileged or not on the allowlist";
	unit->length = skip + insn.length;
	if (unit->length > VAULT_LONGEST_INSN)
		return "the instruction is longer than 15 bytes";

	switch (insn.form->kind) {
	case PRIVBOX_KIND_PLAIN:
	case PRIVBOX_KIND_ADDRESS:
	case PRIVBOX_KIND_ENTRY:
		unit->falls_through = 1;
		break;
	case PRIVBOX_KIND_JCC:
		unit->falls_through = 1;
		unit->branch = insn.form->immediate;
		break;
	case PRIVBOX_KIND_JMP:
		unit->branch = insn.form->immediate;
		break;
	case PRIVBOX_KIND_TRAP:
		break;
	default:
		return "call, ret and string instructions access memory outside the window";
	}
	return privbox_vault_check_operand(&insn, skip ? code->bytes[at] : 0);
}

PRIVBOX_LOCAL int privbox_vault_is_start(const struct privbox_vault_code *code, __s64 address)
{
	__s64 at = address - PRIVBOX_VAULT_CODE;

	return at >= 0 && at < code->size && (code->starts[at / 8] >> (at % 8) & 1);
}

/* For a direct branch that ends at @end with a displacement of @size bytes. */
PRIVBOX_LOCAL const char *privbox_vault_check_branch(const struct privbox_vault_code *code,
						     __u32 end, __u32 size)
{
	__s64 to = (__s64)PRIVBOX_VAULT_CODE + end + privbox_signed(code->bytes + end - size, size);

	if (to == PRIVBOX_VAULT_LEAVE || to == PRIVBOX_VAULT_COPY_IN ||
	    to == PRIVBOX_VAULT_COPY_OUT || to == PRIVBOX_VAULT_SERVICE ||
	    privbox_vault_is_start(code, to))
		return PRIVBOX_NULL;
	return "the jump aims at neither a door nor the start of an instruction or dispatch";
}

/* The first pass finds where units start, and the second checks the branches. */
PRIVBOX_LOCAL struct privbox_verdict privbox_vault_pass(const struct privbox_vault_code *code,
							int starts_known, int (*interrupted)(void))
{
	struct privbox_vault_unit unit;
	__u32 at, next_poll = 0;
	const char *broken;

	for (at = 0; at < code->size; at += unit.length) {
		if (at >= next_poll) {
			next_poll += PRIVBOX_VAULT_PAGE;
			if (interrupted && interrupted())
				return privbox_vault_say(PRIVBOX_INTERRUPTED, 0, "interrupted");
		}
		broken = privbox_vault_read_unit(code, at, &unit);
		if (!broken && unit.falls_through && at + unit.length == code->size)
			broken = "control runs off the end of the code";
		if (!broken && unit.branch && starts_known)
			broken = privbox_vault_check_branch(code, at + unit.length, unit.branch);
		if (broken)
			return privbox_vault_say(PRIVBOX_REJECTED, at, broken);
		code->starts[at / 8] |= (__u8)(1 << (at % 8));
	}
	return privbox_vault_say(PRIVBOX_ACCEPTED, 0, PRIVBOX_NULL);
}

PRIVBOX_LOCAL int privbox_vault_is_entry(const struct privbox_vault_code *code, __u32 address)
{
	return privbox_vault_is_start(code, address) &&
	       VAULT_MATCHES(code, address - PRIVBOX_VAULT_CODE, privbox_vault_endbr64);
}

PRIVBOX_LOCAL const char *privbox_vault_check_slots(const struct privbox_vault_code *code,
						    const struct privbox_vault_image *image)
{
	const __u32 *slots = privbox_vault_slots(image);
	__u32 i;

	for (i = 0; i < image->slot_count; i++) {
		if (!slots[i] && i < image->call_count)
			return "a privcall's slot is empty";
		if (slots[i] && !privbox_vault_is_entry(code, slots[i]))
			return "a slot names no entry (endbr64)";
	}
	return PRIVBOX_NULL;
}

PRIVBOX_LOCAL const char *privbox_vault_check_format(const struct privbox_vault_image *image,
						     __u64 size)
{
	if (size < sizeof(*image))
		return "the image is shorter than its header";
	if (image->magic != PRIVBOX_VAULT_MAGIC)
		return "not a vault image: wrong magic number";
	if (image->version != PRIVBOX_VAULT_IMAGE_VERSION)
		return "the image's version is not supported";
	if (image->flags || image->reserved)
		return "the image has unknown flags";
	if ((image->code_size | image->constant_size | image->data_size | image->zero_size) %
	    PRIVBOX_VAULT_PAGE)
		return "a size is not a whole number of pages";
	if (!image->code_size || !image->call_count)
		return "the image has no code or no privcall";
	if (image->call_count > image->slot_count)
		return "the image has more privcalls than slots";
	return PRIVBOX_NULL;
}

PRIVBOX_LOCAL const char *privbox_vault_check_limits(const struct privbox_vault_image *image)
{
	__u64 data = (__u64)image->constant_size + image->data_size;

	if (image->code_size > PRIVBOX_VAULT_MAX_CODE)
		return "the image has more than 64 MiB of code";
	if (data > PRIVBOX_VAULT_MAX_DATA)
		return "the image has more than 64 MiB of constants and data";
	if (PRIVBOX_VAULT_DATA + data + image->zero_size > PRIVBOX_VAULT_ROOMS)
		return "the image's zeros reach past 2 GiB";
	if (image->slot_count > PRIVBOX_VAULT_MAX_SLOTS)
		return "the image has more than 4,194,304 slots";
	return PRIVBOX_NULL;
}

PRIVBOX_API struct privbox_verdict
privbox_vault_check_header(const struct privbox_vault_image *image, __u64 size)
{
	const char *broken = privbox_vault_check_format(image, size);

	if (broken)
		return privbox_vault_say(PRIVBOX_MALFORMED, 0, broken);
	broken = privbox_vault_check_limits(image);
	if (broken)
		return privbox_vault_say(PRIVBOX_TOO_BIG, 0, broken);
	if (size != sizeof(*image) + image->code_size + image->constant_size + image->data_size +
		    image->slot_count * sizeof(__u32))
		return privbox_vault_say(PRIVBOX_MALFORMED, 0,
					 "the image's size does not match its header");
	return privbox_vault_say(PRIVBOX_ACCEPTED, 0, PRIVBOX_NULL);
}

PRIVBOX_API struct privbox_verdict
privbox_vault_verify(const struct privbox_vault_image *image, __u64 size, __u8 *starts,
		     int (*interrupted)(void))
{
	struct privbox_verdict verdict = privbox_vault_check_header(image, size);
	struct privbox_vault_code code;
	const char *broken;

	if (verdict.outcome != PRIVBOX_ACCEPTED)
		return verdict;
	code.bytes = (const __u8 *)(image + 1);
	code.size = image->code_size;
	code.starts = starts;
	verdict = privbox_vault_pass(&code, 0, interrupted);
	if (verdict.outcome == PRIVBOX_ACCEPTED)
		verdict = privbox_vault_pass(&code, 1, interrupted);
	if (verdict.outcome != PRIVBOX_ACCEPTED)
		return verdict;
	broken = privbox_vault_check_slots(&code, image);
	return broken ? privbox_vault_say(PRIVBOX_MALFORMED, 0, broken) : verdict;
}

#endif /* PRIVBOX_VAULT_VERIFY_C */
