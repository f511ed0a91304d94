// SPDX-License-Identifier: MIT
// The gates: every WRPKRU in the process.
//
//                      gate                       raises the keys itself
//   +-----------+      delegate_entry             the kernel has raised them   +-------------+
//   | a domain, | ---- signal_entry ------------- wants the secret ----------> | the monitor |
//   | the host  |                                                              | PKRU is 0   |
//   |           | <--- leave -------------------- lowers them to the View ---- | kInMonitor  |
//   | kOutside  |                                                              +-------------+
//   +-----------+      +-----------------------------+   borrow_call, borrow_copy   |   ^
//                      | one SYSCALL or one copy,    | <----------------------------+   |
//                      | with the View's: kBorrowing | ------------- give_back ---------+
//                      +-----------------------------+
//
// A domain can jump to any of them with any registers. So each WRPKRU is in one of three macros,
// and is followed, before any store or any other load, by that macro's check:
//
//   LOWER        The thread's View holds the new value. Only the monitor writes that.
//   RAISE        The new value is 0, and the code goes on in the monitor on the thread's own stack.
//   WITH_SECRET  A register holds the secret, which lies under key 0.
//
// Each XRSTOR, here and in start/hook_code.hpp, is followed by a check that its mask left PKRU out.
//
// A thread's number is the limit of a segment in its own GDT entries. LSL reads it, and only a
// system call changes it. The fs and gs bases are the domain's to set, and mean nothing here.
#pragma once

#include <bit>

#include "assembly.hpp"

