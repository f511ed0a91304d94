// SPDX-License-Identifier: MIT
// The twin's doors: the ring 3 code that takes a thread into the box and out of it. None of it
// touches the program's stack or flags. It runs on the runtime's stack:
//
//   floor + 8   one page for xsave
//   floor       the address of PRIVBOX_EMPTY
//   below       return addresses in mode `user`; the runtime's frames during a side exit
#pragma once

#include <csignal>

#include "../../translate/routines.hpp"
#include "../debug/debugger.hpp"
#include "../state/settings.hpp"

namespace privbox::jit {

// Offsets in the twin.
struct Doors {
  u32 enter;      // call it natively, and it returns in the box
  u32 returned;   // the same, but only for a thread that is set up and native
  u32 reenter;    // native registers; the pc and r11 at home
  u32 forked;     // the same, in the child of a fork
  u32 resume;     // kSavedInDoors at home
  u32 go_native;  // the same; goes to Context::target
};

inline constexpr RegSet kSavedInDoors = kSavedAtInvoke | kDisplaced | bit(rsp);

// Called with all signals blocked. Returns the address of `resume` or `go_native`.
using ExitHandler = u64 (*)(u64 reason);

// A field of the context, for ring 3 code that has no r9.
inline x86::Operand through_fs(const Address& field, u32 size = 8) {
  return {at(no_reg, context_tls_offset() + field.displacement), size, x86::Operand::through_fs};
}

class DoorWriter {
 public:
  DoorWriter(Mode mode, const Routines& routines, ExitHandler handler)
      : mode_(mode), routines_(routines), handler_(handler) {}

  Image write(Doors& doors) && {
    gate();
    out_.pad_to(PRIVBOX_LEAVE);
    out_.mark(Mark::in_context(bit(rcx)));
    out_.entry();
    out_.jump(leave_);
    empty();
    leave(doors);
    side_exit();
    way_in(doors);
    fall_out(doors);
    image_.seal(out_);
    return std::move(image_);
  }

 private:
  static constexpr Address kBase = context_field(offsetof(Context, base));
  static constexpr Address kFloor = context_field(offsetof(Context, floor));
  static constexpr Address kTarget = context_field(offsetof(Context, target));
  static constexpr Address kInside = context_field(offsetof(Context, inside));
  static constexpr Address kSignalMask = context_field(offsetof(Context, signal_mask));
  static constexpr u32 kSyscallLength = 2;
  static constexpr u32 kCallLength = 5;
  static constexpr u32 kVectorState = 0xe7;  // x87, SSE, AVX and AVX-512: all that C++ can change

  void count(std::size_t field, Reg through) { add(context_field(field), 1, through); }

  void add(const Address& field, i32 amount, Reg through) {
    out_->mov(gp(through), memory(field));
    out_->lea(gp(through), memory(at(through, amount)));
    out_->mov(memory(field), gp(through));
  }

  void store_through_fs(RegSet registers) {
    for (; registers != 0; registers &= registers - 1) {
      const Reg reg = Reg(std::countr_zero(registers));
      out_->mov(through_fs(home(reg)), gp(reg));
    }
  }

  void gate() {
    out_.mark(Mark::in_context(bit(rsp)));
    count(offsetof(Context, gate_calls), r10);
    out_->mov(x86::r10, x86::rcx);
    out_->mov(x86::r9, x86::r11);
    const u32 site = PRIVBOX_GATE_DONE - kSyscallLength;
    out_.jump(Label::at(site));
    out_.pad_to(site);
    out_->syscall();
    out_.mark(Mark::in_context(bit(rsp), kSyscallLength).moved(r11, r11));
    out_->mov(gp(kContext), through_fs(kBase));
    if (mode_ == Mode::user) {
      const u32 debugged = skip_if_debugged();
      out_->mov(gp(kStack), memory(home(rsp)));
      out_->ret();
      out_.land(debugged);
    }
    // The thread has no use for its return addresses: in mode `kernel` they stayed in ring 0.
    out_->mov(memory(home(r11)), x86::r11);
    add(kPcHome, kSyscallLength, rcx);
    out_.mark(Mark::in_context(bit(rsp)));
    out_.jump(fell_out_);
  }

