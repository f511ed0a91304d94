// SPDX-License-Identifier: MIT
// The one call by which the launcher of `privbox confine` hands a program to the monitor.
#pragma once

#include "start.hpp"

namespace privbox::monitor {

struct ConfinedProgram {
  Policy policy;
  int log_descriptor;
  bool network;
  u64 ignored_signals;  // besides those that the kernel says are
  u64 stack_size;
  Enter* enter;
  Entry* entry;  // gets `start`, with the texts copied into the domain's heap
  ProgramStart start;
  std::string_view texts;
};

// Returns its id, and puts the texts in place.
inline i64 make_program_domain(Monitor& monitor, ConfinedProgram& program, Error& error) {
  constexpr u64 kSpareHeap = u64{8} << 20;
  const Options options{.parent_files = true,
                        .network = program.network,
                        .heap_size = program.texts.size() + kSpareHeap,
                        .stack_size = program.stack_size};
  const Raised raised;
  const i64 id = create_domain(monitor, monitor.domains.host(), options, error);
  if (id < 0) return id;
  Domain& domain = monitor.domains.at(key_of(id));
  domain.program = true;
  monitor.dispositions.give_all_to(domain, program.ignored_signals);
  program.start.texts = pointer_to<char>(domain.home + kHomeSize);
  program.texts.copy(program.start.texts, program.texts.size());
  return id;
}

// Starts the monitor and runs the program as its only domain. Returns only if it cannot.
inline Error run_confined(ConfinedProgram program) {
  Error error{};
  if (start({program.enter, &program.policy, program.log_descriptor}, error) != 0) return error;
  const i64 id = make_program_domain(*running.monitor, program, error);
  if (id < 0 || admit(error) != 0) return error;
  const Letter<request::Run> letter{
      {word(id), address_of(program.entry), address_of(&program.start), sizeof program.start},
      address_of(&error)};
  gate(Op::run, &letter);
  return error;
}

}  // namespace privbox::monitor