namespace privbox::monitor {

static_assert(Event::gate == Event{0} && Op::finish == Op{0}, "The gates make these with XOR.");

// What it calls is in start/entries.hpp.
PRIVBOX_ASSEMBLY gate_code() {
  PRIVBOX_FIELD(Anchor, arena);
  PRIVBOX_FIELD(Anchor, views);
  PRIVBOX_FIELD(Anchor, vector_mask);
  PRIVBOX_FIELD(Passage, phase);
  PRIVBOX_FIELD(Passage, entry_ip);
  PRIVBOX_FIELD(Passage, entry_sp);
  PRIVBOX_FIELD(Passage, context);
  PRIVBOX_FIELD(Passage, monitor_sp);
  PRIVBOX_FIELD(Passage, view);
  PRIVBOX_FIELD(Passage, pending);
  PRIVBOX_FIELD(Passage, borrow_sp);
  PRIVBOX_FIELD(Passage, scratch);
  PRIVBOX_FIELD(View, rights);
  PRIVBOX_FIELD(View, selector);
  PRIVBOX_FIELD(Tail, rsp);
  PRIVBOX_FIELD(Tail, rip);
  PRIVBOX_FIELD(Tail, through_stack);
  PRIVBOX_FIELD(Context, fs);
  PRIVBOX_FIELD(Context, gs);
  PRIVBOX_FIELD(Context, vectors);
  PRIVBOX_SAVED(r8, REG_R8);
  PRIVBOX_SAVED(r9, REG_R9);
  PRIVBOX_SAVED(r10, REG_R10);
  PRIVBOX_SAVED(r11, REG_R11);
  PRIVBOX_SAVED(r12, REG_R12);
  PRIVBOX_SAVED(r13, REG_R13);
  PRIVBOX_SAVED(r14, REG_R14);
  PRIVBOX_SAVED(r15, REG_R15);
  PRIVBOX_SAVED(rdi, REG_RDI);
  PRIVBOX_SAVED(rsi, REG_RSI);
  PRIVBOX_SAVED(rbp, REG_RBP);
  PRIVBOX_SAVED(rbx, REG_RBX);
  PRIVBOX_SAVED(rdx, REG_RDX);
  PRIVBOX_SAVED(rax, REG_RAX);
  PRIVBOX_SAVED(rcx, REG_RCX);
  PRIVBOX_SAVED(rsp, REG_RSP);
  PRIVBOX_SAVED(rip, REG_RIP);
  PRIVBOX_SAVED(flags, REG_EFL);
  PRIVBOX_FIELD(CallPacket, number);
  PRIVBOX_ARGUMENT(rdi, 0);
  PRIVBOX_ARGUMENT(rsi, 1);
  PRIVBOX_ARGUMENT(rdx, 2);
  PRIVBOX_ARGUMENT(r10, 3);
  PRIVBOX_ARGUMENT(r8, 4);
  PRIVBOX_ARGUMENT(r9, 5);
  PRIVBOX_SET(View.shift, std::countr_zero(sizeof(View)));
  PRIVBOX_SET(Arena.shift, std::countr_zero(kArenaSize));
  PRIVBOX_SET(Slot.shift, std::countr_zero(kSlotSize));
  PRIVBOX_SET(Slot.size, kSlotSize);
  PRIVBOX_SET(Slot.fs, kSlotFs);
  PRIVBOX_SET(Phase.outside, kOutside);
  PRIVBOX_SET(Phase.in_monitor, kInMonitor);
  PRIVBOX_SET(Phase.borrowing, kBorrowing);
  PRIVBOX_SET(Event.system_call, Event::system_call);
  PRIVBOX_SET(Event.signal, Event::signal);
  PRIVBOX_SET(Calls.allow, kAllowCalls);
  PRIVBOX_SET(Result.restart, kRestart);
  PRIVBOX_SET(Segment.identity, kIdentityEntry * 8 + 3);
  PRIVBOX_SET(Flags.plain, kPlainFlags);
  PRIVBOX_SET(Xsave.pkru, kPkruState);
  PRIVBOX_SET(Stack.red_zone, kRedZone);
  PRIVBOX_SET(Sys.rt_sigreturn, SYS_rt_sigreturn);
  PRIVBOX_SET(Magic.low, kMagic & 0xffffffff);
  PRIVBOX_SET(Magic.high, kMagic >> 32);
  PRIVBOX_DEFINE_PLACE;
  asm(R"(
# Leaves it in rcx.
.macro THREAD_NUMBER
	mov	$Segment.identity, %ecx
	lsl	%ecx, %ecx
	jnz	privbox_domain_refuse
.endm

# Takes the rights in eax. Changes rcx and rdx.
.macro LOWER
	xor	%ecx, %ecx
	xor	%edx, %edx
	wrpkru
	THREAD_NUMBER
	shl	$View.shift, %rcx
	add	privbox_domain_anchor+Anchor.views(%rip), %rcx
	cmp	View.rights(%rcx), %eax
	jne	privbox_domain_refuse
.endm

# Leaves the Passage in rcx. Changes rax and rdx.
.macro RAISE
	xor	%eax, %eax
	xor	%ecx, %ecx
	xor	%edx, %edx
	wrpkru
	test	%eax, %eax
	jnz	privbox_domain_refuse
	THREAD_NUMBER
	shl	$Slot.shift, %rcx
	add	privbox_domain_anchor+Anchor.arena(%rip), %rcx
.endm

# Takes the rights in eax. Changes rcx, rdx and r8.
.macro WITH_SECRET
	mov	privbox_domain_secret(%rip), %r8
	xor	%ecx, %ecx
	xor	%edx, %edx
	wrpkru
	cmp	privbox_domain_secret(%rip), %r8
	jne	privbox_domain_refuse
	xor	%r8d, %r8d
.endm

# Leaves the rights of the View in eax, for the Passage in rdi.
.macro BEGIN_BORROWING
	push	%rbx
	mov	%rsp, Passage.borrow_sp(%rdi)
	movq	$Phase.borrowing, Passage.phase(%rdi)
	mov	Passage.view(%rdi), %rax
	mov	View.rights(%rax), %eax
.endm

PLACE start

# Does what the delegate does for a system call. Until it commits, a signal may send the thread
# back to the start.
PLACE gate
	RAISE
	movq	$Phase.in_monitor, Passage.phase(%rcx)
PLACE gate_committed
	mov	%rsp, Passage.entry_sp(%rcx)
	mov	%rcx, %rsp
	lea	privbox_domain_gate_return(%rip), %rcx
	mov	%rcx, Passage.entry_ip(%rsp)
	mov	$Flags.plain, %r11d
	xor	%ecx, %ecx				# Event::gate
	jmp	1f

# The kernel has raised the rights, filled in the record and pointed rsp at it. r11 has the flags.
PLACE delegate_entry
	mov	$Event.system_call, %ecx
1:	mov	%rax, Passage.scratch(%rsp)
	mov	Passage.context(%rsp), %rax
.irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx
	mov	%\name, Context.\name(%rax)
.endr
	mov	%r11, Context.flags(%rax)
	mov	%rax, %rbx
	mov	%rsp, %rdi
	mov	Passage.scratch(%rdi), %rax
	mov	%rax, Context.rax(%rbx)
	mov	Passage.entry_ip(%rdi), %rax
	mov	%rax, Context.rcx(%rbx)
	mov	%rax, Context.rip(%rbx)
	mov	Passage.entry_sp(%rdi), %rax
	mov	%rax, Context.rsp(%rbx)
	rdfsbase %rax
	mov	%rax, Context.fs(%rbx)
	rdgsbase %rax
	mov	%rax, Context.gs(%rbx)
	mov	privbox_domain_anchor+Anchor.vector_mask(%rip), %eax
	xor	%edx, %edx
	xsave64	Context.vectors(%rbx)
	mov	%ecx, %eax

# Returns the Event in eax from leave(), for the Passage in rdi.
privbox_domain_back:
	mov	Passage.monitor_sp(%rdi), %rsp
	pushq	$Flags.plain
	popfq
	mov	Passage.view(%rdi), %rcx
	movb	$Calls.allow, View.selector(%rcx)
	lea	Slot.fs(%rdi), %rcx
	wrfsbase %rcx
.irp name, r15, r14, r13, r12, rbp, rbx
	pop	%\name
.endr
	ret

# rdi is the Passage, rsi the Tail and dl the selector.
PLACE leave
.irp name, rbx, rbp, r12, r13, r14, r15
	push	%\name
.endr
	mov	%rsp, Passage.monitor_sp(%rdi)
	movq	$Phase.outside, Passage.phase(%rdi)
# A signal from here to the end leaves the Context as it is.
PLACE leave_start
	cmpq	$0, Passage.pending(%rdi)
	je	1f
	movq	$Phase.in_monitor, Passage.phase(%rdi)
	mov	$Event.signal, %eax
	jmp	privbox_domain_back
1:	mov	Passage.view(%rdi), %rcx
	mov	%dl, View.selector(%rcx)
	mov	Passage.context(%rdi), %rbx
	mov	privbox_domain_anchor+Anchor.vector_mask(%rip), %eax
	xor	%edx, %edx
	xrstor64 Context.vectors(%rbx)
	test	$Xsave.pkru, %eax			# without this bit it has not loaded PKRU
	jnz	privbox_domain_refuse
	mov	Context.fs(%rbx), %rax
	wrfsbase %rax
	mov	Context.gs(%rbx), %rax
	wrgsbase %rax
	mov	View.rights(%rcx), %eax
	mov	%rsi, %rsp
.irp name, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx
	mov	Context.\name(%rbx), %\name
.endr
	LOWER
# After a call, rcx is free to hold the target. Otherwise it goes below the red zone: IRET would
# be slow, and QEMU before 9.1 faults on it in ring 3.
	cmpq	$0, Tail.through_stack(%rsp)
	jne	1f
	pop	%rax
	pop	%rcx
	pop	%rdx
	popfq
	pop	%rsp
	jmp	*%rcx
1:	mov	Tail.rsp(%rsp), %rcx
	mov	Tail.rip(%rsp), %rax
	mov	%rax, (%rcx)
	pop	%rax
	pop	%rcx
	pop	%rdx
	popfq
	pop	%rsp
	ret	$Stack.red_zone
PLACE leave_end

# rdi is the Passage and rsi the CallPacket.
PLACE borrow_call
	BEGIN_BORROWING
	mov	CallPacket.number(%rsi), %rbx		# LOWER needs rax and rdx
	mov	CallPacket.rdx(%rsi), %r11
	mov	CallPacket.r10(%rsi), %r10
	mov	CallPacket.r8(%rsi), %r8
	mov	CallPacket.r9(%rsi), %r9
# A signal from here to the SYSCALL sends the thread to borrow_abort.
PLACE borrow_check
	cmpq	$0, Passage.pending(%rdi)
	jne	privbox_domain_borrow_abort
	mov	CallPacket.rdi(%rsi), %rdi
	mov	CallPacket.rsi(%rsi), %rsi
	LOWER
	mov	%r11, %rdx
	mov	%rbx, %rax
PLACE borrow_syscall
	syscall
	mov	%rax, %rsi

# Returns rsi. The phase stops a thread that had not borrowed.
privbox_domain_give_back:
	RAISE
	cmpq	$Phase.borrowing, Passage.phase(%rcx)
	jne	privbox_domain_refuse
	mov	Passage.borrow_sp(%rcx), %rsp
	movq	$Phase.in_monitor, Passage.phase(%rcx)
	mov	%rsi, %rax
	pop	%rbx
	ret

PLACE borrow_abort
	mov	$Result.restart, %rsi
	jmp	privbox_domain_give_back

# rdi is the Passage. Copies rcx bytes from rdx to rsi, and returns how many it could not.
PLACE borrow_copy
	BEGIN_BORROWING
	mov	%rsi, %rdi
	mov	%rdx, %rsi
	mov	%rcx, %rbx
	LOWER
	mov	%rbx, %rcx
# A fault here sends the thread to borrow_fault.
PLACE borrow_move
	rep movsb
PLACE borrow_fault
	mov	%rcx, %rsi
	jmp	privbox_domain_give_back

PLACE set_rights
	mov	%edi, %eax
	WITH_SECRET
	ret

# The kernel starts a handler with access to key 0 alone. rdi is the signal and rsi its siginfo_t.
	.long	Magic.low, Magic.high
PLACE signal_entry
	xor	%eax, %eax
	WITH_SECRET
	pushq	$Flags.plain
	popfq
	lea	8(%rsp), %rdx				# the ucontext_t
	mov	%rsp, %rax
	sub	privbox_domain_anchor+Anchor.arena(%rip), %rax
	shr	$Arena.shift, %rax
	jnz	privbox_domain_on_foreign_signal	# the thread has no slot
	mov	%rsp, %rbx
	and	$-Slot.size, %rbx			# the Passage
	rdfsbase %rbp
	lea	Slot.fs(%rbx), %rcx
	wrfsbase %rcx
	mov	Passage.view(%rbx), %rcx
	movb	$Calls.allow, View.selector(%rcx)
	mov	%rdx, %r12
	mov	%rbx, %rdi
	xchg	%rsi, %rdx
	mov	%rbp, %rcx
	sub	$8, %rsp
	call	privbox_domain_on_signal		# (thread, frame, info, fs)
	test	%al, %al
	mov	%rbx, %rdi
	mov	$Event.signal, %eax
	jnz	privbox_domain_back
	wrfsbase %rbp					# it had interrupted the monitor, which goes on
	mov	%r12, %rsp
	mov	$Sys.rt_sigreturn, %eax
	syscall

privbox_domain_refuse:
	ud2
PLACE end

# The rest has no privilege.

privbox_domain_gate_return:
	ret

# Where the first event of a thread of the host returns to, as if from leave().
PLACE first_event
	mov	%eax, %esi
	call	privbox_domain_on_first_event		# (thread, event)

# Calls rax, and takes its result through the gate. The zeros end a backtrace.
PLACE begin_call
	push	$0
	push	$0
	call	*%rax
	mov	%rax, %rsi
	xor	%edi, %edi				# Op::finish
	jmp	privbox_domain_gate

.irp name, PLACE, THREAD_NUMBER, LOWER, RAISE, WITH_SECRET, BEGIN_BORROWING
	.purgem	\name
.endr
)");
}

}  // namespace privbox::monitor