  // Changes rcx.
  u32 skip_if_debugged() {
    out_.load(rcx, debugger::telltale());
    out_->movzx(x86::ecx, memory(at(rcx), 1));
    out_->lea(x86::ecx, memory(at(rcx, -debugger::kBreakpoint)));
    return out_.skip(Emitter::Skip::if_rcx_zero);
  }

  // The kernel sends a thread here with its first system call after a debugger has stopped it.
  void fall_out(const Doors& doors) {
    out_.bind(fell_out_);
    out_.mark(Mark::in_context(bit(rsp)));
    store_through_fs(kSavedAtInvoke);
    out_.mark(Mark::in_context(kSavedInDoors));
    const u32 debugged = skip_if_debugged();
    out_.jump(Label::at(doors.resume));
    out_.land(debugged);
    out_->mov(x86::r11d, static_cast<u32>(Exit::debugger));
    out_.jump(side_exit_);
  }

  void empty() {
    const Label through_slot = out_.new_label();
    out_.pad_to(PRIVBOX_EMPTY - kCallLength);
    out_.mark(Mark::returned());
    out_.call(through_slot);
    out_.jump(Label::at(PRIVBOX_EMPTY - kCallLength));
    out_.bind(through_slot);
    out_.jump_through(Label::at(PRIVBOX_TABLE + 8 * PRIVBOX_EMPTY_SLOT));
  }

  void leave(Doors& doors) {
    out_.bind(leave_);
    out_.mark(Mark::in_context(bit(rcx)));
    for (const Reg reg : {rax, rdx, rsi, rdi}) out_->mov(memory(home(reg)), gp(reg));
    out_->mov(memory(home(rsp)), gp(kStack));
    out_.mark(Mark::in_context(kSavedInDoors));
    out_->lea(x86::rcx, memory(at(r11, -static_cast<i32>(Exit::finished))));
    const u32 finished = out_.skip(Emitter::Skip::if_rcx_zero);
    out_->lea(x86::rcx, memory(at(r11, -static_cast<i32>(Exit::outside))));
    const u32 outside = out_.skip(Emitter::Skip::if_rcx_zero);
    out_.jump(side_exit_);
    out_.land(outside);
    count(offsetof(Context, side_exits), rcx);
    out_.land(finished);
    out_->mov(x86::rcx, memory(kPcHome));
    out_->mov(memory(kTarget), x86::rcx);
    out_->mov(memory(kInside, 1), 0);

    doors.go_native = out_.offset();
    for (const Reg reg : {rax, rcx, rdx, rsi, rdi, r9, r10, r11, rsp}) {
      out_->mov(gp(reg), through_fs(home(reg)));
    }
    out_->jmp(through_fs(kTarget));
  }

  void swap_signal_mask() {
    out_->mov(x86::eax, SYS_rt_sigprocmask);
    out_->mov(x86::edi, SIG_SETMASK);
    out_->lea(x86::rsi, memory(kSignalMask));
    out_->mov(x86::rdx, x86::rsi);
    out_->mov(x86::r10d, 8);
    out_->syscall();
  }

  void vector_state_operands() {
    out_->mov(x86::eax, kVectorState);
    out_->mov(x86::edx, 0);
  }

