// SPDX-License-Identifier: GPL-2.0 OR MIT
/*
 * The rules of docs/internals/sandbox.md. Code is a row of units, each an instruction or
 * a sequence. The first pass finds the labels. The second walks forward with
 * the set of safe registers, and checks each unit against it. No rule learns
 * anything from a conditional branch, which the CPU may take the wrong way.
 */
#ifndef PRIVBOX_VERIFY_C
#define PRIVBOX_VERIFY_C

#include "verify.h"
#include "decode.h"

#define PRIVBOX_BIT(n)		(1U << (n))
#define PRIVBOX_ALWAYS_SAFE	(PRIVBOX_BIT(PRIVBOX_R9) | PRIVBOX_BIT(PRIVBOX_R10))

#define PRIVBOX_OP_AND		0x23
#define PRIVBOX_OP_LEA		0x8d
#define PRIVBOX_OP_MOV_IMM	0xb8
#define PRIVBOX_OP_MOVZX	(PRIVBOX_MAP_0F * 256 + 0xb6)	/* and the next */
#define PRIVBOX_OP_BIT_IMM	(PRIVBOX_MAP_0F * 256 + 0xba)
#define PRIVBOX_OP_SHIFTX	((PRIVBOX_MAP_VEX + 1) * 256 + 0xf7)
#define PRIVBOX_OP_RORX		((PRIVBOX_MAP_VEX + 2) * 256 + 0xf0)

/* What tells apart the instructions that share one of those opcodes. */
#define PRIVBOX_BTR		PRIVBOX_T_REG(6)
#define PRIVBOX_SARX		PRIVBOX_T_PREFIX(2)
#define PRIVBOX_SHRX		PRIVBOX_T_PREFIX(3)

/* or rsp, ROOM */
PRIVBOX_LOCAL const __u8 privbox_landing[] = {
	0x48, 0x81, 0xcc, PRIVBOX_STACK_ROOM & 0xff, PRIVBOX_STACK_ROOM >> 8, 0x00, 0x00,
};

/* movzx ecx, r11w; lea r11, [rip + rel32]; then jmp [r11 + rcx*8] */
PRIVBOX_LOCAL const __u8 privbox_dispatch_head[] = { 0x41, 0x0f, 0xb7, 0xcb, 0x4c, 0x8d, 0x1d };
PRIVBOX_LOCAL const __u8 privbox_dispatch_jump[] = { 0x41, 0xff, 0x24, 0xcb };

#define PRIVBOX_DISPATCH_JUMP	11	/* where its last instruction starts */

PRIVBOX_LOCAL const char privbox_register_names[16][4] = {
	"rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi",
	"r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
};

enum privbox_shape {
	PRIVBOX_SHAPE_SINGLE,
	PRIVBOX_SHAPE_MASK,	/* insn is the lea */
	PRIVBOX_SHAPE_CLAMP,	/* insn is the shrx */
	PRIVBOX_SHAPE_LANDING,	/* no insn */
	PRIVBOX_SHAPE_DISPATCH,	/* no insn */
};

struct privbox_unit {
	enum privbox_shape shape;
	enum privbox_kind kind;
	__u32 length;
	struct privbox_insn insn;
};

struct privbox_walk {
	const struct privbox_host *host;
	const __u8 *code;
	__u8 *labels;
	__u32 size;
	__u32 at;		/* the current unit */
	__u32 safe;		/* a set of registers */
	__u32 narrow;		/* those that are below 2^32 */
	__u32 touched;		/* r10 is */
	struct privbox_verdict verdict;
};

PRIVBOX_LOCAL struct privbox_verdict privbox_say(enum privbox_outcome outcome, const char *reason)
{
	struct privbox_verdict verdict = { outcome, 0, reason, "" };

	return verdict;
}

/* The functions that take a walk return non-zero once it has a verdict. */
PRIVBOX_LOCAL int privbox_reject(struct privbox_walk *w, const char *reason)
{
	w->verdict = privbox_say(PRIVBOX_REJECTED, reason);
	w->verdict.offset = w->at;
	return 1;
}

