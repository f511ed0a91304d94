// SPDX-License-Identifier: MIT
#include <array>
#include <iostream>
#include <privbox/batch.hpp>

#include "commands.hpp"
#include "doctor_json.hpp"
#include "doctor_report.hpp"

namespace privbox::cli {
namespace {

bool is_emulated() {
  unsigned highest = 0;
  std::array<unsigned, 3> name{};
  __cpuid(0x40000000, highest, name[0], name[1], name[2]);
  return std::memcmp(name.data(), "TCGTCGTCGTCG", sizeof name) == 0;
}

Findings examine() {
  Findings found{probe_support(), base::kThoroughProbe.measure(), is_emulated(), ""};
  if (const base::Failure failure = batch::why_no_uring()) {
    found.why_no_uring = failure.reason.data();
  }
  return found;
}

}  // namespace

void add_doctor(CLI::App& app, int& /*status*/) {
  auto* command = app.add_subcommand("doctor", "Say what this machine offers and lacks");
  const auto* json = command->add_flag("--json")->description("Print one JSON object");
  command->callback([json] {
    if (*json) return print_json(std::cout, examine());
    DoctorReport(std::cout).print(examine());
  });
}

}  // namespace privbox::cli
