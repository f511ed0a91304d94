// SPDX-License-Identifier: MIT
// What the runtime does about each kind of side exit. All of it needs the runtime's lock.
#pragma once

#include <asm/prctl.h>

#include <optional>

#include "../auto/purse.hpp"
#include "../state/actions.hpp"
#include "../state/exit_log.hpp"
#include "../state/returns.hpp"
#include "../state/shared_context.hpp"
#include "../state/threads.hpp"
#include "box.hpp"

namespace privbox::jit {

// The one that the thread has left the box for.
inline SystemCall pending_system_call() {
  const Registers& regs = context.homes.regs;
  return {static_cast<i32>(regs[rax]), {regs[rdi], regs[rsi], regs[rdx], regs[r10], regs[r8]}};
}

// The child of a fork makes a new one.
class SideExits {
 public:
  // `alive` is a word that a fork zeroes. With prices, mode `auto` weighs.
  SideExits(const void* alive, std::optional<Prices> prices, Purse& purse, bool keeps_log)
      : alive_(alive), prices_(prices), purse_(purse), keeps_log_(keeps_log) {}

  const ExitLog& log() const { return log_; }

  // Leaves `door` at 0 if the thread is to stay out of the box.
  Failure handle(Box& box, Exit exit, u64& door) {
    const u64 pc = context.homes.pc;
    if (exit == Exit::untranslated && box.code().code_at(pc).empty()) exit = Exit::foreign;
    Verdict verdict = Verdict::gains;
    if (exit != Exit::forked && exit != Exit::refused && exit != Exit::debugger) {
      ++context.side_exits;
      if (keeps_log_) log_.add(pc, exit);
      if (prices_) verdict = weigh(exit);
    }
    const u32 code_end = box.twin().code_end();
    Failure failure;
    if (exit == Exit::system_call) failure = heed_system_call(box, verdict);
    if (exit == Exit::address) failure = box.note_failed_check();
    if (!failure && verdict != Verdict::rests) failure = go_on(box, exit, verdict, door);
    if (exit == Exit::relink) Thread::current()->ledger.give_ticks(box.ticks_per_exit());
    if (prices_) purse_.pay_for_code(box.twin().code_end() - code_end, *prices_);
    return failure;
  }

  Failure heed_breakpoints(Box& box) {
    const bool changed = breakpoints_.has_new_ones(box.twin(), box.code());
    return changed ? box.forget_translations() : Failure{};
  }

 private:
  Verdict weigh(Exit exit) {
    Ledger& ledger = Thread::current()->ledger;
    const Verdict verdict = ledger.judge(*prices_);
    const bool translates = exit == Exit::untranslated || exit == Exit::relink;
    const i64 price = translates && purse_.translates_for_free() ? 0 : prices_->side_exit_ns();
    purse_.pay(price - ledger.take_surplus(), *prices_);
    if (verdict == Verdict::rests || purse_.is_open()) return verdict;
    ledger.note_rest();
    return Verdict::rests;
  }

  Failure go_on(Box& box, Exit exit, Verdict verdict, u64& door) {
    const u64 pc = context.homes.pc;
    Failure failure;
    switch (exit) {
      case Exit::foreign: arrange_return(box); return {};
      case Exit::untranslated:
        failure = box.translate_on_demand(pc);
        if (turn.was_cut_short) return failure;
        break;
      case Exit::flags: failure = box.keep_flags_across_calls(); break;
      case Exit::relink:
        // Code that loses is never optimised, so it goes on ticking and can be weighed again.
        if (verdict == Verdict::gains) failure = box.note_ticks(pc);
        break;
      case Exit::forked: break;
      case Exit::debugger: failure = heed_breakpoints(box); break;
      case Exit::refused:
        if (static_cast<i64>(context.homes.regs[rsp]) < 0) return {};
        // The first invoke after a fork finds no box, which the runtime has just made good.
        if (static_cast<i64>(context.target) == -ENOENT && !std::exchange(found_no_box_, true))
          break;
        return fail(static_cast<i64>(context.target), "the kernel refused to enter the box (",
                    error_text(static_cast<i64>(context.target)), ")");
      case Exit::system_call:
        if (pending_system_call().number == SYS_rt_sigaction) break;  // made without the lock
        [[fallthrough]];
      default:
        // The debugger expects its breakpoint where it put it, and then steps through native code.
        if (debugger::is_attached() && debugger::has_breakpoint(pc)) return {};
        context.target = exit == Exit::system_call ? system_call_thunk(box) : box.step_thunk(pc);
        if (context.target != 0) door = box.address(box.doors().go_native);
        return {};
    }
    if (!failure) door = box.address(box.doors().resume);
    return failure;
  }

  // Whether or not the thread comes back after it.
  static Failure heed_system_call(Box& box, Verdict verdict) {
    const SystemCall call = pending_system_call();
    if (!makes_task(call)) return heed_mappings(box, call);
    const u64 flags = clone_flags(call);
    note_clone_flags(flags);
    const bool forks_boxed = (flags & CLONE_VM) == 0 && verdict != Verdict::rests;
    return forks_boxed ? box.prepare_for_fork() : Failure{};
  }

  static bool makes_task(const SystemCall& call) {
    const i32 number = call.number;
    return number == SYS_clone || number == SYS_clone3 || number == SYS_fork || number == SYS_vfork;
  }

  // At the start of a function, the stack is aligned so, and its top is a translated return site.
  static void arrange_return(const Box& box) {
    const u64 stack = context.homes.regs[rsp];
    const bool could_be_code = context.homes.pc >= kPage && context.homes.pc >> 56 == 0;
    if (stack % 16 != 8 || !could_be_code || !box.is_return_site(peek<u64>(stack))) return;
    *pointer_to<u64>(stack) =
        return_trampoline_for(peek<u64>(stack), box.address(box.doors().returned));
  }

  // The loader changes only what has not run yet, or what it is unloading.
  static Failure heed_mappings(Box& box, const SystemCall& call) {
    if (object_range(context.homes.pc).start == _r_debug.r_ldbase) {
      const Range range{call.arguments[0], call.arguments[0] + call.arguments[1]};
      if (call.number == SYS_munmap) box.forget_object(UnloadWatch::release_within(range));
      return {};
    }
    Failure failure;
    for_each_distrusted(call, [&](Range range) {
      if (!failure) failure = box.distrust(range);
    });
    return failure;
  }

  u64 system_call_thunk(Box& box) const {
    constexpr i32 kEnableShadowStack = 0x5001;
    const Homes& homes = context.homes;
    if (makes_task(pending_system_call())) return box.clone_thunk(homes.pc, alive_);
    const auto option = static_cast<i32>(homes.regs[rdi]);
    switch (static_cast<i32>(homes.regs[rax])) {
      case SYS_rt_sigreturn: return 0;
      case SYS_arch_prctl:
        if (option == ARCH_SET_FS || option == kEnableShadowStack) return 0;
        [[fallthrough]];
      default: return box.step_thunk(homes.pc);
    }
  }

  const void* alive_;
  std::optional<Prices> prices_;
  Purse& purse_;
  bool keeps_log_;
  ExitLog log_;
  debugger::Breakpoints breakpoints_;
  bool found_no_box_ = false;
};

}  // namespace privbox::jit
