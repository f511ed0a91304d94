// SPDX-License-Identifier: MIT
// The state of a process that boxes: its box and its threads, across side exits and forks.
#pragma once

#include <asm/prctl.h>
#include <pthread.h>

#include <mutex>

#include "../base/markers.hpp"
#include "box.hpp"
#include "exit_log.hpp"
#include "lock.hpp"
#include "perf_map.hpp"
#include "returns.hpp"
#include "threads.hpp"

namespace privbox::jit {

class Runtime {
 public:
  // Null while the process runs natively. It is never destroyed: threads outlive exit handlers.
  static Runtime* get() { return instance_.load(std::memory_order_acquire); }

  // Asking for the pid is optional, since a seccomp filter may forbid it.
  static Failure start(Mode mode, bool report_failures, bool track_pid) try {
    auto* runtime = new (PageAllocator<Runtime>().allocate(1)) Runtime(report_failures);
    if (track_pid) runtime->owner_pid_ = system_call(SYS_getpid);
    if (system_call(SYS_madvise, address_of(runtime->own_), kPage, MADV_WIPEONFORK) != 0) {
      return fail(ENOSYS, "the kernel has no MADV_WIPEONFORK");
    }
    if (const int error = pthread_key_create(&runtime->thread_key_, &end_thread)) {
      return fail(error, "no thread-specific key is left");
    }
    if (Failure failure = runtime->open_box(mode)) return failure;
    runtime->own_->generation = runtime->generations_ = 1;
    instance_.store(runtime, std::memory_order_release);
    return {};
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }

  const Box& box() const { return *box_; }
  bool is_stopped() const { return stopped_.load(std::memory_order_relaxed); }
  // True in a child of a fork that has not used the box yet.
  bool is_inherited() const { return own_->generation == 0; }

  // The process whose counts these are: the child of a vfork sees its parent's.
  i64 owner_pid() const { return owner_pid_; }

  bool weighs() const { return tuning_.weighs; }

  // The door through which the calling thread can enter, or 0.
  u64 entrance() {
    if (is_stopped()) return 0;
    if (context.generation == 0 || context.generation != own_->generation) {
      // pthread_setspecific may allocate, which the holder of the lock must not.
      pthread_setspecific(thread_key_, this);
      const SignalsBlocked blocked;
      if (change([this] { return admit_thread(); })) return 0;
    }
    if (debugger::is_attached() && with_box([this](Box&) { return heed_breakpoints(); })) return 0;
    return box_->address(box_->doors().enter);
  }

  // Whether mode `auto` lets the function at `site` in. The thread must have had its entrance().
  bool admits(u64 site) const {
    return !weighs() || Thread::current()->ledger.admits(site, prices_);
  }

  // Needs the lock.
  AddressMap<Account> accounts() const { return threads_.accounts(); }

  // Runs `action(box)` under the lock. A failure ends boxing for the whole process.
  template <class Action>
  Failure with_box(Action action) {
    const SignalsBlocked blocked;
    return change([&] { return action(*box_); });
  }

  // Runs `action(box, exits)` under the lock, even after boxing has ended.
  template <class Action>
  auto inspect(Action action) {
    const SignalsBlocked blocked;
    const std::lock_guard locked(own_->lock);
    return action(std::as_const(*box_), std::as_const(exits_));
  }

  // Allocates, and so takes no lock: a line that another thread adds meanwhile may be lost.
  void finish_perf_map() const { perf_map_.demangle(); }

  Stats statistics() {
    if (is_inherited()) return {};
    return inspect([this](const Box& box, const ExitLog&) {
      const Counts counts = threads_.total();
      return Stats{box.mode() == Mode::kernel ? kernel::gate_calls() : counts.gate_calls,
                   counts.side_exits, box.twin().code_end() - inherited_code_end_, 0};
    });
  }

 private:
  // A page that a fork leaves zeroed in the child.
  struct Own {
    std::atomic<u64> generation;
    Lock lock;
  };

  explicit Runtime(bool report_failures) : report_failures_(report_failures) {}

  static Failure out_of_memory() { return {ENOMEM, {"there is no memory left for a box"}}; }

