// SPDX-License-Identifier: MIT
// The stub of each of the program's handlers leads to on_signal. The handler runs natively and sees
// the native context; afterwards the thread goes back into the box.
#pragma once

#include "../core/runtime.hpp"
#include "../interface/scopes.hpp"
#include "../state/cpu_state.hpp"
#include "bad_addresses.hpp"
#include "signal_frames.hpp"

namespace privbox::jit {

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
        was_on_alternate_stack_(std::exchange(
            context.on_alternate_stack,
            // With domains the frame names the monitor's stack, so an entry has to ask.
            has_domains() || frame.is_on_alternate_stack() ||
                Thread::is_on_runtime_stack(frame.start()))),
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
    // Only an entry changes these, unless they are another task's, whose clone nobody saw.
    if (thread_edges.entries != entries_) {
      context.homes = homes_;
      context.target = target_;
      context.signal_mask = signal_mask_;
    }
    context.on_alternate_stack = was_on_alternate_stack_;
    context.inside = was_boxed_;
  }

 private:
  Homes homes_ = context.homes;
  u64 target_ = context.target;
  u64 signal_mask_ = context.signal_mask;
  u32 entries_ = thread_edges.entries;
  bool was_boxed_;
  bool was_on_alternate_stack_;
  u32 depth_;
  bool returned_ = false;
};

// Optimised code does not compare the return addresses of some inlined calls, which a handler may
// change. They all lie this close to the top of the stack.
class StackTop {
 public:
  explicit StackTop(u64 stack) : stack_(stack) {
    const u64 in_page = std::min(kPage - stack % kPage, sizeof words_);
    if (!can_read(stack)) return;
    count_ = (in_page == sizeof words_ || can_read(stack + in_page) ? sizeof words_ : in_page) / 8;
    std::memcpy(words_.data(), pointer_to<void>(stack), 8 * count_);
  }

  bool keeps_its_addresses() const {
    for (u64 index = 0; index < count_; ++index) {
      const u64 word = words_[index];
      if (peek<u64>(stack_ + 8 * index) != word && !object_range(word).empty()) return false;
    }
    return true;
  }

 private:
  std::array<u64, Gatherer::kMaxDepth * Gatherer::kTrustedFrame / 8> words_;
  u64 stack_;
  u64 count_ = 0;
};

// In the state in which the kernel would have entered it.
[[gnu::always_inline]] inline void run_handler(int signal, const SignalFrame& frame,
                                               Handler handler) {
  const u64 bit = signal_bit(signal);
  if (handler.unblocks()) system_call(SYS_rt_sigprocmask, SIG_UNBLOCK, address_of(&bit), 0, 8);
  auto* function = pointer_to<void(int, siginfo_t*, void*)>(handler.function());
  siginfo_t* info = frame.info();
  void* raw_frame = frame.frame();
  if ((frame.flags() & kAlignmentCheck) != 0) set_alignment_check(true);
  function(signal, info, raw_frame);
  set_alignment_check(false);
}

inline void call_handler(int signal, siginfo_t* info, void* raw_frame, Handler handler) {
  set_alignment_check(false);
  const SignalFrame frame(info, raw_frame);
  HandlerScope scope(frame);
  run_handler(signal, frame, handler);
  scope.returned();
}

inline void deliver(int signal, siginfo_t* info, void* raw_frame, Handler handler,
                    const Interruption* before) {
  set_alignment_check(false);
  const SignalFrame frame(info, raw_frame);
  const Homes shown = frame.state();
  const u64 shown_flags = frame.flags();
  const StackTop top(frame.stack());
  const bool was_stale = context.stale != 0;
  context.homes = before->homes;
  context.inside = before->inside;
  call_handler(signal, info, raw_frame, handler);
  // A program that steps through itself with the trap flag has to see its own instructions.
  context.inside = before->inside && (frame.flags() & kTrapFlag) == 0;
  if (!context.inside) return;

  const Box& box = Runtime::get()->box();
  Homes state = frame.state();
  const u64 offset = before->cpu.pc - box.twin().base();
  const bool unchanged = state.pc == shown.pc && state.regs == shown.regs &&
                         frame.flags() == shown_flags && &box == before->box &&
                         box.epoch() == before->epoch && !was_stale && top.keeps_its_addresses();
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
    std::optional<BadAddress> fault;
    if (signal == SIGSEGV) fault.emplace(frame, *mark, box->twin());
    frame.make_native(signal, *mark, box->twin());
    if (fault) fault->correct();
    return before;
  }
  return std::nullopt;
}