PRIVBOX_LOCAL int privbox_blame(struct privbox_walk *w, __u32 number, const char *reason)
{
	privbox_reject(w, reason);
	w->verdict.subject = privbox_register_names[number];
	return 1;
}

/* Recognising units */

#define PRIVBOX_MATCHES(w, at, bytes) privbox_matches((w)->code, (w)->size, at, bytes, sizeof(bytes))

/* Whether @insn is @opcode with 64-bit operands. */
PRIVBOX_LOCAL int privbox_is_wide(const struct privbox_insn *insn, __u32 opcode)
{
	return insn->opcode == opcode && (insn->traits & PRIVBOX_T_W(1));
}

/* Whether @insn is "op R, R" with 64-bit operands. */
PRIVBOX_LOCAL int privbox_is_on_itself(const struct privbox_insn *insn, __u32 opcode)
{
	return privbox_is_wide(insn, opcode) && !insn->has_memory &&
	       insn->field[PRIVBOX_FIELD_REG] == insn->field[PRIVBOX_FIELD_RM];
}

PRIVBOX_LOCAL int privbox_is_doubling(const struct privbox_insn *insn)
{
	return privbox_is_wide(insn, PRIVBOX_OP_LEA) &&
	       insn->base == insn->index &&
	       insn->scale == 0 &&
	       insn->base != PRIVBOX_NO_REGISTER &&
	       !(insn->displacement & 1);
}

/* The last byte of the instruction that ends @length bytes into the current unit. */
PRIVBOX_LOCAL __u32 privbox_last_byte(const struct privbox_walk *w, __u32 length)
{
	return w->code[w->at + length - 1];
}

PRIVBOX_LOCAL int privbox_decode_at(const struct privbox_walk *w, __u32 length,
				    struct privbox_insn *insn)
{
	return privbox_decode(w->code + w->at + length, w->size - w->at - length, insn);
}

/* Extends @unit over the next instruction if the two are a mask. */
PRIVBOX_LOCAL void privbox_find_mask(const struct privbox_walk *w, struct privbox_unit *unit)
{
	struct privbox_insn next;

	if (privbox_is_doubling(&unit->insn) &&
	    privbox_decode_at(w, unit->length, &next) &&
	    privbox_is_on_itself(&next, PRIVBOX_OP_RORX) &&
	    next.field[PRIVBOX_FIELD_REG] == unit->insn.field[PRIVBOX_FIELD_REG] &&
	    privbox_last_byte(w, unit->length + next.length) == 1) {
		unit->shape = PRIVBOX_SHAPE_MASK;
		unit->length += next.length;
	}
}

/* Whether @insn shifts a 64-bit register by the register @count. */
PRIVBOX_LOCAL int privbox_is_shift(const struct privbox_insn *insn, __u64 direction, __u32 count)
{
	return privbox_is_wide(insn, PRIVBOX_OP_SHIFTX) && (insn->traits & direction) &&
	       !insn->has_memory && insn->field[PRIVBOX_FIELD_VVVV] == count;
}

/* Extends @unit over the next two if the three are mov T, 63; sarx T, X, T; shrx R, X, T. */
PRIVBOX_LOCAL void privbox_find_clamp(const struct privbox_walk *w, struct privbox_unit *unit)
{
	__u32 count = unit->insn.field[PRIVBOX_FIELD_RM];
	struct privbox_insn sign, shift;

	if ((unit->insn.opcode & ~7U) == PRIVBOX_OP_MOV_IMM &&
	    unit->insn.form->immediate == 4 &&
	    privbox_signed(w->code + w->at + unit->length - 4, 4) == 63 &&
	    !(PRIVBOX_BIT(count) & PRIVBOX_ALWAYS_SAFE) &&
	    privbox_decode_at(w, unit->length, &sign) &&
	    privbox_is_shift(&sign, PRIVBOX_SARX, count) &&
	    sign.field[PRIVBOX_FIELD_REG] == count &&
	    sign.field[PRIVBOX_FIELD_RM] != count &&
	    privbox_decode_at(w, unit->length + sign.length, &shift) &&
	    privbox_is_shift(&shift, PRIVBOX_SHRX, count) &&
	    shift.field[PRIVBOX_FIELD_RM] == sign.field[PRIVBOX_FIELD_RM]) {
		unit->shape = PRIVBOX_SHAPE_CLAMP;
		unit->insn = shift;
		unit->length += sign.length + shift.length;
	}
}