  // The marks stay true throughout, since no signal arrives while r8 or the flags are changed.
  void side_exit() {
    const x86::Operand reason = memory(at(rsp, 16));
    const x86::Operand vector_state = memory(at(rsp, 32), 576);  // the size that Zydis gives it
    out_.bind(side_exit_);
    out_->mov(x86::rsp, memory(kFloor));
    out_->push(x86::r11);
    out_->pushfq();
    out_->push(x86::r8);
    out_->mov(memory(home(r8)), x86::r8);  // a system call's fifth argument
    out_->mov(memory(kSignalMask), -1);
    swap_signal_mask();
    out_->push(0);  // DF and AC
    out_->popfq();
    vector_state_operands();
    out_->xsave64(vector_state);
    out_->fninit();
    out_->mov(x86::rdi, reason);
    out_.load(rax, address_of(handler_));
    out_->call(x86::rax);
    out_->mov(reason, x86::rax);
    vector_state_operands();
    out_->xrstor64(vector_state);
    out_->embed(kXrstorCheck, sizeof kXrstorCheck);  // a domain can jump here
    out_->pop(x86::r8);
    out_->popfq();
    out_->mov(gp(kContext), through_fs(kBase));
    swap_signal_mask();
    out_->pop(x86::rcx);
    out_->jmp(x86::rcx);
  }

  void way_in(Doors& doors) {
    const Mark arriving = Mark::native(0, 0, kPcInHomes).with_homes(bit(r11));
    doors.forked = out_.offset();
    out_.mark(arriving);
    store_through_fs(kSavedInDoors & ~bit(r11));
    out_.mark(Mark::in_context(kSavedInDoors));
    out_->mov(gp(kContext), through_fs(kBase));
    out_->mov(x86::r11d, static_cast<u32>(Exit::forked));
    out_.jump(side_exit_);

    // A signal must let this finish, or the thread would go on natively.
    doors.returned = out_.offset();
    out_.mark(Mark::native(0, 0, kPcUnknown));
    const Label stay = out_.new_label();
    out_->cmp(through_fs(kFloor), 0);
    out_.jump_if(kIfEqual, stay);
    out_->cmp(through_fs(kInside, 1), 0);
    out_.jump_if(kIfNotEqual, stay);
    out_->mov(through_fs(kInside, 1), 1);
    const u32 enter = out_.skip(Emitter::Skip::always);
    out_.bind(stay);
    out_->ret();
    out_.land(enter);

    doors.enter = out_.offset();
    out_.mark(Mark::native(0, 8, kPcOnStack));
    store_through_fs(bit(r11));
    out_->pop(through_fs(kPcHome));

    doors.reenter = out_.offset();
    out_.mark(arriving);
    store_through_fs(bit(r9) | bit(r10) | bit(rsp));
    out_.mark(Mark::in_context(bit(rsp)));
    store_through_fs(kSavedAtInvoke);

    doors.resume = out_.offset();
    out_.mark(Mark::in_context(kSavedInDoors));
    out_->mov(gp(kContext), through_fs(kBase));
    out_->mov(memory(kInside, 1), 1);
    out_->mov(memory(context_field(offsetof(Context, stale)), 4), 0);
    out_->mov(x86::rsp, memory(kFloor));
    out_->mov(gp(kStack), memory(home(rsp)));
    if (mode_ == Mode::user) {
      // As the kernel does, this refuses a stack pointer with bit 63 set.
      out_->mov(x86::ecx, 63);
      out_->sarx(x86::rcx, gp(kStack), x86::rcx);
      out_->not_(x86::rcx);
      const u32 refused = out_.skip(Emitter::Skip::if_rcx_zero);
      out_.jump(Label::at(routines_.resume));
      out_.land(refused);
    } else {
      out_->mov(x86::eax, SYS_arch_prctl);
      out_->mov(x86::edi, int{kArchInvoke});
      out_->mov(x86::esi, routines_.resume);
      out_->syscall();
      out_->mov(memory(kTarget), x86::rax);  // the errno
    }
    out_->mov(x86::r11d, static_cast<u32>(Exit::refused));
    out_.jump(side_exit_);
  }

  Mode mode_;
  const Routines& routines_;
  ExitHandler handler_;
  Image image_{PRIVBOX_DOORS, kPage};
  Emitter out_{image_.code_buffer(), PRIVBOX_DOORS};
  Label leave_ = out_.new_label();
  Label side_exit_ = out_.new_label();
  Label fell_out_ = out_.new_label();
};

}  // namespace privbox::jit
