// SPDX-License-Identifier: MIT
// `privbox doctor --json`.
#pragma once

#include <ostream>

#include "doctor_findings.hpp"
#include "text.hpp"

namespace privbox::cli {

class JsonObject {
 public:
  JsonObject& flag(const char* name, bool value) { return add(name, value ? "true" : "false"); }
  JsonObject& number(const char* name, long value) { return add(name, std::to_string(value)); }
  JsonObject& ratio(const char* name, double value) { return add(name, decimal(value, 3)); }
  JsonObject& object(const char* name, const JsonObject& value) { return add(name, value.str()); }

  JsonObject& text(const char* name, const std::string& value) {
    return add(name, (std::ostringstream() << std::quoted(printable(value))).str());
  }

  [[nodiscard]] std::string str() const { return "{" + fields_ + "}"; }

 private:
  JsonObject& add(const char* name, const std::string& value) {
    fields_ += (fields_.empty() ? "\"" : ",\"") + std::string(name) + "\":" + value;
    return *this;
  }

  std::string fields_;
};

inline JsonObject support_json(const Support& s) {
  return JsonObject()
      .number("abi_version", s.abi_version.value_or(0))
      .number("create_error", s.create_error)
      .text("create_reason", s.create_reason)
      .flag("bmi2", s.bmi2)
      .flag("xsave", s.xsave)
      .text("glibc_version", s.glibc_version)
      .flag("glibc_recent", s.glibc_recent)
      .flag("executable_memory", s.executable_memory)
      .flag("address_space", s.address_space)
      .flag("pti", s.pti)
      .flag("smep", s.smep)
      .flag("smap", s.smap)
      .flag("pku", s.pku);
}

inline JsonObject mode_json(const Findings& found) {
  return JsonObject()
      .flag("kernel", found.support.offers_kernel_mode())
      .flag("user", found.support.offers_user_mode())
      .text("auto", found.support.offers_kernel_mode() ? "kernel" : "off")
      .ratio("projected_speedup", found.boxed_speedup());
}

inline JsonObject prices_json(const Findings& found) {
  return JsonObject()
      .number("null_call_ns", found.host.null_call_ns)
      .text("null_call_label", found.timing_label())
      .flag("safe_ret", found.host.safe_ret)
      .flag("legacy_ibrs", found.host.legacy_ibrs)
      .flag("filtered", found.host.filtered)
      .flag("audited", found.host.audited)
      .flag("full_calls", found.host.full_calls)
      .flag("predictors_apart", found.host.thunks)
      .number("projected_gate_ns", base::Prices::on(found.host).gate_ns);
}

inline JsonObject batch_json(const Findings& found) {
  const base::BatchSpeedups speedups = found.batched();
  return JsonObject()
      .text("auto", found.back_end())
      .text("reason", found.back_end_reason())
      .ratio("projected_speedup", found.back_end_speedup())
      .object("projected_speedups", JsonObject()
                                        .ratio("uring", speedups.uring)
                                        .ratio("calls", speedups.calls)
                                        .ratio("boxed_calls", speedups.boxed_calls));
}

inline JsonObject vault_json(const VaultSupport& vault) {
  return JsonObject().flag("available", vault.available()).text("reason", vault.obstacle());
}

inline JsonObject domains_json(const DomainSupport& domains) {
  return JsonObject()
      .flag("available", domains.available())
      .text("reason", domains.obstacle)
      .text("intercept", domains.interception);
}

inline void print_json(std::ostream& out, const Findings& found) {
  const JsonObject all = JsonObject()
                             .object("support", support_json(found.support))
                             .object("prices", prices_json(found))
                             .object("mode", mode_json(found))
                             .object("batch", batch_json(found))
                             .object("vault", vault_json(found.vault))
                             .object("domains", domains_json(found.domains));
  out << all.str() << '\n';
}

}  // namespace privbox::cli
