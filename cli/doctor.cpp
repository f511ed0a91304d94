// SPDX-License-Identifier: MIT
#include <array>
#include <iostream>

#include "../base/host.hpp"
#include "commands.hpp"
#include "doctor_report.hpp"

namespace privbox::cli {
namespace {

bool is_emulated() {
  unsigned highest = 0;
  std::array<unsigned, 3> name{};
  __cpuid(0x40000000, highest, name[0], name[1], name[2]);
  return std::memcmp(name.data(), "TCGTCGTCGTCG", sizeof name) == 0;
}

std::string system_call_cost() {
  return std::to_string(base::kThoroughProbe.measure().null_call_ns) + " ns for getppid, " +
         (is_emulated() ? "emulated" : "measured");
}

}  // namespace

void add_doctor(CLI::App& app, int& /*status*/) {
  app.add_subcommand("doctor", "Say what this machine offers and lacks")->callback([] {
    DoctorReport(std::cout).print(probe_support(), system_call_cost());
  });
}

}  // namespace privbox::cli
