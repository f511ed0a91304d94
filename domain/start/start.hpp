// SPDX-License-Identifier: MIT
// Starts the monitor, when the first domain is made. All that can be refused is checked first.
#pragma once

#include "entries.hpp"
#include "state.hpp"
#include "takeover.hpp"

namespace privbox::monitor {

struct Setup {
  Enter* enter;
  // The rest is for `privbox confine`, whose process has a single thread, runs no host afterwards,
  // and may be unable to read /proc.
  const Policy* policy = nullptr;
  int log_descriptor = -1;
};

// glibc gives the kernel its restorer with any action.
inline u64 find_restorer() {
  struct sigaction probe {};
  Action real;
  sigaction(SIGSYS, nullptr, &probe);
  sigaction(SIGSYS, &probe, nullptr);
  system_call(SYS_rt_sigaction, SIGSYS, 0, &real, sizeof real.mask);
  return real.restorer;
}

inline i64 check_and_start(const Setup& setup, Error& error) {
  if (check_machine(error) != 0 || check_process(error) != 0) return -1;
  const i64 interception = choose_interception(error);
  if (interception < 0) return -1;
  if (setup.policy == nullptr) {
    const auto check = [&](const Mapping& mapping) { return check_mapping(mapping, error); };
    if (check_box(error) != 0 || check_32_bit_calls(error) != 0 ||
        for_each_mapping(error, check) != 0)
      return -1;
    if (const BoxServices* box = box_services) box->make_way();
  }
  link_gates();
  anchor.confines = setup.policy != nullptr;
  anchor.enter = address_of(setup.enter);
  anchor.restorer = find_restorer();
  anchor.machine = {getauxval(AT_SYSINFO_EHDR), getauxval(AT_HWCAP), getauxval(AT_HWCAP2),
                    getauxval(AT_MINSIGSTKSZ)};
  const auto end_thread = [](void*) { outside_box([] { return release_thread(), 0; }); };
  if (pthread_key_create(&thread_key, end_thread) != 0) {
    return fail(error, Cause::out_of_memory, "no thread-specific key is left");
  }

  const SignalsBlocked blocked;
  Monitor* monitor = make_monitor(anchor.confines ? *setup.policy : Policy{}, setup.log_descriptor,
                                  {&run_in, &serve, &spawn_host_thread}, error);
  if (monitor == nullptr) return -1;
  running = {monitor, &monitor->own, &monitor->descriptors};
  set_rights(0);
  const i64 result = take_over(*monitor, error);
  if (result == 0) anchor.interception = static_cast<Interception>(interception);
  set_rights(anchor.host_rights);
  watch_forks();
  return result;
}

// A failure is final: the process may be half changed, though it runs on as before.
inline i64 start(const Setup& setup, Error& error) {
  static Error failure;
  static const i64 result = check_and_start(setup, failure);
  if (result != 0) error = failure;
  return result;
}

}  // namespace privbox::monitor
