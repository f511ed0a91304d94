/* SPDX-License-Identifier: GPL-2.0 OR MIT */
/*
 * Decodes the instructions of the allowlist, and no others. Segment and
 * address-size prefixes, a repeated prefix and a misplaced REX are all read as
 * opcodes, which have no form.
 */
#ifndef PRIVBOX_DECODE_H
#define PRIVBOX_DECODE_H

#include "forms.h"

enum privbox_register {
	PRIVBOX_RSP = 4,
	PRIVBOX_RSI = 6,
	PRIVBOX_RDI = 7,
	PRIVBOX_R9 = 9,
	PRIVBOX_R10 = 10,
	PRIVBOX_RIP = 16,
	PRIVBOX_NO_REGISTER,
};

struct privbox_insn {
	const struct privbox_form *form;
	__u64 traits;
	__u32 length;
	__u32 opcode;			/* 256 * map + the opcode byte */
	__u32 field[PRIVBOX_FIELDS];	/* register numbers, 0 to 15 */
	__u32 has_memory;
	__u32 base, index, scale;	/* scale is a shift count */
	__s32 displacement;		/* EVEX's 8 bits are not scaled */
};

/* Reads zeros past the end; the decoder compares at with size when done. */
struct privbox_reader {
	const __u8 *code;
	__u32 size;
	__u32 at;
};

PRIVBOX_LOCAL __u32 privbox_peek(const struct privbox_reader *in)
{
	return in->at < in->size ? in->code[in->at] : 0;
}

PRIVBOX_LOCAL __u32 privbox_take(struct privbox_reader *in)
{
	__u32 byte = privbox_peek(in);

	in->at++;
	return byte;
}

/* The little-endian signed number of 1 or 4 bytes at @p. */
PRIVBOX_LOCAL __s32 privbox_signed(const __u8 *p, __u32 size)
{
	if (size == 1)
		return (p[0] ^ 0x80) - 0x80;
	return (__s32)(p[0] | p[1] << 8 | p[2] << 16 | (__u32)p[3] << 24);
}

PRIVBOX_LOCAL __u64 privbox_trait_if(__u32 condition, __u64 trait)
{
	return condition ? trait : 0;
}

/* Each of the three readers below stops after the opcode, and returns REX's R, X and B. */
PRIVBOX_LOCAL __u32 privbox_read_legacy(struct privbox_reader *in, struct privbox_insn *insn)
{
	__u32 narrow = 0, repeat = 0, lock = 0, rex = 0, map = PRIVBOX_MAP_PLAIN;
	__u32 byte = privbox_take(in);

	for (;; byte = privbox_take(in)) {
		if (byte == 0x66 && !narrow)
			narrow = 1;
		else if ((byte == 0xf3 || byte == 0xf2) && !repeat)
			repeat = byte == 0xf3 ? 2 : 3;
		else if (byte == 0xf0 && !lock)
			lock = 1;
		else
			break;
	}
	if ((byte & 0xf0) == 0x40) {
		rex = byte;
		byte = privbox_take(in);
	}
	if (byte == 0x0f) {
		map = PRIVBOX_MAP_0F;
		byte = privbox_take(in);
		if (byte == 0x38 || byte == 0x3a) {
			map = byte == 0x38 ? PRIVBOX_MAP_0F38 : PRIVBOX_MAP_0F3A;
			byte = privbox_take(in);
		}
	}
	insn->opcode = map * 256 + byte;
	insn->traits = PRIVBOX_T_PREFIX(repeat ? repeat + 2 * narrow : narrow) |
		       PRIVBOX_T_W(rex >> 3 & 1) | PRIVBOX_T_L(0) |
		       privbox_trait_if(lock, PRIVBOX_T_LOCK) |
		       privbox_trait_if(rex, PRIVBOX_T_REX) |
		       privbox_trait_if(rex & 2, PRIVBOX_T_REX_X);
	return rex & 7;
}

/* No form permits this, so it marks an encoding as undefined. */
#define PRIVBOX_T_UNDEFINED	(1ULL << 63)

