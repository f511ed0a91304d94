// SPDX-License-Identifier: MIT
// privbox::c: the runtime, with its interface for C and for shared libraries.
#define PRIVBOX_STARTS_ON_DEMAND
#include <privbox.h>

#include <privbox.hpp>

#include "../jit/runtime/interface/module_services.hpp"

namespace jit = privbox::jit;

extern "C" [[gnu::weak, gnu::visibility("hidden")]] char privbox_h_is_included;

namespace {

constexpr int kUnchanged = -1;

// C has no initialiser to hang on a tag.
const bool started_for_c =
    jit::opaque(&privbox_h_is_included) != nullptr && (jit::start_when_ready(), true);

[[gnu::always_inline]] inline int open_scope(bool changed, jit::u64 site, jit::u64 stack) {
  return changed ? static_cast<int>(jit::thread_edges.push(stack, site)) : kUnchanged;
}

[[gnu::always_inline]] inline int begin_box(jit::u64 site, jit::u64 stack) {
  return open_scope(jit::enter_box(site), site, stack);
}

[[gnu::always_inline]] inline int begin_outside(jit::u64 stack) {
  return open_scope(jit::leave_box<jit::kLeaveOutside>() || jit::thread_edges.wants_box(),
                    jit::Edges::kNative, stack);
}

// A library's initialisers may run before the program's.
void add_module(jit::u64 marked_start, jit::u64 marked_end) {
  jit::run_natively([=] {
    jit::start_when_ready();
    jit::Process::get();
    jit::prepare_marked_functions(marked_start, marked_end);
  });
}

}  // namespace

int privbox_load_address(void (*function)()) {
  return -jit::run_natively([function] {
    jit::start_when_ready();
    return jit::Process::get().prepare(jit::address_of(function)).code;
  });
}

// The edge lies just below the caller's frame, in which a setjmp is outside the scope.
[[gnu::noinline]] int privbox_begin_box() {
  return begin_box(jit::address_of(__builtin_return_address(0)),
                   jit::address_of(__builtin_dwarf_cfa()) - 1);
}

void privbox_end_box(const int* scope) {
  if (*scope == kUnchanged) return;
  jit::leave_box<jit::kLeaveFinished>();
  jit::thread_edges.depth = *scope;
}

int privbox_begin_outside() { return begin_outside(jit::address_of(__builtin_dwarf_cfa()) - 1); }

void privbox_end_outside(const int* scope) {
  if (*scope == kUnchanged) return;
  jit::thread_edges.depth = *scope;
  jit::enter_box();
}

const jit::ModuleServices privbox_module_services_1{
    .add_module = add_module,
    .load = privbox_load_address,
    .prepare_or_end = jit::prepare_or_end,
    .begin_box = [](jit::u64 site, jit::u64 stack) { return begin_box(site, stack); },
    .end_box = privbox_end_box,
    .begin_outside = [](jit::u64 stack) { return begin_outside(stack); },
    .end_outside = privbox_end_outside,
    .mode = privbox::mode,
    .statistics = privbox::stats,
    .save_images = privbox::save_image};