/* Only words the refusal of an instruction that did not decode. */
PRIVBOX_LOCAL const char *privbox_why_unlisted(const struct privbox_walk *w,
					       const struct privbox_insn *insn)
{
	__u64 indirect = PRIVBOX_T_REG(2) | PRIVBOX_T_REG(3) | PRIVBOX_T_REG(4) | PRIVBOX_T_REG(5);

	if (insn->form)
		return "the instruction runs past the end of the image";
	if (insn->opcode == 0xff && (insn->traits & indirect))
		return "an indirect branch is unchecked: only a dispatch may make one";
	if (insn->opcode == 0x64 || insn->opcode == 0x65)
		return "an fs or gs prefix would add a base to the checked address";
	if (insn->opcode == 0x67)
		return "an address-size prefix is not allowed";
	if ((insn->opcode & ~15U) == 0x50 || w->code[w->at] == 0xc9)
		return "only call, ret and a landing may use the hardware stack";
	return "the instruction is privileged or not on the allowlist";
}

PRIVBOX_LOCAL int privbox_read_unit(struct privbox_walk *w, struct privbox_unit *unit)
{
	if (PRIVBOX_MATCHES(w, w->at, privbox_landing)) {
		unit->shape = PRIVBOX_SHAPE_LANDING;
		unit->kind = PRIVBOX_KIND_PLAIN;
		unit->length = sizeof(privbox_landing);
		return 0;
	}
	if (PRIVBOX_MATCHES(w, w->at, privbox_dispatch_head) &&
	    PRIVBOX_MATCHES(w, w->at + PRIVBOX_DISPATCH_JUMP, privbox_dispatch_jump)) {
		unit->shape = PRIVBOX_SHAPE_DISPATCH;
		unit->kind = PRIVBOX_KIND_RET;	/* it neither falls through nor has a target */
		unit->length = PRIVBOX_DISPATCH_JUMP + sizeof(privbox_dispatch_jump);
		return 0;
	}
	unit->length = privbox_decode(w->code + w->at, w->size - w->at, &unit->insn);
	if (!unit->length)
		return privbox_reject(w, privbox_why_unlisted(w, &unit->insn));
	unit->shape = PRIVBOX_SHAPE_SINGLE;
	unit->kind = (enum privbox_kind)unit->insn.form->kind;
	privbox_find_mask(w, unit);
	privbox_find_clamp(w, unit);
	return 0;
}

/* Labels and branches */

/* The offset in the box that the @size bytes before @end point to, relative to @end. */
PRIVBOX_LOCAL __s64 privbox_relative(const struct privbox_walk *w, __u32 end, __u32 size)
{
	return (__s64)w->host->end + end + privbox_signed(w->code + end - size, size);
}

PRIVBOX_LOCAL __s64 privbox_target(const struct privbox_walk *w, const struct privbox_unit *unit)
{
	return privbox_relative(w, w->at + unit->length, unit->insn.form->immediate);
}

PRIVBOX_LOCAL int privbox_is_in_image(const struct privbox_walk *w, __s64 offset)
{
	return offset >= w->host->end && offset < (__s64)w->host->end + w->size;
}

PRIVBOX_LOCAL enum privbox_label privbox_label_in_box(const struct privbox_walk *w, __s64 offset)
{
	if (privbox_is_in_image(w, offset))
		return privbox_label_at(w->labels, (__u32)(offset - w->host->end));
	if (offset >= PRIVBOX_CODE && offset < w->host->end)
		return w->host->label(w->host->data, (__u32)offset);
	return PRIVBOX_LABEL_NONE;
}