/* Takes the opcode, and what VEX and EVEX share: @map and the byte W vvvv . pp. */
PRIVBOX_LOCAL void privbox_read_vector(struct privbox_reader *in, struct privbox_insn *insn,
				       __u32 first_map, __u32 map, __u32 byte)
{
	__u32 vvvv = ~byte >> 3 & 15, opcode = privbox_take(in);

	insn->field[PRIVBOX_FIELD_VVVV] = vvvv;
	insn->traits = PRIVBOX_T_PREFIX(byte & 3) | PRIVBOX_T_W(byte >> 7) |
		       privbox_trait_if(vvvv & 7, PRIVBOX_T_VVVV) |
		       privbox_trait_if(vvvv & 8, PRIVBOX_T_VVVV_8);
	if (map >= 1 && map <= 3) {
		insn->opcode = (first_map + map - 1) * 256 + opcode;
	} else {
		insn->opcode = first_map * 256;
		insn->traits |= PRIVBOX_T_UNDEFINED;
	}
}

PRIVBOX_LOCAL __u32 privbox_read_vex(struct privbox_reader *in, struct privbox_insn *insn)
{
	__u32 escape = privbox_take(in), p0 = privbox_take(in), p1;

	if (escape == 0xc4) {
		p1 = privbox_take(in);
	} else {
		/* The short prefix implies map 0F, and no W, X or B. */
		p1 = p0 & 0x7f;
		p0 = (p0 & 0x80) | 0x61;
	}
	privbox_read_vector(in, insn, PRIVBOX_MAP_VEX, p0 & 0x1f, p1);
	insn->traits |= PRIVBOX_T_L(p1 >> 2 & 1);
	return ~p0 >> 5 & 7;
}

PRIVBOX_LOCAL __u32 privbox_read_evex(struct privbox_reader *in, struct privbox_insn *insn)
{
	__u32 p0, p1, p2, direct, rounding;

	in->at++;
	p0 = privbox_take(in);
	p1 = privbox_take(in);
	p2 = privbox_take(in);
	privbox_read_vector(in, insn, PRIVBOX_MAP_EVEX, p0 & 0x0f, p1);
	direct = privbox_peek(in) >= 0xc0;
	rounding = direct && (p2 & 0x10);
	insn->traits |= PRIVBOX_T_L(rounding ? 2 : p2 >> 5 & 3);
	insn->traits |= privbox_trait_if(!(p0 & 0x10), PRIVBOX_T_REG_16);
	insn->traits |= privbox_trait_if(direct && !(p0 & 0x40), PRIVBOX_T_RM_16);
	insn->traits |= privbox_trait_if(!(p2 & 8), PRIVBOX_T_VVVV_16);
	insn->traits |= privbox_trait_if(p2 & 7, PRIVBOX_T_MASK);
	insn->traits |= privbox_trait_if(p2 & 0x80, PRIVBOX_T_ZEROING);
	insn->traits |= privbox_trait_if(rounding, PRIVBOX_T_ROUNDING);
	insn->traits |= privbox_trait_if(!direct && (p2 & 0x10), PRIVBOX_T_BROADCAST);
	/* A fixed bit, to which APX gives a meaning; and zeroing without a mask. */
	insn->traits |= privbox_trait_if(!(p1 & 4), PRIVBOX_T_UNDEFINED);
	insn->traits |= privbox_trait_if((p2 & 0x87) == 0x80, PRIVBOX_T_UNDEFINED);
	return ~p0 >> 5 & 7;
}

/* Takes the SIB byte, if there is one, and returns the displacement's size. */
PRIVBOX_LOCAL __u32 privbox_read_address(struct privbox_reader *in, struct privbox_insn *insn,
					 __u32 modrm, __u32 rxb)
{
	__u32 mod = modrm >> 6, base = modrm & 7, has_sib = base == 4;

	insn->has_memory = 1;
	if (has_sib) {
		__u32 sib = privbox_take(in), index = (sib >> 3 & 7) | (rxb & 2) << 2;

		if (index != PRIVBOX_RSP)
			insn->index = index;
		insn->scale = sib >> 6;
		base = sib & 7;
	}
	if (mod == 0 && base == 5) {
		insn->base = has_sib ? PRIVBOX_NO_REGISTER : PRIVBOX_RIP;
		return 4;
	}
	insn->base = base | (rxb & 1) << 3;
	return mod == 2 ? 4 : mod;
}

