// SPDX-License-Identifier: MIT
// The callables that a domain's maker keeps for as long as the domain lives: filters and callbacks.
#pragma once

#include <new>
#include <utility>

#include "ask.hpp"

namespace privbox::monitor {

struct KeptLink {
  KeptLink* next;
  void (*destroy)(KeptLink*);
};

// In the heap of whoever installs it.
template <class T>
struct Kept : KeptLink {
  static_assert(alignof(T) <= 16, "A filter or a callback can be aligned to 16 bytes at most.");

  static Kept* make(T&& value, Error& error) {
    void* room = Services<>::is_in_domain() ? Services<>::allocate(0, sizeof(Kept))
                                            : ::operator new(sizeof(Kept), std::nothrow);
    if (room != nullptr) return new (room) Kept{{nullptr, &free}, std::move(value)};
    error = {Cause::out_of_memory, 0, nullptr, "there is no room for the filter or the callback"};
    return nullptr;
  }

  static void free(KeptLink* link) {
    static_cast<Kept*>(link)->~Kept();
    if (Services<>::is_in_domain()) return Services<>::release(0, link);
    ::operator delete(link);
  }

  T value;
};

struct KeptList {
  void keep_if(bool installed, KeptLink* link) {
    if (!installed) return link->destroy(link);
    link->next = __atomic_exchange_n(&first, link, __ATOMIC_RELAXED);
  }

  void destroy_all() {
    while (first != nullptr) {
      KeptLink* link = std::exchange(first, first->next);
      link->destroy(link);
    }
  }

  KeptLink* first = nullptr;
};

// No exception can pass through the monitor.
template <class Body>
i64 unless_thrown([[maybe_unused]] i64 otherwise, Body body) {
#ifdef __cpp_exceptions
  try {
    return body();
  } catch (...) {
    return otherwise;
  }
#else
  return body();
#endif
}

}  // namespace privbox::monitor
