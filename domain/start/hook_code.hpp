// SPDX-License-Identifier: MIT
// Takes a hooked SYSCALL of the host's to on_host_call, and keeps the registers. It has no
// privilege.
#pragma once

#include "../../base/in_box.hpp"
#include "../core/assembly.hpp"

namespace privbox::monitor {

PRIVBOX_ASSEMBLY hook_code() {
  PRIVBOX_FIELD(Anchor, vector_mask);
  PRIVBOX_FIELD(CallPacket, number);
  PRIVBOX_ARGUMENT(rdi, 0);
  PRIVBOX_SET(CallPacket.size, sizeof(CallPacket));
  PRIVBOX_SET(Box.jump_mark, kBoxedJumpMark);
  PRIVBOX_SET(Pkru.no_host, no_access(0));
  PRIVBOX_SET(Result.let_through, kLetThrough);
  PRIVBOX_SET(Xmm.size, 16);
  PRIVBOX_SET(Xsave.header, Context::kHeader);
  PRIVBOX_SET(Xsave.size, Context::kVectorBytes);
  PRIVBOX_SET(Xsave.pkru, kPkruState);
  PRIVBOX_DEFINE_PLACE;
  asm(R"(
# Comes before a SYSCALL of the host, and clears rcx if that is still to be made. In a domain it is.
# A box runs all of this translated: it has no flags across a return, and no RDPKRU or FXSAVE.
PLACE host_hook
	.byte	0x0f, 0x1f, 0x84, Box.jump_mark		# jumps only in a box
	.long	1f - . - 4
	mov	%rax, %r11
	push	%rdx
	xor	%ecx, %ecx
	rdpkru
	pop	%rdx
	test	$Pkru.no_host, %al
	mov	%r11, %rax
	jz	1f
	ret
1:	push	%rbp
	mov	%rsp, %rbp
.irp name, r9, r8, r10, rdx, rsi, rdi, rax		# a CallPacket
	push	%\name
.endr
	mov	%rsp, %rdi
	sub	$16*Xmm.size, %rsp
	and	$-16, %rsp
.irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
	movaps	%xmm\index, Xmm.size*\index(%rsp)
.endr
	call	privbox_domain_on_host_call
	xor	%ecx, %ecx
	cmp	$Result.let_through, %rax
	setne	%cl
	cmove	CallPacket.number-CallPacket.size(%rbp), %rax
.irp index, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
	movaps	Xmm.size*\index(%rsp), %xmm\index
.endr
	lea	CallPacket.rdi-CallPacket.size(%rbp), %rsp
.irp name, rdi, rsi, rdx, r10, r8, r9, rbp
	pop	%\name
.endr
	ret

# The same for a SYSCALL in the middle of a function, where any vector register may be in use.
PLACE own_call_hook
	push	%rbp
	mov	%rsp, %rbp
	sub	$Xsave.size, %rsp
	and	$-64, %rsp
.irp index, 0, 1, 2, 3, 4, 5, 6, 7
	movq	$0, Xsave.header+8*\index(%rsp)
.endr
	mov	%rax, %r11
	mov	%rdx, %rcx
	mov	privbox_domain_anchor+Anchor.vector_mask(%rip), %eax
	xor	%edx, %edx
	xsave64	(%rsp)
	mov	%r11, %rax
	mov	%rcx, %rdx
	call	privbox_domain_host_hook
	push	%rcx
	mov	%rax, %r11
	mov	%rdx, %rcx
	mov	privbox_domain_anchor+Anchor.vector_mask(%rip), %eax
	xor	%edx, %edx
PLACE own_call_xrstor
	xrstor64 8(%rsp)
	test	$Xsave.pkru, %eax
	jz	1f
	ud2
PLACE own_call_checked
1:	mov	%r11, %rax
	mov	%rcx, %rdx
	pop	%rcx
	leave
	ret

.purgem PLACE
)");
}

}  // namespace privbox::monitor