PRIVBOX_LOCAL const struct privbox_form *privbox_find_form(__u32 opcode, __u64 traits)
{
	__u32 i;

	for (i = privbox_first_form[opcode]; i < privbox_first_form[opcode + 1]; i++)
		if (!(traits & ~privbox_forms[i].traits))
			return &privbox_forms[i];
	return PRIVBOX_NULL;
}

/*
 * Returns the length, or 0 if the instruction is not on the allowlist or needs
 * more than @size bytes. No form is longer than the CPU's limit of 15.
 */
PRIVBOX_LOCAL __u32 privbox_decode(const __u8 *code, __u32 size, struct privbox_insn *insn)
{
	struct privbox_reader in = { code, size, 0 };
	__u32 first = privbox_peek(&in), rxb, modrm, displacement = 0;

	insn->field[PRIVBOX_FIELD_VVVV] = 0;
	if (first == 0xc4 || first == 0xc5)
		rxb = privbox_read_vex(&in, insn);
	else if (first == 0x62)
		rxb = privbox_read_evex(&in, insn);
	else
		rxb = privbox_read_legacy(&in, insn);

	/* A form without ModRM permits whatever byte follows its opcode. */
	modrm = privbox_peek(&in);
	insn->traits |= PRIVBOX_T_DIRECT(modrm >= 0xc0) | PRIVBOX_T_REG(modrm >> 3 & 7) |
			PRIVBOX_T_RM(modrm & 7) | privbox_trait_if(rxb & 4, PRIVBOX_T_REG_8) |
			privbox_trait_if(rxb & 1, PRIVBOX_T_RM_8);
	insn->form = privbox_find_form(insn->opcode, insn->traits);
	if (!insn->form)
		return 0;

	insn->has_memory = 0;
	insn->base = PRIVBOX_NO_REGISTER;
	insn->index = PRIVBOX_NO_REGISTER;
	insn->scale = 0;
	if (insn->form->has_modrm) {
		in.at++;
		if (modrm < 0xc0)
			displacement = privbox_read_address(&in, insn, modrm, rxb);
	} else {
		modrm = insn->opcode & 7;
	}
	insn->field[PRIVBOX_FIELD_REG] = (modrm >> 3 & 7) | (rxb & 4) << 1;
	insn->field[PRIVBOX_FIELD_RM] = (modrm & 7) | (rxb & 1) << 3;

	insn->length = in.at + displacement + insn->form->immediate;
	if (insn->length > size)
		return 0;
	insn->displacement = displacement ? privbox_signed(code + in.at, displacement) : 0;
	return insn->length;
}

/* The set of general registers that the fields name with @use, one of PRIVBOX_USE_*. */
PRIVBOX_LOCAL __u32 privbox_registers(const struct privbox_insn *insn, __u32 use)
{
	__u32 set = insn->form->implicit, i;

	for (i = 0; i < PRIVBOX_FIELDS; i++) {
		__u32 uses = insn->form->uses[i], number = insn->field[i];

		if ((uses & PRIVBOX_USE_BYTE) && !(insn->traits & PRIVBOX_T_REX))
			number &= 3;
		if (uses & use)
			set |= 1U << number;
	}
	return set;
}

PRIVBOX_LOCAL int privbox_matches(const __u8 *code, __u32 size, __u32 at, const __u8 *bytes,
				  __u32 count)
{
	__u32 i;

	for (i = 0; i < count; i++)
		if (at + i >= size || code[at + i] != bytes[i])
			return 0;
	return 1;
}

#endif /* PRIVBOX_DECODE_H */
