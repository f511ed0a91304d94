// SPDX-License-Identifier: MIT
// privbox::c: the C interface, over the same headers.
#include <privbox.h>

#include <privbox.hpp>

namespace jit = privbox::jit;

namespace {

constexpr int kUnchanged = -1;

// The edge lies just below the caller's frame, in which a setjmp is outside the scope.
[[gnu::always_inline]] inline int open_scope(bool changed, jit::u64 site) {
  return changed ? static_cast<int>(
                       jit::thread_edges.push(jit::address_of(__builtin_dwarf_cfa()) - 1, site))
                 : kUnchanged;
}

}  // namespace

int privbox_load_address(void (*function)()) {
  return -jit::run_natively(
      [function] { return jit::Process::get().prepare(jit::address_of(function)).code; });
}

[[gnu::noinline]] int privbox_begin_box() {
  const jit::u64 site = jit::address_of(__builtin_return_address(0));
  return open_scope(jit::enter_box(site), site);
}

void privbox_end_box(const int* scope) {
  if (*scope == kUnchanged) return;
  jit::leave_box<jit::kLeaveFinished>();
  jit::thread_edges.depth = *scope;
}

int privbox_begin_outside() {
  return open_scope(jit::leave_box<jit::kLeaveOutside>() || jit::thread_edges.wants_box(),
                    jit::Edges::kNative);
}

void privbox_end_outside(const int* scope) {
  if (*scope == kUnchanged) return;
  jit::thread_edges.depth = *scope;
  jit::enter_box();
}

int privbox_inside() { return privbox::inside() ? 1 : 0; }

const char* privbox_mode() { return jit::name_of(privbox::mode()); }

void privbox_get_stats(privbox_stats* stats) {
  const privbox::Stats own = privbox::stats();
  *stats = {own.gate_calls, own.side_exits, own.translated_bytes, own.startup_us};
}

int privbox_save_image(const char* path) { return privbox::save_image(path); }
