// SPDX-License-Identifier: MIT
// Every instruction in the process that can change PKRU. A domain can jump to any of them with any
// registers, so each is followed, before any store or any other load, by one of three checks:
//
//   - The thread's View holds the new value. Only the monitor writes that.
//   - The new value is 0, and the code goes on in the monitor on the thread's own stack.
//   - A register holds the secret, which lies under key 0.
//
// A thread's number is the limit of a segment in its own GDT entries. LSL reads it, and only a
// system call changes it. The fs and gs bases are the domain's to set, and mean nothing here.
#pragma once

#include "thread.hpp"

namespace privbox::monitor {

inline constexpr u32 kIdentityEntry = 14;
inline constexpr i64 kRestart = -512;  // a signal came first: make the call again after it
inline constexpr u64 kMagic = 0x31304d4f44584250;  // before the signal entry

enum class Event : u32 { gate, system_call, signal };

#define PRIVBOX_LABEL(declaration, name) PRIVBOX_HIDDEN declaration asm("privbox_domain_" #name)

// From the host or a domain.
PRIVBOX_LABEL(i64 gate(Op op, const Request* request), gate);
// From the host only, with signals blocked.
PRIVBOX_LABEL(void set_rights(u32 rights), set_rights);
// From the monitor. Runs thread.context until it comes back.
PRIVBOX_LABEL(Event leave(Thread* thread, const Tail* tail, u8 selector), leave);
// From the monitor. These run with the rights in the thread's View.
PRIVBOX_LABEL(i64 borrow_call(Thread* thread, const CallPacket* call), borrow_call);
PRIVBOX_LABEL(i64 borrow_copy(Thread* thread, u64 to, u64 from, u64 size), borrow_copy);

namespace label {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it is a declarator
#define PRIVBOX_PLACE(name) PRIVBOX_LABEL(extern const char name[], name)
PRIVBOX_PLACE(start);
PRIVBOX_PLACE(gate_committed);
PRIVBOX_PLACE(delegate_entry);
PRIVBOX_PLACE(leave_start);
PRIVBOX_PLACE(leave_end);
PRIVBOX_PLACE(borrow_check);
PRIVBOX_PLACE(borrow_syscall);
PRIVBOX_PLACE(borrow_abort);
PRIVBOX_PLACE(borrow_move);
PRIVBOX_PLACE(borrow_fault);
PRIVBOX_PLACE(signal_entry);
PRIVBOX_PLACE(end);
PRIVBOX_PLACE(begin_call);
PRIVBOX_PLACE(first_event);
PRIVBOX_PLACE(host_hook);
#undef PRIVBOX_PLACE
}  // namespace label

// What the gates call. on_signal returns whether the signal is an event for the monitor's loop.
PRIVBOX_LABEL(inline bool on_signal(Thread* thread, ucontext_t* frame, siginfo_t* info, u64 fs),
              on_signal);
PRIVBOX_LABEL(inline void on_foreign_signal(int number, siginfo_t* info, ucontext_t* frame),
              on_foreign_signal);
PRIVBOX_LABEL(inline void serve_host(Thread* thread, Event event), serve_host);
PRIVBOX_LABEL(inline i64 on_host_call(const CallPacket* call), on_host_call);
#undef PRIVBOX_LABEL

static_assert(offsetof(Thread, context) == 24 && offsetof(Thread, monitor_sp) == 32 &&
              offsetof(Thread, view) == 40 && offsetof(Thread, pending) == 48 &&
              offsetof(Thread, borrow_sp) == 56 && offsetof(Thread, scratch) == 64);
static_assert(offsetof(Context, fs) == 144 && offsetof(Context, vectors) == 192);
static_assert(offsetof(Anchor, vector_mask) == 16 && sizeof(View) == 64);
static_assert(kIdentityEntry * 8 + 3 == 0x73 && kSlotSize == 1 << 21 && kSlotFs == 0x4000 &&
              kArenaSize == u64{1} << 33);

#ifdef PRIVBOX_DOMAIN_TESTING
#define PRIVBOX_WEAKENED_CHECK                         \
  "testb $1, privbox_domain_anchor+24(%rip); jnz 8f\n" \
  "testb $2, privbox_domain_anchor+24(%rip); jz 7f\n"  \
  "cmp %fs:0x800, %eax; je 8f\n" /* where the paper keeps it */ "7:\n"
#else
#define PRIVBOX_WEAKENED_CHECK ""
#endif

// These change rcx and rdx.
#define PRIVBOX_THREAD_NUMBER "mov $0x73, %ecx; lsl %ecx, %ecx; jnz privbox_domain_refuse\n"
#define PRIVBOX_LOWER                                                                     \
  "xor %ecx, %ecx; xor %edx, %edx; wrpkru\n" PRIVBOX_WEAKENED_CHECK PRIVBOX_THREAD_NUMBER \
  "shl $6, %rcx; add privbox_domain_anchor+8(%rip), %rcx\n"                               \
  "cmp (%rcx), %eax; jne privbox_domain_refuse; 8:\n"
// Leaves the Thread in rcx.
#define PRIVBOX_RAISE                                                  \
  "xor %eax, %eax; xor %ecx, %ecx; xor %edx, %edx; wrpkru\n"           \
  "test %eax, %eax; jnz privbox_domain_refuse\n" PRIVBOX_THREAD_NUMBER \
  "shl $21, %rcx; add privbox_domain_anchor(%rip), %rcx\n"
#define PRIVBOX_WITH_SECRET                                                   \
  "mov privbox_domain_secret(%rip), %r8; xor %ecx, %ecx; xor %edx, %edx\n"    \
  "wrpkru; cmp privbox_domain_secret(%rip), %r8; jne privbox_domain_refuse\n" \
  "xor %r8d, %r8d\n"
#define PRIVBOX_AT(name) \
  ".weak privbox_domain_" #name "; .hidden privbox_domain_" #name "; privbox_domain_" #name ":\n"

// Never called. As an inline function, it is in a program only if start() is.
PRIVBOX_HIDDEN __attribute__((naked, no_instrument_function, no_stack_protector)) inline void
gate_code() {
  // clang-format off
  asm(
  PRIVBOX_AT(start)
  // Until it commits, a signal may send the thread back to the start.
  PRIVBOX_AT(gate)
    PRIVBOX_RAISE
    "movq $1, (%rcx)\n"
  PRIVBOX_AT(gate_committed)
    "mov %rsp, 16(%rcx); mov %rcx, %rsp\n"
    "lea privbox_domain_gate_return(%rip), %rcx; mov %rcx, 8(%rsp)\n"
    "mov $0x202, %r11d; xor %ecx, %ecx; jmp 1f\n"

  // The kernel has raised the rights, filled in the record and pointed rsp at it.
  PRIVBOX_AT(delegate_entry)
    "mov $1, %ecx\n"
  "1: mov %rax, 64(%rsp); mov 24(%rsp), %rax\n"
    "mov %r8, (%rax); mov %r9, 8(%rax); mov %r10, 16(%rax); mov %r11, 24(%rax)\n"
    "mov %r12, 32(%rax); mov %r13, 40(%rax); mov %r14, 48(%rax); mov %r15, 56(%rax)\n"
    "mov %rdi, 64(%rax); mov %rsi, 72(%rax); mov %rbp, 80(%rax); mov %rbx, 88(%rax)\n"
    "mov %rdx, 96(%rax); mov %r11, 136(%rax); mov %rax, %rbx; mov %rsp, %rdi\n"
    "mov 64(%rdi), %rax; mov %rax, 104(%rbx)\n"
    "mov 8(%rdi), %rax; mov %rax, 112(%rbx); mov %rax, 128(%rbx)\n"
    "mov 16(%rdi), %rax; mov %rax, 120(%rbx)\n"
    "rdfsbase %rax; mov %rax, 144(%rbx); rdgsbase %rax; mov %rax, 152(%rbx)\n"
    "mov privbox_domain_anchor+16(%rip), %eax; xor %edx, %edx; xsave64 192(%rbx)\n"
    "mov %ecx, %eax\n"
  // Returns eax from leave(), for the Thread in rdi.
  "privbox_domain_back:\n"
    "mov 32(%rdi), %rsp; pushq $0x202; popfq\n"
    "mov 40(%rdi), %rcx; movb $0, 4(%rcx)\n"
    "lea 0x4000(%rdi), %rcx; wrfsbase %rcx\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret\n"

  PRIVBOX_AT(leave)
    "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; mov %rsp, 32(%rdi)\n"
    "movq $0, (%rdi)\n"
  // A signal from here to the end leaves the Context as it is.
  PRIVBOX_AT(leave_start)
    "cmpq $0, 48(%rdi); je 1f\n"
    "movq $1, (%rdi); mov $2, %eax; jmp privbox_domain_back\n"
  "1: mov 40(%rdi), %rcx; mov %dl, 4(%rcx); mov 24(%rdi), %rbx\n"
    "mov privbox_domain_anchor+16(%rip), %eax; xor %edx, %edx; xrstor64 192(%rbx)\n"
    "test $0x200, %eax; jnz privbox_domain_refuse\n"
    "mov 144(%rbx), %rax; wrfsbase %rax; mov 152(%rbx), %rax; wrgsbase %rax\n"
    "mov (%rcx), %eax; mov %rsi, %rsp\n"
    "mov (%rbx), %r8; mov 8(%rbx), %r9; mov 16(%rbx), %r10; mov 24(%rbx), %r11\n"
    "mov 32(%rbx), %r12; mov 40(%rbx), %r13; mov 48(%rbx), %r14; mov 56(%rbx), %r15\n"
    "mov 64(%rbx), %rdi; mov 72(%rbx), %rsi; mov 80(%rbx), %rbp; mov 88(%rbx), %rbx\n"
    PRIVBOX_LOWER
    // After a call, rcx is free to hold the target. Otherwise it goes below the red zone: IRET
    // would be slow, and QEMU before 9.1 faults on it in ring 3.
    "cmpq $0, 48(%rsp); jne 1f\n"
    "pop %rax; pop %rcx; pop %rdx; popfq; pop %rsp; jmp *%rcx\n"
  "1: mov 32(%rsp), %rcx; mov 40(%rsp), %rax; mov %rax, (%rcx)\n"
    "pop %rax; pop %rcx; pop %rdx; popfq; pop %rsp; ret $128\n"
  PRIVBOX_AT(leave_end)

  PRIVBOX_AT(borrow_call)
    "push %rbx; mov %rsp, 56(%rdi); movq $2, (%rdi)\n"
    "mov 40(%rdi), %rax; mov (%rax), %eax\n"
    "mov (%rsi), %rbx; mov 24(%rsi), %r11; mov 32(%rsi), %r10; mov 40(%rsi), %r8\n"
    "mov 48(%rsi), %r9\n"
  // A signal from here to the SYSCALL sends the thread to borrow_abort.
  PRIVBOX_AT(borrow_check)
    "cmpq $0, 48(%rdi); jne privbox_domain_borrow_abort\n"
    "mov 8(%rsi), %rdi; mov 16(%rsi), %rsi\n"
    PRIVBOX_LOWER
    "mov %r11, %rdx; mov %rbx, %rax\n"
  PRIVBOX_AT(borrow_syscall)
    "syscall; mov %rax, %rsi\n"
  "privbox_domain_give_back:\n"
    PRIVBOX_RAISE
    "cmpq $2, (%rcx); jne privbox_domain_refuse\n"
    "mov 56(%rcx), %rsp; movq $1, (%rcx); mov %rsi, %rax; pop %rbx; ret\n"
  PRIVBOX_AT(borrow_abort)
    "mov $-512, %rsi; jmp privbox_domain_give_back\n"

  // Returns the number of bytes that it could not copy.
  PRIVBOX_AT(borrow_copy)
    "push %rbx; mov %rsp, 56(%rdi); movq $2, (%rdi)\n"
    "mov 40(%rdi), %rax; mov (%rax), %eax\n"
    "mov %rsi, %rdi; mov %rdx, %rsi; mov %rcx, %rbx\n"
    PRIVBOX_LOWER
    "mov %rbx, %rcx\n"
  PRIVBOX_AT(borrow_move)
    "rep movsb\n"
  PRIVBOX_AT(borrow_fault)
    "mov %rcx, %rsi; jmp privbox_domain_give_back\n"

  PRIVBOX_AT(set_rights)
    "mov %edi, %eax\n"
    PRIVBOX_WITH_SECRET
    "ret\n"

  // The kernel starts a handler with access to key 0 alone.
    ".quad 0x31304d4f44584250\n"
  PRIVBOX_AT(signal_entry)
    "xor %eax, %eax\n"
    PRIVBOX_WITH_SECRET
    "pushq $0x202; popfq; lea 8(%rsp), %rdx\n"
    "mov %rsp, %rax; sub privbox_domain_anchor(%rip), %rax; shr $33, %rax\n"
    "jnz privbox_domain_on_foreign_signal\n"
    "mov %rsp, %rbx; and $-0x200000, %rbx; rdfsbase %rbp\n"
    "lea 0x4000(%rbx), %rcx; wrfsbase %rcx; mov 40(%rbx), %rcx; movb $0, 4(%rcx)\n"
    "mov %rdx, %r12; mov %rbx, %rdi; xchg %rsi, %rdx; mov %rbp, %rcx\n"
    "sub $8, %rsp; call privbox_domain_on_signal\n"
    "test %al, %al; mov %rbx, %rdi; mov $2, %eax; jnz privbox_domain_back\n"
    "wrfsbase %rbp; mov %r12, %rsp; mov $15, %eax; syscall\n"

  "privbox_domain_refuse: ud2\n"
  PRIVBOX_AT(end)

  // The rest has no privilege.
  "privbox_domain_gate_return: ret\n"

  // Where the first event of a host's thread returns to, as if from leave().
  PRIVBOX_AT(first_event)
    "mov %eax, %esi; call privbox_domain_serve_host\n"

  // Calls rax. The zeros end a backtrace.
  PRIVBOX_AT(begin_call)
    "push $0; push $0; call *%rax\n"
    "mov %rax, %rsi; xor %edi, %edi; jmp privbox_domain_gate\n"

  // Comes before a SYSCALL in glibc, and sets ZF if that is still to be made. In a domain it is.
  PRIVBOX_AT(host_hook)
    "mov %rax, %r11; push %rdx; xor %ecx, %ecx; rdpkru; pop %rdx\n"
    "test $1, %al; mov %r11, %rax; jz 1f\n"
    "cmp %eax, %eax; ret\n"
  "1: push %rbp; mov %rsp, %rbp\n"
    "push %r9; push %r8; push %r10; push %rdx; push %rsi; push %rdi; push %rax; mov %rsp, %rdi\n"
    "sub $512, %rsp; and $-16, %rsp; fxsave64 (%rsp)\n"
    "call privbox_domain_on_host_call\n"
    "cmp $-512, %rax; cmove -56(%rbp), %rax\n"
    "fxrstor64 (%rsp); lea -48(%rbp), %rsp\n"
    "pop %rdi; pop %rsi; pop %rdx; pop %r10; pop %r8; pop %r9; pop %rbp; ret\n");
  // clang-format on
}

#undef PRIVBOX_AT
#undef PRIVBOX_WITH_SECRET
#undef PRIVBOX_RAISE
#undef PRIVBOX_LOWER
#undef PRIVBOX_THREAD_NUMBER
#undef PRIVBOX_WEAKENED_CHECK

inline bool is_between(u64 address, const char* start, const char* end) {
  return address >= address_of(start) && address < address_of(end);
}

}  // namespace privbox::monitor
