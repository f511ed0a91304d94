// SPDX-License-Identifier: MIT
// What the domains' monitor asks of the runtime.
#pragma once

#include "../../../base/box_and_domains.hpp"
#include "../signals/core_dumps.hpp"

namespace privbox::jit::for_monitor {

inline i64 run_outside(BoxServices::Job* job, void* data) {
  const Native<kLeaveOutside> scope;
  return opaque(job)(data);
}

inline i64 hold_translator(BoxServices::Job* job, void* data) {
  return Runtime::get()->let_monitor_patch(job, data);
}

inline void drop_stale_code(const char* reason) { Runtime::get()->heed_monitor(reason); }

inline void do_nothing(int, siginfo_t*, void*) {}

// The way back from a handler goes through the table, unless the box is as the signal found it.
inline void renew_thread(int signal, void* info, void* raw_frame) {
  if (!GlibcTls::is_current() || has_borrowed_context()) return;
  const SignalFrame frame(static_cast<siginfo_t*>(info), raw_frame);
  std::optional<Interruption> before = make_native(signal, frame);
  if (!before) return;
  before->box = nullptr;
  deliver(signal, frame.info(), raw_frame, Handler(address_of(&do_nothing)), &*before);
}

inline bool is_in_twin(u64 address) {
  const Box* box = &Runtime::get()->box();
  while (box != nullptr && !box->twin().contains(address)) box = box->inherited();
  return box != nullptr;
}

inline KernelAction wrap_action(int signal, KernelAction action) {
  action = for_kernel(signal, action);
  Runtime::get()->check_stubs();
  return action;
}

inline constexpr BoxServices kServices{&run_outside,     &remove_core_handlers, &hold_translator,
                                       &drop_stale_code, &renew_thread,         &is_in_twin,
                                       &wrap_action,     &for_program};

}  // namespace privbox::jit::for_monitor
