// SPDX-License-Identifier: MIT
// How the monitor's assembly gets its names, so that it has no number of its own for a layout.
#pragma once

#include <cstddef>

#include "gates.hpp"

// A function that only holds assembly, and is never called. Being inline, it is in a program only
// if the monitor's start is.
#define PRIVBOX_ASSEMBLY                                                      \
  [[gnu::visibility("hidden")]] __attribute__((naked, no_instrument_function, \
                                               no_stack_protector)) inline void

// NOLINTBEGIN(bugprone-macro-parentheses): they are names
#define PRIVBOX_SET(name, value) asm volatile(".set " #name ", %c0" : : "i"(i64(value)))
#define PRIVBOX_FIELD(type, field) PRIVBOX_SET(type.field, offsetof(type, field))
#define PRIVBOX_SAVED(name, index) PRIVBOX_SET(Context.name, offsetof(Context, regs) + 8 * index)
#define PRIVBOX_ARGUMENT(name, index) \
  PRIVBOX_SET(CallPacket.name, offsetof(CallPacket, arguments) + 8 * index)
// NOLINTEND(bugprone-macro-parentheses)

// `PLACE name` is what gates.hpp calls label::name. Each user ends with `.purgem PLACE`.
#define PRIVBOX_DEFINE_PLACE            \
  asm(".macro PLACE name\n"             \
      ".weak privbox_domain_\\name\n"   \
      ".hidden privbox_domain_\\name\n" \
      "privbox_domain_\\name\\():\n"    \
      ".endm")