// If so, the frame is now native, and the return to it gives the fault again.
inline bool repeats_natively(int signal, const SignalFrame& frame) {
  const Twin& twin = Runtime::get()->box().twin();
  const Mark* mark = signal == SIGSEGV ? twin.mark_at(frame.pc()) : nullptr;
  if (mark == nullptr || !BadAddress(frame, *mark, twin).has_to_run_natively()) return false;
  make_native(signal, frame);
  context.inside = false;
  return true;
}

// A function that is to be entered as the kernel enters a handler.
struct Delivery {
  u64 function;
  SignalFrame frame;
  u64 interruption;
};

// Makes the frame native and, if it lies on the runtime's stack, moves it to the program's. Empty
// if it is neither in a twin nor on top of a signal that was. NOLINTNEXTLINE(misc-no-recursion):
// once for each signal that was pending
inline std::optional<Delivery> move_to_program(int signal, const SignalFrame& frame) {
  constexpr u64 kRedZone = 128;
  Homes state = frame.state();
  const std::optional<Handler> waiting = Handler::behind(state.pc);
  if (waiting && state.regs[rdx] == state.regs[rsp] + 8) {
    // Signals that are pending together land on each other before any handler has started.
    const SignalFrame below(pointer_to<siginfo_t>(state.regs[rsi]),
                            pointer_to<void>(state.regs[rdx]));
    const auto first = move_to_program(static_cast<int>(state.regs[rdi]), below);
    if (!first) return std::nullopt;
    state.pc = first->function;
    state.regs[rsp] = first->frame.start();
    state.regs[rsi] = address_of(first->frame.info());
    state.regs[rdx] = address_of(first->frame.frame());
    state.regs[rcx] = waiting->word();
    state.regs[r8] = first->interruption;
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

[[gnu::noinline]] inline void route_signal(int signal, siginfo_t* info, void* raw_frame, u64 stack,
                                           Handler handler) {
  const SignalFrame frame(info, raw_frame);
  if (has_borrowed_context()) {
    make_native(signal, frame);
    return run_handler(signal, frame, handler);
  }
  if (repeats_natively(signal, frame)) return;
  // Another handler has called this one, and the frame has to stay where that one knows it.
  const bool is_chained = stack != frame.start();
  if (is_chained || !Thread::is_on_runtime_stack(frame.start())) {
    if (const auto before = make_native(signal, frame))
      return deliver(signal, info, raw_frame, handler, &*before);
    if (is_chained) return run_handler(signal, frame, handler);
    if (!Thread::is_on_runtime_stack(frame.stack()))
      return call_handler(signal, info, raw_frame, handler);
  }
  if (const std::optional<Delivery> delivery = move_to_program(signal, frame)) {
    asm volatile("mov %6, %%r8; mov %0, %%rsp; jmp *%1"
                 :
                 : "r"(delivery->frame.start()), "r"(delivery->function), "D"(signal),
                   "S"(delivery->frame.info()), "d"(delivery->frame.frame()), "c"(handler.word()),
                   "r"(delivery->interruption)
                 : "r8", "memory");
    __builtin_unreachable();
  }
  // Another signal's frame is still on the runtime's stack, so this handler may not box, and no
  // more of its kind may pile up.
  const bool inside = std::exchange(context.inside, true);
  run_handler(signal, frame, Handler(handler.function(), false));
  context.inside = inside;
}

// `stack` is rsp as the stub found it. The stack protector would read TLS.
__attribute__((no_stack_protector)) inline void on_signal(int signal, siginfo_t* info,
                                                          void* raw_frame, u64 stack, u32 stub) {
  set_alignment_check(false);
  const Handler handler = Handler::of_stub(stub);
  if (GlibcTls::is_current()) return route_signal(signal, info, raw_frame, stack, handler);
  run_handler(signal, SignalFrame(info, raw_frame), handler);
}

// For a handler that was installed before the runtime started, or behind its back.
inline void wrap_installed_handler(int signal) {
  if (has_domains()) {
    // The kernel holds the monitor's handler, and glibc leads to the program's.
    struct sigaction own {};
    if (sigaction(signal, nullptr, &own) == 0 && own.sa_handler != SIG_DFL &&
        own.sa_handler != SIG_IGN) {
      sigaction(signal, &own, nullptr);
    }
    return;
  }
  KernelAction installed{};
  if (system_call(SYS_rt_sigaction, signal, 0, address_of(&installed), 8) != 0) return;
  const KernelAction action = for_kernel(signal, installed);
  if (action.handler != installed.handler) {
    system_call(SYS_rt_sigaction, signal, address_of(&action), 0, 8);
  }
}

inline void wrap_installed_handlers() {
  for (int signal = 1; signal < NSIG; ++signal) wrap_installed_handler(signal);
}

inline void prepare_signals() {
  GlibcTls::learn();
  Handler::wrapper() = address_of(&on_signal);
  wrap_installed_handlers();
}

}  // namespace privbox::jit