/* Every label admits jumps, so the greater of two is the one to keep. */
PRIVBOX_LOCAL void privbox_mark(struct privbox_walk *w, __u32 at, enum privbox_label label)
{
	enum privbox_label old = privbox_label_at(w->labels, at);

	if (label > old)
		w->labels[at / 4] ^= (__u8)((old ^ label) << (at % 4 * 2));
}

PRIVBOX_LOCAL void privbox_mark_labels(struct privbox_walk *w, const struct privbox_unit *unit)
{
	if (unit->shape == PRIVBOX_SHAPE_LANDING) {
		privbox_mark(w, w->at, PRIVBOX_LABEL_CALL);
	} else if (unit->kind == PRIVBOX_KIND_ENTRY) {
		privbox_mark(w, w->at, PRIVBOX_LABEL_ENTRY);
	} else if (unit->kind == PRIVBOX_KIND_JCC || unit->kind == PRIVBOX_KIND_JMP) {
		__s64 target = privbox_target(w, unit);

		if (privbox_is_in_image(w, target))
			privbox_mark(w, (__u32)(target - w->host->end), PRIVBOX_LABEL_JUMP);
	}
}

PRIVBOX_LOCAL int privbox_check_interior(struct privbox_walk *w, const struct privbox_unit *unit)
{
	__u32 i;

	for (i = 1; i < unit->length; i++) {
		if (privbox_label_at(w->labels, w->at + i) == PRIVBOX_LABEL_NONE)
			continue;
		if (unit->shape == PRIVBOX_SHAPE_SINGLE)
			return privbox_reject(w, "a branch aims inside this instruction");
		return privbox_reject(w, "a branch aims inside this guard sequence");
	}
	return 0;
}

PRIVBOX_LOCAL int privbox_check_branch(struct privbox_walk *w, const struct privbox_unit *unit)
{
	__s64 target = privbox_target(w, unit);
	enum privbox_label label = privbox_label_in_box(w, target);

	if (unit->kind == PRIVBOX_KIND_CALL) {
		if (label != PRIVBOX_LABEL_CALL && target != PRIVBOX_GATE)
			return privbox_reject(w, "the call aims at neither a landing nor the gate");
	} else if (label == PRIVBOX_LABEL_NONE && target != PRIVBOX_LEAVE) {
		return privbox_reject(w, "the jump aims at no verified label");
	}
	return 0;
}

PRIVBOX_LOCAL int privbox_check_dispatch(struct privbox_walk *w)
{
	if (privbox_relative(w, w->at + PRIVBOX_DISPATCH_JUMP, 4) != PRIVBOX_TABLE)
		return privbox_reject(w, "the dispatch does not go through the table");
	return 0;
}

/* Data */

PRIVBOX_LOCAL int privbox_need_safe(struct privbox_walk *w, __u32 number)
{
	if (!(w->safe & PRIVBOX_BIT(number)))
		return privbox_blame(w, number, "is not masked or checked");
	return 0;
}

/* Whether @insn is "and R, [rip + d]", with a word of this image that lacks bit 63. */
PRIVBOX_LOCAL int privbox_is_trim(const struct privbox_walk *w, const struct privbox_insn *insn)
{
	__s64 word = (__s64)w->at + insn->length + insn->displacement;

	return privbox_is_wide(insn, PRIVBOX_OP_AND) && insn->base == PRIVBOX_RIP &&
	       word >= 0 && word + 8 <= w->size && !(w->code[word + 7] & 0x80);
}