  Failure open_box(Mode mode) {
    Box* box = new (PageAllocator<Box>().allocate(1)) Box(mode, tuning_, box_);
    const Failure failure = box->open(&on_exit);
    if (failure) return failure;
    box_ = box;
    debugger::announce(box->twin());
    return {};
  }

  Failure heed_breakpoints() {
    const bool changed = breakpoints_.has_new_ones(box_->twin(), box_->code());
    return changed ? box_->forget_translations() : Failure{};
  }

  template <class Action>
  Failure change(Action action) {
    const std::lock_guard locked(own_->lock);
    if (is_stopped()) return fail(ECANCELED, "boxing has ended in this process");
    const u64 epoch = box_->epoch();
    const Failure failure = unless_out_of_memory([&] {
      const Failure inheriting = is_inherited() ? take_over() : Failure{};
      changing_ = true;
      const Failure result = inheriting ? inheriting : action();
      if (wants_perf_map_) perf_map_.update(box_->twin());
      return result;
    });
    if (box_->epoch() != epoch && !is_inherited()) threads_.mark_stale();
    changing_ = false;
    if (failure) stop(failure);
    return failure;
  }

  // What the action had allocated is lost, but boxing ends then anyway.
  template <class Action>
  [[gnu::noinline]] static Failure unless_out_of_memory(Action action) {
    std::array<void*, 5> escape;
    Failure failure = out_of_memory();
    if (__builtin_setjmp(escape.data()) == 0) {
      out_of_memory_escape = escape.data();
      try {
        failure = action();
      } catch (const std::bad_alloc&) {  // Boost.Context's, for a thread's first entry
      }
    }
    out_of_memory_escape = nullptr;
    return failure;
  }

  void stop(const Failure& failure) {
    stopped_ = true;
    if (!report_failures_) return;
    print(2, "privbox: %s.\n  This process goes on natively. `privbox doctor` may say more.\n",
          failure.reason.data());
  }

  // What another thread of the parent was changing at the fork cannot be trusted, or destroyed. The
  // kernel gives a child no box, and a child seldom runs enough of its parent's code to be worth
  // verifying it all again.
  Failure take_over() {
    new (&threads_) Threads;
    new (&exits_) ExitLog;
    new (&breakpoints_) debugger::Breakpoints;
    new (&perf_map_) PerfMap;
    const bool reusable = !changing_ && box_->mode() == Mode::user;
    const Failure failure = reusable ? Failure{} : open_box(box_->mode());
    inherited_code_end_ = box_->twin().code_end();
    if (owner_pid_ != 0) owner_pid_ = system_call(SYS_getpid);
    own_->generation = ++generations_;
    return failure;
  }

  Failure admit_thread() {
    if (context.generation == own_->generation) return {};
    Thread* thread = Thread::current();
    threads_.add(thread != nullptr ? *thread : Thread::create());
    *pointer_to<u64>(context.floor) = box_->address(PRIVBOX_EMPTY);
    Thread::current()->ledger.give_ticks(box_->ticks_per_exit());
    context.generation = own_->generation;
    return {};
  }

  // A C thread can end while boxed, since nothing unwinds its way out.
  static void end_thread(void* runtime) {
    leave_box<kLeaveFinished>();
    opaque (&release_thread)(*static_cast<Runtime*>(runtime));
  }

  static void release_thread(Runtime& runtime) {
    if (Thread::current() == nullptr) return;
    const SignalsBlocked blocked;
    const std::lock_guard locked(runtime.own_->lock);
    if (context.generation == runtime.own_->generation) runtime.threads_.remove(*Thread::current());
    Thread::destroy_current();
  }

  static u64 on_exit(u64 reason) {
    Runtime& runtime = *get();
    const Exit exit = reason < kExitKinds ? static_cast<Exit>(reason) : Exit::untranslated;
    u64 door = 0;
    runtime.change([&] {
      runtime.admit_thread();
      return runtime.handle(exit, door);
    });
    if (door != 0) return door;
    context.inside = false;
    context.target = context.homes.pc;
    return runtime.box_->address(runtime.box_->doors().go_native);
  }

