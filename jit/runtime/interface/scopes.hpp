// SPDX-License-Identifier: MIT
// Being boxed is a state of the thread, not of a stack frame. These scopes change it and change it
// back, so arguments, results and exceptions cross the edge as they cross any call.
#pragma once

#include <array>
#include <optional>
#include <type_traits>

#include "../../common/hints.hpp"
#include "services.hpp"

namespace privbox::jit {

// Where on its stack the thread changed state, so that a longjmp can find the state at its target.
struct Edges {
  struct alignas(16) Edge {  // stored at once, perhaps under the alignment check
    u64 stack;
    u64 site;  // of the tagged function, or kNative
  };
  static constexpr u64 kNative = 0;

  std::array<Edge, 6> edges;
  u32 depth;
  u32 entries;             // into the box, so far
  bool boxed_outside_all;  // it entered with no scope, as under `privbox run`

  // Returns the depth to go back to.
  u32 push(u64 stack, u64 site) {
    if (depth < edges.size()) edges[depth] = {stack, site};
    return depth++;
  }

  // True also while mode `auto` keeps the thread out.
  bool wants_box() const { return depth - 1 < edges.size() && edges[depth - 1].site != kNative; }

  u64 innermost_site() const {
    u32 index = recorded();
    while (index != 0 && edges[index - 1].site == kNative) --index;
    return index != 0 ? edges[index - 1].site : kNative;
  }

  u32 recorded() const { return depth < edges.size() ? depth : edges.size(); }

  // Drops the edges below `stack`. Says whether any went, and whether what remains is boxed.
  std::optional<bool> unwind_to(u64 stack) {
    u32 kept = recorded();
    while (kept != 0 && edges[kept - 1].stack <= stack) --kept;
    if (kept == recorded()) return std::nullopt;
    depth = kept;
    return kept == 0 ? boxed_outside_all : wants_box();
  }
};

// Not constinit, since callers that link privbox::compiled may be C++17.
inline thread_local Edges thread_edges [[gnu::tls_model("initial-exec")]] = {};

[[gnu::always_inline]] inline bool enter_box(u64 site = 0) {
  // Discovery has to see the call, since the thread arrives just after it.
  const Door door = opaque(prepare_entry(site));
  if (door != nullptr) door();
  return door != nullptr;
}

class Boxed {
 public:
  [[gnu::always_inline]] explicit Boxed(u64 site) : entered_(enter_box(site)) {
    if (entered_) depth_ = thread_edges.push(stack_pointer(), site);
  }
  Boxed(const Boxed&) = delete;
  [[gnu::always_inline]] ~Boxed() {
    if (!entered_) return;
    leave_box<kLeaveFinished>();
    thread_edges.depth = depth_;
  }

 private:
  bool entered_;
  u32 depth_ = 0;
};

template <Marker kMarker>
class Native {
 public:
  [[gnu::always_inline]] Native() : left_(leave_box<kMarker>()) {
    opened_ = left_ || thread_edges.wants_box();
    if (opened_) depth_ = thread_edges.push(stack_pointer(), Edges::kNative);
  }
  Native(const Native&) = delete;
  [[gnu::always_inline]] ~Native() {
    if (opened_) thread_edges.depth = depth_;
    if (left_) enter_box();
  }

 private:
  bool left_;
  bool opened_;
  u32 depth_ = 0;
};

template <class Body>
[[gnu::noinline]] decltype(auto) run_boxed(Body& body) {
  const Boxed scope(address_of(&call_body<Body>));
  return call_body(body);
}

// The runtime's own calls use kLeaveFinished, and so do not count as side exits.
template <Marker kMarker = kLeaveFinished, class Body>
[[gnu::noinline]] decltype(auto) run_natively(Body&& body) {
  const Native<kMarker> scope;
  return opaque(&call_body<std::remove_reference_t<Body>>)(body);
}

}  // namespace privbox::jit