PRIVBOX_LOCAL int privbox_check_memory(struct privbox_walk *w, const struct privbox_insn *insn)
{
	if (privbox_is_trim(w, insn))
		return 0;
	if (insn->base == PRIVBOX_RIP)
		return privbox_reject(w, "an address relative to rip would expose the box");
	if (insn->form->kind == PRIVBOX_KIND_ADDRESS)
		return 0;
	if (insn->index != PRIVBOX_NO_REGISTER && !(w->narrow & PRIVBOX_BIT(insn->index)))
		return privbox_blame(w, insn->index, "is an index that may exceed 32 bits");
	if (insn->base == PRIVBOX_NO_REGISTER) {
		if (insn->displacement < 0)
			return privbox_reject(w, "the absolute address is in the kernel's half");
		return 0;
	}
	if (insn->displacement < -PRIVBOX_REACH)
		return privbox_reject(w, "the displacement is below -512 KiB");
	return privbox_need_safe(w, insn->base);
}

PRIVBOX_LOCAL int privbox_check_string(struct privbox_walk *w, const struct privbox_insn *insn)
{
	if ((insn->form->implicit & PRIVBOX_BIT(PRIVBOX_RSI)) && privbox_need_safe(w, PRIVBOX_RSI))
		return 1;
	if ((insn->form->implicit & PRIVBOX_BIT(PRIVBOX_RDI)) && privbox_need_safe(w, PRIVBOX_RDI))
		return 1;
	return 0;
}

PRIVBOX_LOCAL int privbox_is_near_r10(const struct privbox_insn *insn)
{
	return insn->base == PRIVBOX_R10 &&
	       insn->index == PRIVBOX_NO_REGISTER &&
	       insn->displacement >= -PRIVBOX_REACH &&
	       insn->displacement <= PRIVBOX_REACH;
}

/* These fault on a bad address. A prefetch or a masked move need not. */
PRIVBOX_LOCAL int privbox_always_accesses(const struct privbox_insn *insn)
{
	return insn->opcode == 0x88 || insn->opcode == 0x89 || insn->opcode == 0x8b ||
	       insn->opcode == 0xc7 || insn->opcode == 0x39 || insn->opcode == 0x3b;
}

/* Whether @insn is a mov, movzx, lea or one of the eight ALU operations, on 32 bits. */
PRIVBOX_LOCAL int privbox_writes_narrowly(const struct privbox_insn *insn)
{
	__u32 opcode = insn->opcode;

	if (!(insn->traits & PRIVBOX_T_W(0)) || !(insn->traits & PRIVBOX_T_PREFIX(0)))
		return 0;
	return (opcode & ~0x3eU) == 1 || (opcode & ~2U) == 0x81 || (opcode & ~2U) == 0x89 ||
	       opcode == PRIVBOX_OP_LEA || (opcode & ~1U) == PRIVBOX_OP_MOVZX;
}

/* Whether what @unit writes is safe: it is a mask, clamp, check, trim, constant, copy or step. */
PRIVBOX_LOCAL int privbox_writes_safely(const struct privbox_walk *w,
					const struct privbox_unit *unit)
{
	const struct privbox_insn *insn = &unit->insn;

	if (unit->shape == PRIVBOX_SHAPE_MASK || unit->shape == PRIVBOX_SHAPE_CLAMP ||
	    privbox_is_trim(w, insn))
		return 1;
	if (!(insn->traits & PRIVBOX_T_W(1)))
		return 0;
	if (insn->opcode == PRIVBOX_OP_BIT_IMM)
		return (insn->traits & PRIVBOX_BTR) && privbox_last_byte(w, insn->length) == 63;
	if ((insn->opcode & ~7U) == PRIVBOX_OP_MOV_IMM)
		return !(privbox_last_byte(w, insn->length) & 0x80);
	if (insn->opcode == 0x89)	/* to memory, it writes no register */
		return !!(w->safe & PRIVBOX_BIT(insn->field[PRIVBOX_FIELD_REG]));
	if (insn->opcode == 0x8b && !insn->has_memory)
		return !!(w->safe & PRIVBOX_BIT(insn->field[PRIVBOX_FIELD_RM]));
	return insn->opcode == PRIVBOX_OP_LEA &&
	       insn->field[PRIVBOX_FIELD_REG] == PRIVBOX_R10 &&
	       privbox_is_near_r10(insn) &&
	       w->touched;
}