  // Leaves `door` at 0 if the thread is to stay out of the box.
  Failure handle(Exit exit, u64& door) {
    const u64 pc = context.homes.pc;
    if (exit == Exit::untranslated && box_->code().code_at(pc).empty()) exit = Exit::foreign;
    if (exit != Exit::forked && exit != Exit::refused && exit != Exit::debugger) {
      ++context.side_exits;
      exits_.add(pc, exit);
    }
    Failure failure;
    switch (exit) {
      case Exit::foreign: arrange_return(); return {};
      case Exit::untranslated: failure = box_->translate(pc, Box::kLazy); break;
      case Exit::flags: failure = box_->keep_flags_across_calls(); break;
      case Exit::relink:
        if (weigh_ticks(pc, failure) == Verdict::rests) return {};
        break;
      case Exit::forked: break;
      case Exit::debugger: failure = heed_breakpoints(); break;
      case Exit::refused:
        if (static_cast<i64>(context.homes.regs[rsp]) < 0) return {};
        // ENOENT is the first invoke after a fork, which change() has just made good.
        if (static_cast<i64>(context.target) == -ENOENT && refused_in_ != generations_) {
          refused_in_ = generations_;
          break;
        }
        return fail(static_cast<i64>(context.target), "the kernel refused to enter the box (%s)",
                    error_text(static_cast<i64>(context.target)));
      default:
        // The debugger expects its breakpoint where it put it, and then steps through native code.
        if (debugger::is_attached() && debugger::has_breakpoint(pc)) return {};
        context.target = exit == Exit::system_call ? system_call_thunk() : box_->step_thunk(pc);
        if (context.target != 0) door = box_->address(box_->doors().go_native);
        return {};
    }
    if (!failure) door = box_->address(box_->doors().resume);
    return failure;
  }

  // Code that loses is never optimised, so it goes on ticking and can be weighed again.
  Verdict weigh_ticks(u64 pc, Failure& failure) {
    Ledger& ledger = Thread::current()->ledger;
    const Verdict verdict = weighs() ? ledger.judge(prices_) : Verdict::gains;
    if (verdict == Verdict::gains) failure = box_->note_ticks(pc);
    ledger.give_ticks(box_->ticks_per_exit());
    return verdict;
  }

  // At the start of a function, the stack is aligned so, and its top is a translated return site.
  void arrange_return() {
    const u64 stack = context.homes.regs[rsp];
    if (stack % 16 != 8 || context.homes.pc < kPage || !box_->is_return_site(peek<u64>(stack)))
      return;
    *pointer_to<u64>(stack) =
        return_trampoline_for(peek<u64>(stack), box_->address(box_->doors().returned));
  }

  u64 system_call_thunk() {
    const Homes& homes = context.homes;
    switch (static_cast<i32>(homes.regs[rax])) {
      case SYS_clone:
      case SYS_clone3:
      case SYS_fork:
      case SYS_vfork: return box_->clone_thunk(homes.pc, &own_->generation);
      case SYS_rt_sigreturn: return 0;
      case SYS_arch_prctl:
        if (static_cast<i32>(homes.regs[rdi]) == ARCH_SET_FS) return 0;
        [[fallthrough]];
      default: return box_->step_thunk(homes.pc);
    }
  }

  static inline std::atomic<Runtime*> instance_;

  Own* own_ = new (PagePool::take(kPage)) Own{};
  Tuning tuning_ = requested_tuning();
  Prices prices_ = tuning_.weighs ? Prices::measure() : Prices{};
  Box* box_ = nullptr;
  Threads threads_;
  ExitLog exits_;
  debugger::Breakpoints breakpoints_;
  PerfMap perf_map_;
  bool wants_perf_map_ = PerfMap::is_wanted();
  pthread_key_t thread_key_{};
  i64 owner_pid_ = 0;
  u64 generations_ = 0;
  u64 refused_in_ = 0;
  u32 inherited_code_end_ = PRIVBOX_CODE;
  std::atomic<bool> changing_ = false;
  std::atomic<bool> stopped_ = false;
  bool report_failures_;
};

}  // namespace privbox::jit
