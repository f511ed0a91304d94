// SPDX-License-Identifier: MIT
// When batching starts in a process, and when it ends for good.
#include <dlfcn.h>

#include "../preload/protocol.hpp"
#include "batching.hpp"

namespace privbox::preload {
namespace {

constinit Choice requested;
constinit Relaxed<i64> owner;
constinit std::atomic<bool> has_ended;

constinit char cause[512]{};

void say_why() {
  complain("not batching ", program_invocation_name, ": ", cause,
           ".\n  It runs as it does without --batch.");
}

void before_fork() {
  ++forks_under_way;
  share_all_sockets();
}

void after_fork() { --forks_under_way; }

void after_fork_in_child() {
  forks_under_way = 0;
  owner = system_call(SYS_getpid);
  forget_watch();
}

}  // namespace

// dlsym is one of the functions that this library hides.
void* find_next(const char* name) {
  using Find = void*(void*, const char*);
  void* find = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
  if (std::string_view(name) == "dlsym") return find;
  // Not a tail call: RTLD_NEXT counts from the caller.
  void* volatile found = reinterpret_cast<Find*>(find)(RTLD_NEXT, name);
  return found;
}

bool is_batching() { return !has_ended.load(std::memory_order_acquire); }

bool owns_memory() { return owner == 0 || owner == system_call(SYS_getpid); }

void deliver_everything() {
  if (is_batching()) Process::deliver_all();
}

void share_all_sockets() {
  sockets.for_each_known([](int, Socket& socket) { socket.pass_through(); });
  deliver_everything();
}

void end_batching(const char* reason) {
  if (!is_batching() || !owns_memory()) return;
  Process::stop();
  share_all_sockets();
  stop_watch();
  // So that no lock is taken again: a filter may kill for the calls that put a signal off.
  sockets.for_each_known([](int, Socket& socket) {
    if (socket.late_error == 0) forget(socket);
  });
  if (has_ended.exchange(true)) return;
  Writer(cause) << reason;
  // Before the start, the program has no name yet.
  if (owner != 0) say_why();
}

void start_thread() {
  if (const Failure failure = Process::start_thread()) {
    report_failure(Process::choice(), failure);
    end_process(1);
  }
}

}  // namespace privbox::preload

using namespace privbox::preload;

FindBatchFigures* privbox_start_batching(const char* choice) {
  requested = choice_named(choice).value_or(Choice::off);
  owner = system_call(SYS_getpid);
  if (!is_batching()) say_why();
  Process::configure([] { return requested; });
  pthread_atfork(before_fork, after_fork, after_fork_in_child);
  return Process::figures;
}
