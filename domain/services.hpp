// SPDX-License-Identifier: MIT
// The definitions behind requests.hpp. They run in whoever asks, the host or a domain.
#pragma once

#include "inside/heap.hpp"
#include "start/start.hpp"

// glibc runs what these register when longjmp or a cancellation leaves the frame that holds it.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void _pthread_cleanup_push(_pthread_cleanup_buffer*, void (*)(void*), void*) noexcept;
extern "C" void _pthread_cleanup_pop(_pthread_cleanup_buffer*, int) noexcept;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace privbox::monitor {

// Out of line, so that a domain never computes the address of the host's thread variable.
[[gnu::noinline]] inline i64 prepare_host(Error& error) {
  if (host_thread != nullptr) return 0;
  return start(nullptr, error) != 0 ? -1 : admit_thread(error);
}

// A filter or a handler may jump out, past the domain that is running for this request.
inline i64 ask_from_host(Op op, const Request& request) {
  const auto leave = [](void* left) {
    const Request which{.a = address_of(left)};
    gate(Op::abandon, &which);
  };
  _pthread_cleanup_buffer on_jump;
  _pthread_cleanup_push(&on_jump, leave, const_cast<Request*>(&request));
  const i64 result = gate(op, &request);
  _pthread_cleanup_pop(&on_jump, 0);
  return result;
}

// privbox::compiled has these once, and not inline. NOLINTBEGIN(misc-definitions-in-headers)

// RDPKRU faults on a CPU without keys.
PRIVBOX_DOMAIN_SERVICE bool is_in_domain() {
  if (anchor.interception == Interception::none) return false;
  u32 rights = 0;
  asm volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
  return (rights & no_access(0)) != 0;
}

PRIVBOX_DOMAIN_SERVICE i64 ask(Op op, const Request& request) {
  if (is_in_domain()) return gate(op, &request);
  Error ignored;
  if (prepare_host(request.error != nullptr ? *request.error : ignored) != 0) return -1;
  return ask_from_host(op, request);
}

PRIVBOX_DOMAIN_SERVICE void abort_with(const Error& error) {
  say(error.what(), ".");
  if (!is_in_domain()) std::abort();
  system_call(SYS_tkill, system_call(SYS_gettid), SIGABRT);
  __builtin_trap();
}

PRIVBOX_DOMAIN_SERVICE Interception current_interception() { return anchor.interception; }

struct HeapErrand {
  inside::Home* home;
  u64 size;
  void* block;

  static i64 run(void* packet, void*) {
    auto& errand = *static_cast<HeapErrand*>(packet);
    if (errand.block != nullptr) {
      inside::release(*errand.home, errand.block);
    } else {
      errand.block = inside::allocate(*errand.home, errand.size);
    }
    return 0;
  }

  // The heap's records are the domain's to spoil, so only the domain follows them.
  bool send(u64 domain) {
    const i64 address = ask(Op::home, {.domain = domain});
    if (address <= 0) return false;
    home = pointer_to<inside::Home>(address);
    HeapErrand errand = *this;
    const i64 result =
        domain == 0 ? run(&errand, nullptr)
                    : ask(Op::call, {domain, address_of(&run), address_of(&errand), sizeof errand});
    block = errand.block;
    return result == 0;
  }
};

PRIVBOX_DOMAIN_SERVICE void* heap_allocate(u64 domain, u64 size) {
  HeapErrand errand{nullptr, size, nullptr};
  if (!errand.send(domain)) return nullptr;
  const u64 heap_size = ask(Op::home, {.domain = domain, .a = 1});
  const u64 offset = address_of(errand.block) - address_of(errand.home) - inside::kHomeSize;
  return offset < heap_size && size <= heap_size - offset && offset % 16 == 0 ? errand.block
                                                                              : nullptr;
}

PRIVBOX_DOMAIN_SERVICE void heap_release(u64 domain, void* block) {
  if (block != nullptr) HeapErrand{nullptr, 0, block}.send(domain);
}

inline u64 look_up(u64 domain, const char* name, bool is_library, Error& error) {
  inside::Lookup lookup;
  for (u64 at = 0; at < sizeof lookup; ++at) {
    *pointer_to<volatile char>(address_of(&lookup) + at) = 0;
  }
  const u64 length = (Writer(lookup.text) << (name != nullptr ? name : "")).size();
  if (length == 0 || name[length] != '\0') {
    fail(error, Cause::invalid, "the name of a library or a function has 1 to 1023 bytes");
    return 0;
  }
  const i64 home = ask(Op::home, {.domain = domain, .error = &error});
  if (home < 0) return 0;
  lookup.home = pointer_to<inside::Home>(home);
  lookup.machine = anchor.machine;
  lookup.is_library = is_library;
  if (ask(Op::call, {domain, address_of(&inside::look_up), address_of(&lookup), sizeof lookup,
                     is_library, &error}) != 0) {
    return 0;
  }
  lookup.text[sizeof lookup.text - 1] = '\0';
  if (lookup.result == 0) {
    fail(error, Cause::not_found, is_library ? "cannot load " : "cannot find ", name, ": ",
         lookup.text);
  }
  return lookup.result;
}

PRIVBOX_DOMAIN_SERVICE bool load_library(u64 domain, const char* name, Error& error) {
  return look_up(domain, name, true, error) != 0;
}

PRIVBOX_DOMAIN_SERVICE u64 find_function(u64 domain, const char* name, Error& error) {
  return look_up(domain, name, false, error);
}

// NOLINTEND(misc-definitions-in-headers)

}  // namespace privbox::monitor
