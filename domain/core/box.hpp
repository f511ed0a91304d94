// SPDX-License-Identifier: MIT
// How the monitor keeps out of a box's way. Without a box, each of these just runs the job.
#pragma once

#include "../../base/box_and_domains.hpp"

namespace privbox::monitor {

using namespace base;

template <class Job>
i64 hand_to_box(i64 (*BoxServices::*service)(BoxServices::Job*, void*), Job& job) {
  // Volatile, or the translator would follow it into the monitor.
  BoxServices::Job* volatile run = [](void* data) -> i64 { return (*static_cast<Job*>(data))(); };
  const BoxServices* box = box_services;
  return box != nullptr ? (box->*service)(run, &job) : run(&job);
}

// The monitor never runs translated: a twin can have no WRPKRU.
template <class Job>
i64 outside_box(Job job) {
  return in_box() ? hand_to_box(&BoxServices::run_natively, job) : job();
}

// Needs the lock. The job returns 0 if it has patched the host's code.
template <class Job>
i64 patch_beside_box(Job job) {
  return hand_to_box(&BoxServices::hold_translator, job);
}

}  // namespace privbox::monitor
