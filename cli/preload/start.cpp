// SPDX-License-Identifier: MIT
// Starts the runtime in a program that was not rebuilt, and with --all boxes main and each thread.
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <threads.h>

#include <privbox.hpp>
#include <string_view>

#include "protocol.hpp"
#include "request.hpp"

namespace privbox::preload {
namespace {

constinit Request the_request;
constinit decltype(Request::run_entry) request_words{};
constinit const char* batch_choice = nullptr;

// Not through unsetenv and setenv, which a shell defines for itself. The loader heeds the last.
char** find_variable(char** environment, std::string_view name) {
  char** found = nullptr;
  for (char** entry = environment; entry != nullptr && *entry != nullptr; ++entry) {
    if (sets(*entry, name)) found = entry;
  }
  return found;
}

// Returns whether the program has a value of its own, which stays.
bool take_library_from_environment() {
  char** entry = find_variable(environ, kPreloadVariable);
  if (entry == nullptr) return false;
  char* value = std::strchr(*entry, '=') + 1;
  const std::size_t length = std::strcspn(value, ":");
  std::copy_n(value, std::min(length, the_request.library.size() - 1), the_request.library.data());
  if (value[length] == '\0') return false;
  std::memmove(value, value + length + 1, std::strlen(value + length));
  return true;
}

void hide_request(char** environment, bool keeps_preload) {
  char** end = nullptr;
  int removed = 0;
  for (const char* name : {kRunVariable, keeps_preload ? kPaddingVariable : kPreloadVariable}) {
    char** entry = find_variable(environment, name);
    if (entry == nullptr) continue;
    for (end = entry; *end != nullptr; ++end) end[0] = end[1];
    ++removed;
  }
  if (removed == 2) *end = jit::pointer_to<char>(AT_IGNORE);
}

// Before the runtime's own initialiser, which would read PRIVBOX_MODE instead.
[[gnu::constructor(101)]] void take_request(int argc, char** argv, char** /*envp*/) {
  char** entry = find_variable(environ, kRunVariable);
  if (entry == nullptr) return;
  std::strncpy(the_request.run_entry.data(), *entry, the_request.run_entry.size() - 1);
  const bool keeps_preload = take_library_from_environment();
  hide_request(environ, keeps_preload);
  // An earlier constructor's setenv leaves the first array behind, where Go looks.
  if (char** first = argv + argc + 1; first != environ) hide_request(first, keeps_preload);
  request_words = the_request.run_entry;
  char* rest = std::strchr(request_words.data(), '=') + 1;
  const char* scope = strsep(&rest, " ");
  jit::mode_override = strsep(&rest, " ");
  batch_choice = rest;
  the_request.everything = std::string_view(scope).starts_with(kAll);
  the_request.profiled = std::string_view(scope).starts_with(kProfile);
  if (the_request.profiled) start_sampling();
  jit::is_preloaded = true;
  jit::boxes_everything = the_request.everything;
}

// Here, since a program with its own entry point never calls __libc_start_main.
const bool has_required_box = (jit::Process::get().require_box(), true);

using Main = int(int, char**, char**);
Main* program_main;

// Exit handlers and destructors are the program's code too.
int boxed_main(int argc, char** argv, char** envp) {
  jit::enter_box();
  return program_main(argc, argv, envp);
}

struct ThreadStart {
  void* (*routine)(void*);
  void* argument;
};

// The runtime's thread-specific destructor takes the thread out again.
void* boxed_thread(void* raw_start) {
  const ThreadStart start = *static_cast<ThreadStart*>(raw_start);
  std::free(raw_start);
  jit::enter_box();
  return start.routine(start.argument);
}

// Calls create(routine, argument), with a routine that enters the box first if that was asked for.
template <class Create>
int create_thread(void* (*routine)(void*), void* argument, Create create) {
  auto* start = the_request.everything ? static_cast<ThreadStart*>(std::malloc(sizeof(ThreadStart)))
                                       : nullptr;
  if (start == nullptr) return create(routine, argument);
  *start = {routine, argument};
  const int error = create(boxed_thread, start);
  if (error != 0) std::free(start);
  return error;
}

}  // namespace

const Request& request() { return the_request; }

void* find_next(const char* name) { return dlsym(RTLD_NEXT, name); }

}  // namespace privbox::preload

using namespace privbox::preload;

using StartMain = int(Main*, int, char**, void*, void*, void*, void*);

PRIVBOX_EXPORT int __libc_start_main(Main* main, int argc, char** argv, void* init, void* fini,
                                     void* loader_fini, void* stack_end) {
  privbox::jit::Process& process = privbox::jit::Process::get();
  // After the runtime, so that batching's atfork handlers can still have code translated.
  if (batch_choice != nullptr && privbox_start_batching != nullptr) {
    privbox::base::stats_line.batch = privbox_start_batching(batch_choice);
  }
  program_main = main;
  if (process.mode() != privbox::Mode::off) {
    if (the_request.everything) {
      main = boxed_main;
    } else {
      watch_system_calls(!process.is_required());
    }
  }
  return PRIVBOX_NEXT(StartMain, __libc_start_main)(main, argc, argv, init, fini, loader_fini,
                                                    stack_end);
}

PRIVBOX_EXPORT int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                  void* (*routine)(void*), void* argument) noexcept {
  using Create = int(pthread_t*, const pthread_attr_t*, void* (*)(void*), void*);
  return create_thread(routine, argument, [&](void* (*start)(void*), void* data) {
    return PRIVBOX_NEXT(Create, pthread_create)(thread, attributes, start, data);
  });
}

// An int comes back in the register that a pointer would.
PRIVBOX_EXPORT int thrd_create(thrd_t* thread, thrd_start_t routine, void* argument) {
  using Create = int(thrd_t*, void* (*)(void*), void*);
  auto* as_posix = privbox::jit::pointer_to<void*(void*)>(privbox::jit::address_of(routine));
  return create_thread(as_posix, argument, [&](void* (*start)(void*), void* data) {
    return PRIVBOX_NEXT(Create, thrd_create)(thread, start, data);
  });
}
