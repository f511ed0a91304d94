// SPDX-License-Identifier: MIT
// The definitions behind protocol/ask.hpp. They run in whoever asks, the host or a domain.
#pragma once

#include "inside/heap.hpp"
#include "inside/runtime.hpp"
#include "protocol/ask.hpp"
#include "start/start.hpp"

namespace privbox::monitor {

// Out of line, so that a domain never computes the address of the host's thread variable.
[[gnu::noinline]] inline i64 prepare_host(Error& error) {
  if (host_thread != nullptr) return 0;
  return start({&inside::enter}, error) != 0 ? -1 : admit(error);
}

// RDPKRU faults on a CPU without keys, and would leave a box.
template <class Tag>
bool Services<Tag>::is_in_domain() {
  if (in_box() || anchor.interception == Interception::none) return false;
  u32 rights = 0;
  asm volatile("rdpkru" : "=a"(rights) : "c"(0) : "rdx");
  return (rights & no_access(0)) != 0;
}

template <class Tag>
i64 Services<Tag>::send(Op op, const void* letter, Error* error) {
  if (is_in_domain()) return gate(op, letter);
  return outside_box([=] {
    Error ignored;
    return prepare_host(error != nullptr ? *error : ignored) != 0 ? -1 : send_from_host(op, letter);
  });
}

template <class Tag>
void Services<Tag>::abort_with(const Error& error) {
  say(error.what(), ".");
  if (!is_in_domain()) std::abort();
  system_call(SYS_tkill, system_call(SYS_gettid), SIGABRT);
  __builtin_trap();
}

template <class Tag>
Interception Services<Tag>::interception() {
  return anchor.interception;
}

struct HeapErrand {
  Home* home;
  u64 size;
  void* block;

  static i64 run(void* packet, void*) {
    auto& errand = *static_cast<HeapErrand*>(packet);
    if (errand.block != nullptr) {
      inside::Heap(*errand.home).release(errand.block);
    } else {
      errand.block = inside::Heap(*errand.home).allocate(errand.size);
    }
    return 0;
  }

  // The heap's records are the domain's to spoil, so only the domain follows them.
  bool send(u64 domain) {
    const i64 address = ask(request::FindHome{domain});
    if (address <= 0) return false;
    home = pointer_to<Home>(address);
    HeapErrand errand = *this;
    const i64 result =
        domain == 0
            ? run(&errand, nullptr)
            : ask(request::Run{domain, address_of(&run), address_of(&errand), sizeof errand});
    block = errand.block;
    return result == 0;
  }
};

template <class Tag>
void* Services<Tag>::allocate(u64 domain, u64 size) {
  HeapErrand errand{nullptr, size, nullptr};
  if (!errand.send(domain)) return nullptr;
  const u64 heap_size = ask(request::MeasureHeap{domain});
  const u64 offset = address_of(errand.block) - address_of(errand.home) - kHomeSize;
  return offset < heap_size && size <= heap_size - offset && offset % 16 == 0 ? errand.block
                                                                              : nullptr;
}

template <class Tag>
void Services<Tag>::release(u64 domain, void* block) {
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
  const i64 home = ask(request::FindHome{domain}, &error);
  if (home < 0) return 0;
  lookup.home = pointer_to<Home>(home);
  lookup.machine = anchor.machine;
  lookup.is_library = is_library;
  using Purpose = request::Run::Purpose;
  if (ask(request::Run{domain, address_of(&inside::look_up), address_of(&lookup), sizeof lookup,
                       is_library ? Purpose::load : Purpose::call},
          &error) != 0) {
    return 0;
  }
  lookup.text[sizeof lookup.text - 1] = '\0';
  if (lookup.result == 0) {
    fail(error, Cause::not_found, is_library ? "cannot load " : "cannot find ", name, ": ",
         lookup.text);
  }
  return lookup.result;
}

template <class Tag>
bool Services<Tag>::load_library(u64 domain, const char* name, Error& error) {
  return look_up(domain, name, true, error) != 0;
}

template <class Tag>
u64 Services<Tag>::find_function(u64 domain, const char* name, Error& error) {
  return look_up(domain, name, false, error);
}

}  // namespace privbox::monitor
