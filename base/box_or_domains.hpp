// SPDX-License-Identifier: MIT
// A process has a box or domains, not both: the box makes code at run time that the domains'
// monitor never sees. Whichever comes second finds out here, and neither links the other.
#pragma once

#include <atomic>
#include <cstdint>

namespace privbox::base {

// Set by the box's runtime. Ends boxing, or returns why it must not.
constinit inline std::atomic<const char* (*)()> end_boxing = nullptr;
constinit inline std::atomic<bool> has_domains = false;

// A box's code stays mapped, and has no unwind tables. Where an instruction of it starts at or
// shortly before an address, or 0.
constinit inline std::atomic<std::uint64_t (*)(std::uint64_t)> box_instruction_before = nullptr;

// Code in a domain cannot read the runtime's variables, so what the runtime wraps goes straight on.
// The monitor sets this in the thread variables of each domain.
[[gnu::tls_model("initial-exec")]] constinit inline thread_local bool runs_in_domain = false;

// The definitions that interpose.hpp hides, on a page that the monitor lets domains read.
struct alignas(4096) HiddenFunctions {
  std::atomic<void*> at[128];
};
constinit inline HiddenFunctions hidden_functions{};

inline const char* make_way_for_domains() {
  has_domains = true;
  const char* why = end_boxing != nullptr ? end_boxing.load()() : nullptr;
  has_domains = why == nullptr;
  return why;
}

}  // namespace privbox::base
