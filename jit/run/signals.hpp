// SPDX-License-Identifier: MIT
// The kernel calls on_signal in place of each of the program's handlers. The handler runs natively
// and sees the native context; afterwards the thread goes back into the box.
#pragma once

#include "runtime.hpp"
#include "scopes.hpp"
#include "signal_frames.hpp"

namespace privbox::jit {

using Handler = void (*)(int, siginfo_t*, void*);

inline std::array<std::atomic<Handler>, NSIG> program_handlers;

// All that the thread needs in order to go on where the signal found it.
struct Interruption {
  Homes cpu;
  Homes homes;
  const Box* box;
  u64 epoch;
  bool inside;
};

// Lends the thread's context to a handler, which may enter a box itself. If the handler leaves by
// an exception, the unwinding goes on in the box that it interrupted.
class HandlerScope {
 public:
  explicit HandlerScope(const SignalFrame& frame)
      : was_boxed_(std::exchange(context.inside, false)),
        was_on_alternate_stack_(
            std::exchange(context.on_alternate_stack, frame.is_on_alternate_stack())),
        depth_(was_boxed_ || thread_edges.wants_box()
                   ? thread_edges.push(frame.stack() - 1, Edges::kNative)
                   : thread_edges.depth) {}
  HandlerScope(const HandlerScope&) = delete;
  ~HandlerScope() {
    if (!returned_ && was_boxed_) enter_box();
    thread_edges.depth = depth_;
  }

  void returned() {
    returned_ = true;
    leave_box<kLeaveFinished>();
    context.homes = homes_;
    context.target = target_;
    context.signal_mask = signal_mask_;
    context.on_alternate_stack = was_on_alternate_stack_;
    context.inside = was_boxed_;
  }

