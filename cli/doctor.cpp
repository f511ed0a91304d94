// SPDX-License-Identifier: MIT
#include <array>
#include <iostream>
#include <privbox/batch.hpp>

#include "../domain/protocol/machine.hpp"
#include "../kernel/abi/privbox_vault.h"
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

// The kernel looks at the image last, so an empty one meets every other check and creates nothing.
VaultSupport probe_vault() {
  privbox_vault_status status{};
  if (base::system_call(SYS_arch_prctl, ARCH_PRIVBOX_VAULT_STATUS, &status) != 0) return {};
  privbox_vault_create_args request{};
  request.abi_version = PRIVBOX_VAULT_ABI_VERSION;
  const auto error =
      static_cast<int>(-base::system_call(SYS_arch_prctl, ARCH_PRIVBOX_VAULT_CREATE, &request));
  if (error == EINVAL) return {true, 0, ""};
  request.reason[sizeof request.reason - 1] = '\0';
  return {true, error, request.reason[0] != '\0' ? request.reason : base::error_text(error)};
}

DomainSupport probe_domains() {
  monitor::Error error{};
  const auto way = monitor::check_machine(error) != 0 ? -1 : monitor::choose_interception(error);
  if (way < 0 || monitor::check_32_bit_calls(error) != 0) return {"", error.what()};
  const bool delegates = static_cast<monitor::Interception>(way) == monitor::Interception::delegate;
  return {delegates ? "delegate" : "dispatch", ""};
}

Findings examine() {
  Findings found{probe_support(), base::kThoroughProbe.measure(), is_emulated(), ""};
  if (const base::Failure failure = batch::why_no_uring()) {
    found.why_no_uring = failure.reason.data();
  }
  // After the timing: this may set the process's branch predictors apart.
  found.vault = probe_vault();
  found.domains = probe_domains();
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