PRIVBOX_LOCAL int privbox_check_data(struct privbox_walk *w, const struct privbox_unit *unit)
{
	const struct privbox_insn *insn = &unit->insn;
	__u32 named = privbox_registers(insn, PRIVBOX_USE_NAMED) | PRIVBOX_BIT(insn->base);
	__u32 written = privbox_registers(insn, PRIVBOX_USE_WRITTEN);

	if (named & PRIVBOX_BIT(PRIVBOX_RSP))
		return privbox_blame(w, PRIVBOX_RSP, "is reserved for call, ret and landings");
	if (written & PRIVBOX_BIT(PRIVBOX_R9))
		return privbox_blame(w, PRIVBOX_R9, "must not be written");
	if (insn->has_memory && privbox_check_memory(w, insn))
		return 1;
	if (unit->kind == PRIVBOX_KIND_STRING && privbox_check_string(w, insn))
		return 1;

	if (unit->shape == PRIVBOX_SHAPE_CLAMP) {
		w->safe &= ~PRIVBOX_BIT(insn->field[PRIVBOX_FIELD_VVVV]);
		w->narrow &= ~PRIVBOX_BIT(insn->field[PRIVBOX_FIELD_VVVV]);
	}
	if (privbox_writes_narrowly(insn))
		w->narrow |= written;
	else
		w->narrow &= ~written;
	if (privbox_writes_safely(w, unit))
		w->safe |= written;
	else
		w->safe &= ~written;
	if (!(w->safe & PRIVBOX_BIT(PRIVBOX_R10)))
		return privbox_blame(w, PRIVBOX_R10,
				     "is written by no mask, constant, copy or step after a touch");

	if (privbox_is_near_r10(insn) && privbox_always_accesses(insn))
		w->touched = 1;
	if (written & PRIVBOX_BIT(PRIVBOX_R10))
		w->touched = 0;
	return 0;
}

/* The two passes */

PRIVBOX_LOCAL void privbox_forget(struct privbox_walk *w)
{
	w->safe = PRIVBOX_ALWAYS_SAFE;
	w->narrow = 0;
	w->touched = 0;
}

PRIVBOX_LOCAL int privbox_check_unit(struct privbox_walk *w, const struct privbox_unit *unit)
{
	if (privbox_label_at(w->labels, w->at) != PRIVBOX_LABEL_NONE)
		privbox_forget(w);
	if (privbox_check_interior(w, unit))
		return 1;
	if (w->at + unit->length == w->size && unit->kind != PRIVBOX_KIND_TRAP &&
	    unit->kind != PRIVBOX_KIND_JMP && unit->kind != PRIVBOX_KIND_RET)
		return privbox_reject(w, "control runs off the end of the image");

	if (unit->shape == PRIVBOX_SHAPE_LANDING)
		return 0;
	if (unit->shape == PRIVBOX_SHAPE_DISPATCH)
		return privbox_check_dispatch(w);
	if (unit->kind == PRIVBOX_KIND_CALL)
		privbox_forget(w);
	/*
	 * KVM can be set to skip the five bytes ud2; "kvm", and go on in the middle
	 * of what we read as an access through rsi. This makes us refuse that access.
	 */
	if (unit->kind == PRIVBOX_KIND_TRAP)
		privbox_forget(w);
	if (unit->kind >= PRIVBOX_KIND_JCC)
		return privbox_check_branch(w, unit);
	return privbox_check_data(w, unit);
}

PRIVBOX_LOCAL int privbox_pass(struct privbox_walk *w, int labels_known)
{
	struct privbox_unit unit;
	__u32 next_poll = 0;

	privbox_forget(w);
	for (w->at = 0; w->at < w->size; w->at += unit.length) {
		if (w->at >= next_poll) {
			next_poll += PRIVBOX_PAGE;
			if (w->host->interrupted && w->host->interrupted(w->host->data)) {
				w->verdict = privbox_say(PRIVBOX_INTERRUPTED, "interrupted");
				return 1;
			}
		}
		if (privbox_read_unit(w, &unit))
			return 1;
		if (!labels_known)
			privbox_mark_labels(w, &unit);
		else if (privbox_check_unit(w, &unit))
			return 1;
	}
	return 0;
}

