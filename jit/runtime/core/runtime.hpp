// SPDX-License-Identifier: MIT
// The state of a process that boxes: its box and its threads, across side exits and forks.
#pragma once

#include <pthread.h>

#include "../../../base/lock.hpp"
#include "../../../base/roll.hpp"
#include "../../common/hints.hpp"
#include "../debug/perf_map.hpp"
#include "../interface/scopes.hpp"
#include "../state/threads.hpp"
#include "box.hpp"
#include "side_exits.hpp"

namespace privbox::jit {

// Set among the loader's destructors at exit, after which it unmaps none of their objects.
constinit inline std::atomic<bool> loader_is_finishing = false;
[[gnu::destructor]] static void note_loader_finishing() { loader_is_finishing = true; }

class Runtime {
 public:
  // Null while the process runs natively. It is never destroyed: threads outlive exit handlers.
  static Runtime* get() { return instance_.load(std::memory_order_acquire); }

  // Only with figures does it log side exits and ask for the pid, which a filter may forbid.
  static Failure start(Mode mode, bool report_failures, bool keeps_figures) try {
    auto* runtime = new (PagePool::take(sizeof(Runtime))) Runtime(report_failures, keeps_figures);
    if (keeps_figures) runtime->owner_pid_ = system_call(SYS_getpid);
    if (system_call(SYS_madvise, address_of(runtime->own_), kPage, MADV_WIPEONFORK) != 0) {
      return fail(ENOSYS, "the kernel has no MADV_WIPEONFORK");
    }
    if (const int error = pthread_key_create(&runtime->thread_key_, &end_thread)) {
      return fail(error, "no thread-specific key is left");
    }
    UnloadWatch::call_at_unload(&on_unload);
    if (Failure failure = runtime->open_box(mode)) return failure;
    if (Failure failure = runtime->box_->attach()) return failure;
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

  bool sends_threads_out() const { return tuning_.weighs || tuning_.pace != 0; }

  // The door through which the calling thread can enter, or 0.
  u64 entrance() {
    if (is_stopped()) return 0;
    if (context.generation == 0 || context.generation != own_->generation) {
      // pthread_setspecific may allocate, which the holder of the lock must not.
      pthread_setspecific(thread_key_, this);
      const SignalsBlocked blocked;
      if (change([this] { return admit_thread(); })) return 0;
    }
    if (debugger::is_attached() &&
        with_box([this](Box& box) { return exits_.heed_breakpoints(box); }))
      return 0;
    return box_->address(box_->doors().enter);
  }

  // Whether mode `auto` lets any thread in now. `site` is 0 unless a tagged function is called.
  bool can_afford(u64 site) const { return !prices_ || own_->purse.admits(site != 0, *prices_); }

  // Whether mode `auto` lets the function at `site` in. The thread must have had its entrance().
  bool admits(u64 site) const {
    return !prices_ || Thread::current()->ledger.admits(site, *prices_);
  }

  // Needs the lock.
  AddressMap<Account> accounts() const { return threads_.accounts(); }

  // Runs `action(box)` under the lock. A failure ends boxing for the whole process.
  template <class Action>
  Failure with_box(Action action) {
    const SignalsBlocked blocked;
    return change([&] { return action(*box_); });
  }

  // Where a box could not be exact. Other threads leave at their next system call.
  void give_up(const Failure& why) {
    if (is_stopped()) return;
    with_box([&](Box& box) { return box.forget_translations(), why; });
  }

  // The domains' monitor changes code in place. Needs nothing of this thread's context.
  i64 let_monitor_patch(BoxServices::Job* patch, void* data) {
    const Locked locked(own_->lock);
    const i64 result = patch(data);
    is_patched_ = is_patched_ || result == 0;
    return result;
  }

  void heed_monitor(const char* reason_to_end) {
    is_patched_ = is_patched_ || reason_to_end != nullptr;
    const SignalsBlocked blocked;
    change([=] { return reason_to_end != nullptr ? fail(EPERM, reason_to_end) : Failure{}; });
  }

  // After a handler was set. One without a stub must not interrupt a box.
  void check_stubs() {
    if (!Handler::stubs_ran_out) return;
    give_up(fail(E2BIG, "the program has set more than ", kStubs, " different signal handlers"));
  }

  // Runs `action(box, exits)` under the lock, even after boxing has ended.
  template <class Action>
  auto inspect(Action action) {
    const SignalsBlocked blocked;
    const Locked locked(own_->lock);
    return action(std::as_const(*box_), exits_.log());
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
    // Whoever holds it runs natively with all signals blocked, so neither a side exit nor a handler
    // can ask for it again.
    Lock lock;
    Purse purse;
  };

  Runtime(bool report_failures, bool keeps_figures)
      : keeps_figures_(keeps_figures), report_failures_(report_failures) {}

  static Failure out_of_memory() { return {ENOMEM, {"there is no memory left for a box"}}; }

  Failure open_box(Mode mode) {
    Box* box = new (PagePool::take(sizeof(Box))) Box(mode, tuning_, box_);
    const Failure failure = box->open(&on_exit);
    if (failure) return failure;
    box_ = box;
    debugger::announce(box->twin());
    return {};
  }

  template <class Action>
  Failure change(Action action) {
    const Locked locked(own_->lock);
    if (is_stopped()) return fail(ECANCELED, "boxing has ended in this process");
    const u64 epoch = box_->epoch();
    const Failure failure = unless_out_of_memory([&] {
      Failure result = is_inherited() ? take_over() : Failure{};
      changing_ = true;
      if (!result && is_patched_) result = forget_patched_code();
      if (!result) result = action();
      if (wants_perf_map_) perf_map_.update(box_->twin());
      return result;
    });
    if ((failure || box_->epoch() != epoch) && !is_inherited()) threads_.mark_stale();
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

  [[gnu::cold, gnu::noinline]] Failure forget_patched_code() {
    is_patched_ = false;
    return box_->forget_translations();
  }

  void stop(const Failure& failure) {
    stopped_ = true;
    if (!report_failures_) return;
    complain(failure.reason.data(),
             ".\n  This process goes on natively. `privbox doctor` may say more.");
  }

  // What another thread of the parent was changing at the fork cannot be trusted, or destroyed.
  Failure take_over() {
    new (&threads_) Threads;
    stacks_.note_fork();
    new (&exits_) SideExits(&own_->generation, prices_, own_->purse, keeps_figures_);
    new (&perf_map_) PerfMap;
    const Failure failure = changing_ ? open_box(box_->mode()) : Failure{};
    box_->note_fork();
    inherited_code_end_ = box_->twin().code_end();
    if (keeps_figures_) owner_pid_ = system_call(SYS_getpid);
    own_->generation = ++generations_;
    return failure;
  }

  Failure admit_thread() {
    if (context.generation == own_->generation) return {};
    if (Failure failure = box_->attach()) return failure;
    roll.note_boxed();
    Thread* thread = Thread::current();
    threads_.add(thread != nullptr ? *thread : Thread::create(stacks_));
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
    const Locked locked(runtime.own_->lock);
    if (runtime.is_inherited()) runtime.stacks_.note_fork();
    if (context.generation == runtime.own_->generation) {
      unless_out_of_memory([&] { return runtime.threads_.remove(*Thread::current()), Failure{}; });
    }
    Thread::destroy_current(runtime.stacks_);
  }

  static void on_unload(u32 slot) {
    UnloadWatch::run_own_fini(slot);
    if (!loader_is_finishing) run_natively([slot] { get()->forget_object(slot); });
  }

  void forget_object(u32 slot) {
    const SignalsBlocked blocked;
    Range object;
    {
      const Locked locked(own_->lock);
      object = UnloadWatch::release(slot);
    }
    change([&] { return box_->forget_object(object), Failure{}; });
  }

  // A seccomp filter may answer the call with SIGSYS, which would kill if it were blocked.
  void change_action_for_box() {
    constexpr u64 kSyscallLength = 2;
    const SystemCall call = pending_system_call();
    context.homes.regs[rax] = change_action(call, [&](u64 action) {
      u64 mask = context.signal_mask | ~signal_bit(SIGSYS);
      system_call(SYS_rt_sigprocmask, SIG_SETMASK, address_of(&mask), address_of(&mask), 8);
      const auto& arguments = call.arguments;
      const i64 result = system_call(call.number, arguments[0], action, arguments[2], arguments[3]);
      system_call(SYS_rt_sigprocmask, SIG_SETMASK, address_of(&mask), 0, 8);
      return result;
    });
    context.homes.regs[rcx] = context.homes.pc += kSyscallLength;
    check_stubs();
  }

  // In mode `auto` the child of a fork pays for no box until it has shown a need of its own.
  bool keeps_child_out(Exit exit) const {
    return prices_ && context.generation != own_->generation &&
           (exit == Exit::forked || exit == Exit::refused);
  }

  static u64 on_exit(u64 reason) {
    Runtime& runtime = *get();
    const Exit exit = reason < kExitKinds ? static_cast<Exit>(reason) : Exit::untranslated;
    u64 door = 0;
    if (!runtime.keeps_child_out(exit)) {
      runtime.change([&] {
        const Failure failure = runtime.admit_thread();
        return failure ? failure : runtime.exits_.handle(*runtime.box_, exit, door);
      });
    }
    if (exit == Exit::system_call && pending_system_call().number == SYS_rt_sigaction) {
      runtime.change_action_for_box();
    }
    if (door != 0 && !runtime.is_stopped()) return door;
    context.inside = false;
    context.target = context.homes.pc;
    return runtime.box_->address(runtime.box_->doors().go_native);
  }

  static inline std::atomic<Runtime*> instance_;

  bool keeps_figures_;
  Own* own_ = new (PagePool::take(kPage)) Own{};
  Tuning tuning_ = requested_tuning();
  std::optional<Prices> prices_ = tuning_.weighs ? std::optional(measure_prices()) : std::nullopt;
  Box* box_ = nullptr;
  Threads threads_;
  RuntimeStacks stacks_;
  SideExits exits_{&own_->generation, prices_, own_->purse, keeps_figures_};
  PerfMap perf_map_;
  bool wants_perf_map_ = PerfMap::is_wanted();
  pthread_key_t thread_key_{};
  i64 owner_pid_ = 0;
  u64 generations_ = 0;
  u32 inherited_code_end_ = PRIVBOX_CODE;
  std::atomic<bool> changing_ = false;
  std::atomic<bool> is_patched_ = false;  // by the domains' monitor
  std::atomic<bool> stopped_ = false;
  bool report_failures_;
};

}  // namespace privbox::jit
