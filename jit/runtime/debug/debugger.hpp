// SPDX-License-Identifier: MIT
// What gdb needs of the runtime, through its interface for generated code: a way to unwind out of
// the twin, and that breakpoints in the program's own code are honoured.
#pragma once

#include "unwind_table.hpp"

// gdb finds these two by name. They yield to those of another code generator in the same program.
asm(R"(
.ifndef __jit_debug_register_code
.pushsection .text.privbox_debugger, "axG", @progbits, privbox_debugger, comdat
.weak __jit_debug_register_code
.hidden __jit_debug_register_code
.type __jit_debug_register_code, @function
__jit_debug_register_code:
  .cfi_startproc
  ret
  .cfi_endproc
.size __jit_debug_register_code, . - __jit_debug_register_code
.section .data.privbox_debugger, "awG", @progbits, privbox_debugger, comdat
.weak __jit_debug_descriptor
.hidden __jit_debug_descriptor
.type __jit_debug_descriptor, @object
.p2align 3
__jit_debug_descriptor:
  .long 1, 0
  .quad 0, 0
.size __jit_debug_descriptor, . - __jit_debug_descriptor
.popsection
.endif
)");

namespace privbox::jit::debugger {

struct Entry {
  Entry* next;
  Entry* previous;
  const u8* file;
  u64 size;
};

struct Descriptor {
  u32 version;
  u32 action;
  Entry* relevant;
  Entry* first;
};

[[gnu::visibility("hidden")]] extern Descriptor descriptor asm("__jit_debug_descriptor");
[[gnu::visibility("hidden")]] void notify() asm("__jit_debug_register_code");

inline constexpr u8 kBreakpoint = 0xcc;

inline bool has_breakpoint(u64 pc) { return *pointer_to<const volatile u8>(pc) == kBreakpoint; }

// gdb keeps a breakpoint of its own there. strace, which is a tracer too, does not.
inline u64 telltale() { return address_of(&notify); }
inline bool is_attached() { return has_breakpoint(telltale()); }

// For good: a debugger may attach at any time, or read the table from a core dump.
inline void announce(const Twin& twin) {
  struct Announced {
    UnwindTable table;
    Entry entry;
  };
  auto* announced = new (PagePool::take(sizeof(Announced))) Announced{UnwindTable(twin), {}};
  const std::span<const u8> file = announced->table.file();
  Entry* entry = &announced->entry;
  *entry = {descriptor.first, nullptr, file.data(), file.size()};
  if (entry->next != nullptr) entry->next->previous = entry;
  constexpr u32 kRegister = 1;
  descriptor = {descriptor.version, kRegister, entry, entry};
  notify();
}

// A breakpoint that is there when its code is translated becomes a side exit. One that is set later
// has to be noticed, so that the code is translated again.
class Breakpoints {
 public:
  bool has_new_ones(const Twin& twin, CodeSource& code) {
    AddressMap<bool> now;
    bool found = false;
    twin.for_each_instruction([&](u64 pc, u32 /*start*/, u32 /*end*/) {
      if (code.code_at(pc).empty() || !has_breakpoint(pc)) return;
      now[pc] = true;
      found |= seen_.find(pc) == nullptr;
    });
    seen_ = std::move(now);
    return found;
  }

 private:
  AddressMap<bool> seen_;
};

}  // namespace privbox::jit::debugger
