// SPDX-License-Identifier: MIT
// The monitor's parts, and which of them each one uses. Only start/entries.hpp knows where the
// Monitor is, and hands it on. No part can reach it, or a part that it was not given.
#pragma once

#include "confinement.hpp"
#include "descriptors.hpp"
#include "interceptor.hpp"
#include "mapped_files.hpp"
#include "signals/dispositions.hpp"

namespace privbox::monitor {

// A fork leaves this zeroed in the child.
struct Own {
  std::atomic<i64> pid;
  Lock lock;  // "the lock": for every change to a part; never held while other code runs
  Holds holds;
};

// The parts' large tables. They start as zeros, and cost memory only where they are used.
struct Tables {
  Domain domains[kKeys];
  Seat seats[kKeys][kMaxThreads];
  Region regions[Regions::kMost];
  MappedFiles mapped_files;
  std::atomic<u8> dispatched[1021];  // counts of system calls, by a hash of their address
};

struct Monitor;

// What the rules for clone need of the rooms after theirs.
struct Upcalls {
  void (*run_in)(Monitor&, Thread&, Frame&, u64 entry, void* packet, u64 size, u64 object);
  void (*serve)(Monitor&, Thread&, Frame&);
  Entry* spawn_thread;  // runs in the host, with a Birth as its object
};

struct Monitor {
  Tables& tables;
  Own& own;
  Descriptors& descriptors;
  Regions regions;
  Interceptor interceptor;
  Confinement confinement;
  const Upcalls upcalls;

  Lock& lock = own.lock;
  MappedFiles& mapped_files = tables.mapped_files;
  Threads threads{};
  Domains domains{tables.domains, lock, threads, regions};
  Dispositions dispositions{lock, threads, domains};
  std::atomic<bool> vault_refuses_domains = false;  // see loop/vault.hpp
};

// In the child of a fork, where `thread` is the only one left. It may be null.
inline void adopt_fork(Monitor& monitor, Thread* thread) {
  monitor.own.pid = system_call(SYS_getpid);
  monitor.threads.for_each([thread](Thread& other) {
    if (&other != thread) other.tid = 0;
  });
  if (thread == nullptr) return;
  thread->tid = static_cast<i32>(system_call(SYS_gettid));
  if (monitor.interceptor.intercept(*thread) != 0)
    give_up("it cannot intercept system calls after a fork");
}

}  // namespace privbox::monitor
