// SPDX-License-Identifier: MIT
// A signal's action as the program set it, and as the kernel holds it. The kernel gets a stub that
// stands for one handler for good. So the runtime keeps no table by signal that a vfork child could
// change, and whoever finds a stub may call it, or put it back, as if it were the handler.
#pragma once

#include <csignal>

#include "../../../base/box_and_domains.hpp"
#include "../../common/stubs.hpp"
#include "../../discover/mappings.hpp"

// The words are each stub's handler, and then on_signal. In a signal frame the siginfo lies 304
// bytes after the context; with any other arguments, this is a plain call of the handler.
PRIVBOX_STUBS(privbox_signal_stubs, 1025, R"(
  lea 304(%rdx), %rax
  cmp %rax, %rsi
  jne 1f
  mov %rsp, %rcx
  jmp *privbox_signal_stubs_words + 8 * 1024(%rip)
1:lea privbox_signal_stubs_words(%rip), %rax
  mov (%rax, %r8, 8), %rax
  btr $63, %rax
  jmp *%rax)");

namespace privbox::jit {

constexpr u64 signal_bit(int signal) { return u64{1} << ((signal - 1) & 63); }

// A handler of the program's.
class Handler {
 public:
  explicit Handler(u64 word) : word_(word) {}
  Handler(u64 function, bool unblocks) : word_(function | (unblocks ? kUnblocks : 0)) {}

  static Handler of_stub(u32 index) {
    return Handler(__atomic_load_n(&privbox_signal_stubs_words[index], __ATOMIC_ACQUIRE));
  }
  static std::optional<Handler> behind(u64 stub) {
    const std::optional<u32> index = stub_index(privbox_signal_stubs, stub);
    return index ? std::optional(of_stub(*index)) : std::nullopt;
  }

  u64 word() const { return word_; }
  u64 function() const { return word_ & ~kUnblocks; }
  // With SA_NODEFER the kernel would pile every queued instance on the runtime's small stack. So it
  // is not told, and the signal is unblocked once the thread is on the program's.
  bool unblocks() const { return (word_ & kUnblocks) != 0; }

  // 0 once all are taken.
  u64 stub() const {
    for (u32 index = 0; index < kStubs; ++index) {
      std::atomic_ref<u64> slot(privbox_signal_stubs_words[index]);
      u64 taken = slot.load();
      if ((taken == 0 && slot.compare_exchange_strong(taken, word_)) || taken == word_) {
        return stub_address(privbox_signal_stubs, index);
      }
    }
    stubs_ran_out = true;
    return 0;
  }

  static u64& wrapper() { return privbox_signal_stubs_words[kStubs]; }
  static inline std::atomic<bool> stubs_ran_out;

 private:
  static constexpr u64 kUnblocks = u64{1} << 63;
  u64 word_;
};

// The hidden handler of core_dumps.hpp, and a bit for each signal that gets it.
constinit inline u64 core_handler = 0;
constinit inline u64 dumping_signals = 0;

inline bool is_core_handler(u64 handler) { return handler != 0 && handler == core_handler; }

// For a signal whose action is the default one.
inline void install_core_handler(int signal) {
  if (signal <= 0 || signal >= NSIG || (dumping_signals & signal_bit(signal)) == 0) return;
  constexpr u64 kHasRestorer = 0x04000000;  // required, though this handler needs none
  const KernelAction action{core_handler, SA_SIGINFO | SA_RESETHAND | SA_ONSTACK | kHasRestorer, 0,
                            ~u64{0}};
  system_call(SYS_rt_sigaction, signal, address_of(&action), 0, 8);
}

inline KernelAction for_program(KernelAction action) {
  if (is_core_handler(action.handler)) return {};
  if (const std::optional<Handler> handler = Handler::behind(action.handler)) {
    action.handler = handler->function();
    if (handler->unblocks()) action.flags |= SA_NODEFER;
  }
  return action;
}

// An action may pass through this more than once.
inline KernelAction for_kernel(int signal, KernelAction action) {
  constexpr i64 kLastDisposition = 2;  // SIG_ERR, SIG_DFL, SIG_IGN, SIG_HOLD
  action = for_program(action);
  const bool is_function = static_cast<i64>(action.handler) > kLastDisposition;
  if (!is_function || Handler::wrapper() == 0) return action;
  const bool unblocks = (action.flags & SA_NODEFER) != 0 && (action.mask & signal_bit(signal)) == 0;
  if (const u64 stub = Handler(action.handler, unblocks).stub()) {
    action.handler = stub;
    if (unblocks) action.flags &= ~u64{SA_NODEFER};
  }
  return action;
}

// The program's rt_sigaction. `make(action)` makes the call with that second argument.
template <class Make>
i64 change_action(const SystemCall& call, Make make) {
  const auto signal = static_cast<int>(call.arguments[0]);
  const u64 action = call.arguments[1];
  const u64 old = call.arguments[2];
  const bool sets = can_read(action, sizeof(KernelAction));
  const KernelAction wrapped =
      sets ? for_kernel(signal, peek<KernelAction>(action)) : KernelAction{};
  const i64 result = make(sets ? address_of(&wrapped) : action);
  if (result != 0) return result;
  if (sets && wrapped.handler == 0) install_core_handler(signal);
  if (old != 0) {
    const KernelAction shown = for_program(peek<KernelAction>(old));
    std::memcpy(pointer_to<void>(old), &shown, sizeof shown);
  }
  return 0;
}

}  // namespace privbox::jit
