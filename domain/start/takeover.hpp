// SPDX-License-Identifier: MIT
// Makes a running process fit for domains, step by step.
#pragma once

#include "constants.hpp"
#include "hooks.hpp"
#include "host_code.hpp"
#include "host_signals.hpp"
#include "thread_variables.hpp"
#include "twin.hpp"

namespace privbox::monitor {

// Needs the lock. The hooks come before the scan, for a box's threads too, so that no code is made
// unseen in between.
inline i64 secure_host(Monitor& monitor, Error& error) {
  Regions& regions = monitor.regions;
  if (secure_twin(error) != 0 || patch_beside_box([&] { return hook_glibc(regions, error); }) != 0)
    return -1;
  take_signals(monitor.domains, monitor.dispositions);
  renew_box();
  const i64 result = patch_beside_box([&] {
    return clean_all_code(regions, monitor.mapped_files, error) != 0
               ? -1
               : hide_pointer_guard(regions, error);
  });
  if (result == 0) renew_box();
  return result;
}

// With every right, and with signals blocked.
inline i64 take_over(Monitor& monitor, Error& error) {
  system_call(SYS_prctl, PR_SET_DUMPABLE, 0);
  if (!copy_thread_variables()) return fail(error, Cause::out_of_memory, "there is no memory left");
  i64 result = 0;
  {
    const Locked locked(monitor.lock);
    take_signals(monitor.domains, monitor.dispositions);
    update_passing_calls(monitor.interceptor, monitor.domains);
  }
  if (!anchor.confines) update_other_threads(monitor.lock, monitor.dispositions);
  // The loader's lock comes first, as in dlopen. It also keeps the list of objects still.
  bool done = false;
  for_each_object([&](const HostObject&) {
    if (std::exchange(done, true)) return;
    const Locked locked(monitor.lock);
    if (!anchor.confines) {
      result = secure_host(monitor, error);
    } else {
      result = clean_objects(monitor.regions, monitor.confinement.policy.libc, error);
    }
    if (result == 0) publish_constants(monitor.regions);
  });
  if (result != 0) return result;
  const i64 clock_size = anchor.confines ? static_cast<i64>(monitor.confinement.policy.clock_size)
                                         : measure_clock_pages(error);
  if (clock_size < 0) return -1;
  tag(anchor.machine.vdso - clock_size, clock_size, PROT_READ, anchor.keys.constants);
  tag(address_of(&hidden_functions), kPage, kReadWrite, anchor.keys.constants);
  tag(address_of(&anchor), sizeof anchor, kReadWrite, anchor.keys.constants);
  return 0;
}

}  // namespace privbox::monitor