/* Images */

PRIVBOX_LOCAL struct privbox_verdict privbox_check_slots(const struct privbox_walk *w, __u32 count)
{
	const struct privbox_slot *slots = (const struct privbox_slot *)(w->code + w->size);
	__u32 i;

	for (i = 0; i < count; i++) {
		if (slots[i].index >= PRIVBOX_SLOTS)
			return privbox_say(PRIVBOX_MALFORMED, "a slot's index is past the table");
		if (privbox_label_in_box(w, slots[i].entry) != PRIVBOX_LABEL_ENTRY)
			return privbox_say(PRIVBOX_MALFORMED, "a slot names no entry (endbr64)");
	}
	return privbox_say(PRIVBOX_ACCEPTED, PRIVBOX_NULL);
}

PRIVBOX_API struct privbox_verdict
privbox_check_header(const struct privbox_image *image, __u64 size, __u32 end)
{
	if (size < sizeof(*image))
		return privbox_say(PRIVBOX_MALFORMED, "the image is shorter than its header");
	if (image->magic != PRIVBOX_IMAGE_MAGIC)
		return privbox_say(PRIVBOX_MALFORMED, "not a Privbox image: wrong magic number");
	if (image->version != PRIVBOX_IMAGE_VERSION)
		return privbox_say(PRIVBOX_MALFORMED, "the image's version is not supported");
	if (image->flags & ~(__u32)PRIVBOX_IMAGE_RESET)
		return privbox_say(PRIVBOX_MALFORMED, "the image has unknown flags");
	if (image->code_size > PRIVBOX_IMAGE_MAX_CODE)
		return privbox_say(PRIVBOX_TOO_BIG, "the image has more than 16 MiB of code");
	if (image->slot_count > PRIVBOX_SLOTS)
		return privbox_say(PRIVBOX_TOO_BIG, "the image has more slots than the table");
	if (image->code_size % PRIVBOX_PAGE)
		return privbox_say(PRIVBOX_MALFORMED, "the code is not a whole number of pages");
	if (image->start != end)
		return privbox_say(PRIVBOX_MALFORMED, "the image does not start at the box's end");
	if ((__u64)end + image->code_size > PRIVBOX_SIZE)
		return privbox_say(PRIVBOX_TOO_BIG, "the box would grow past 256 MiB");
	if (size != sizeof(*image) + image->code_size +
		    image->slot_count * sizeof(struct privbox_slot))
		return privbox_say(PRIVBOX_MALFORMED, "the image's size does not match its header");
	return privbox_say(PRIVBOX_ACCEPTED, PRIVBOX_NULL);
}

PRIVBOX_API struct privbox_verdict
privbox_verify(const struct privbox_image *image, __u64 size,
	       const struct privbox_host *host, __u8 *labels)
{
	struct privbox_walk w;

	w.verdict = privbox_check_header(image, size, host->end);
	if (w.verdict.outcome != PRIVBOX_ACCEPTED)
		return w.verdict;
	w.host = host;
	w.code = (const __u8 *)(image + 1);
	w.labels = labels;
	w.size = image->code_size;
	if (privbox_pass(&w, 0) || privbox_pass(&w, 1))
		return w.verdict;
	return privbox_check_slots(&w, image->slot_count);
}

PRIVBOX_API unsigned int privbox_allowed_length(const __u8 *code, __u32 available)
{
	struct privbox_insn insn;

	if (!privbox_decode(code, available, &insn) || insn.form->kind >= PRIVBOX_KIND_RET)
		return 0;
	return insn.length;
}

#endif /* PRIVBOX_VERIFY_C */