 private:
  Homes homes_ = context.homes;
  u64 target_ = context.target;
  u64 signal_mask_ = context.signal_mask;
  bool was_boxed_;
  bool was_on_alternate_stack_;
  u32 depth_;
  bool returned_ = false;
};

inline void call_handler(int signal, siginfo_t* info, void* raw_frame) {
  HandlerScope scope(SignalFrame(info, raw_frame));
  program_handlers[signal].load(std::memory_order_acquire)(signal, info, raw_frame);
  scope.returned();
}

inline void deliver(int signal, siginfo_t* info, void* raw_frame, const Interruption* before) {
  const SignalFrame frame(info, raw_frame);
  const Homes shown = frame.state();
  const u64 shown_flags = frame.flags();
  context.homes = before->homes;
  context.inside = before->inside;
  call_handler(signal, info, raw_frame);
  // A program that steps through itself with the trap flag has to see its own instructions.
  constexpr u64 kTrapFlag = 0x100;
  context.inside = before->inside && (frame.flags() & kTrapFlag) == 0;
  if (!context.inside) return;

  const Box& box = Runtime::get()->box();
  Homes state = frame.state();
  const u64 offset = before->cpu.pc - box.twin().base();
  const bool unchanged = state.pc == shown.pc && state.regs == shown.regs &&
                         frame.flags() == shown_flags && &box == before->box &&
                         box.epoch() == before->epoch;
  if (unchanged && offset >= PRIVBOX_CODE && offset < Twin::kThunks) {
    // The kernel knows these registers, and takes the thread back to ring 0.
    state = before->cpu;
    state.regs[rsp] = context.floor;
  } else {
    context.homes = state;
    state.pc = box.address(box.doors().resume);
  }
  frame.set_state(state);
}

// Shows the frame's native state, if the signal came in a twin.
inline std::optional<Interruption> make_native(int signal, const SignalFrame& frame) {
  // Just after a fork, the thread is still in the twin that it inherited.
  for (const Box* box = &Runtime::get()->box(); box != nullptr; box = box->inherited()) {
    const Mark* mark = box->twin().mark_at(frame.pc());
    if (mark == nullptr) continue;
    const Interruption before{frame.state(), context.homes, box, box->epoch(), context.inside};
    context.side_exits += before.inside ? 1 : 0;
    frame.make_native(signal, *mark, box->twin());
    return before;
  }
  return std::nullopt;
}

// A function that is to be entered as the kernel enters a handler.
struct Delivery {
  u64 function;
  SignalFrame frame;
  u64 interruption;
};

inline void on_signal(int signal, siginfo_t* info, void* raw_frame);

// Makes the frame native and, if it lies on the runtime's stack, moves it to the program's. Empty
// if it is neither in a twin nor on top of a signal that was. NOLINTNEXTLINE(misc-no-recursion):
// once for each signal that was pending
inline std::optional<Delivery> move_to_program(int signal, const SignalFrame& frame) {
  constexpr u64 kRedZone = 128;
  if (frame.pc() == address_of(&on_signal)) {
    // Signals that are pending together land on each other before any handler has started.
    Homes state = frame.state();
    const SignalFrame below(pointer_to<siginfo_t>(state.regs[rsi]),
                            pointer_to<void>(state.regs[rdx]));
    const auto first = move_to_program(static_cast<int>(state.regs[rdi]), below);
    if (!first) return std::nullopt;
    state.pc = first->function;
    state.regs[rsp] = first->frame.start();
    state.regs[rsi] = address_of(first->frame.info());
    state.regs[rdx] = address_of(first->frame.frame());
    state.regs[rcx] = first->interruption;
    frame.set_state(state);
    const bool stays = !Thread::is_on_runtime_stack(frame.start());
    return Delivery{address_of(&call_handler), stays ? frame : frame.copy_below(frame.stack()), 0};
  }
  const std::optional<Interruption> before = make_native(signal, frame);
  if (!before) return std::nullopt;
  const u64 saved = (frame.stack() - kRedZone - sizeof(Interruption)) & ~u64{15};
  new (pointer_to<void>(saved)) Interruption(*before);
  return Delivery{address_of(&deliver), frame.copy_below(saved), saved};
}

inline void on_signal(int signal, siginfo_t* info, void* raw_frame) {
  const SignalFrame frame(info, raw_frame);
  const bool from_runtime_stack = Thread::is_on_runtime_stack(frame.stack());
  if (!Thread::is_on_runtime_stack(frame.start())) {
    if (const auto before = make_native(signal, frame))
      return deliver(signal, info, raw_frame, &*before);
    if (!from_runtime_stack) return call_handler(signal, info, raw_frame);
  }
  if (const std::optional<Delivery> delivery = move_to_program(signal, frame)) {
    asm volatile("mov %0, %%rsp; jmp *%1"
                 :
                 : "r"(delivery->frame.start()), "r"(delivery->function), "D"(signal),
                   "S"(delivery->frame.info()), "d"(delivery->frame.frame()),
                   "c"(delivery->interruption)
                 : "memory");
    __builtin_unreachable();
  }
  // Another signal's frame is still on the runtime's stack, so this handler may not box.
  const bool inside = std::exchange(context.inside, true);
  program_handlers[signal].load(std::memory_order_acquire)(signal, info, raw_frame);
  context.inside = inside;
}

// Swaps a handler that is on its way to the kernel, and swaps back the one that the kernel returns.
class HandlerSwap {
 public:
  explicit HandlerSwap(int signal) : signal_(signal) {
    if (is_active()) previous_ = program_handlers[signal].load(std::memory_order_relaxed);
  }

  template <class Function>
  Function for_kernel(Function handler) const {
    constexpr u64 kLastDisposition = 2;  // SIG_DFL, SIG_IGN, SIG_HOLD
    const u64 address = address_of(handler);
    if (!is_active() || address + 1 <= kLastDisposition + 1 || address == wrapper()) return handler;
    program_handlers[signal_].store(pointer_to<std::remove_pointer_t<Handler>>(address),
                                    std::memory_order_release);
    return pointer_to<std::remove_pointer_t<Function>>(wrapper());
  }

  template <class Function>
  Function for_program(Function handler) const {
    if (address_of(handler) != wrapper()) return handler;
    return pointer_to<std::remove_pointer_t<Function>>(address_of(previous_));
  }

 private:
  static u64 wrapper() { return address_of(&on_signal); }
  bool is_active() const { return Runtime::get() != nullptr && signal_ > 0 && signal_ < NSIG; }

  int signal_;
  Handler previous_ = nullptr;
};

// What rt_sigaction takes.
struct KernelAction {
  Handler handler;
  u64 flags, restorer, mask;
};

// For a handler that was installed before the runtime started, or behind its back.
inline void wrap_installed_handler(int signal) {
  KernelAction action{};
  if (system_call(SYS_rt_sigaction, signal, 0, address_of(&action), 8) != 0) return;
  const Handler installed = action.handler;
  action.handler = HandlerSwap(signal).for_kernel(installed);
  if (action.handler != installed) system_call(SYS_rt_sigaction, signal, address_of(&action), 0, 8);
}

}  // namespace privbox::jit
