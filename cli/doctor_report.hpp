// SPDX-License-Identifier: MIT
// The text of `privbox doctor`, apart from its probes, so that tests can show it any machine.
#pragma once

#include <iomanip>
#include <ostream>
#include <string>

#include "doctor_findings.hpp"
#include "text.hpp"

namespace privbox::cli {

class DoctorReport {
 public:
  explicit DoctorReport(std::ostream& out) : out_(out) {}

  void print(const Findings& found) {
    const Support& s = found.support;
    out_ << "For ring 0\n";
    print_kernel(s);
    out_ << "For translated code\n";
    need("BMI2", s.bmi2, "", "Use Haswell, Excavator or later, and pass BMI2 through to a guest.");
    need("XSAVE", s.xsave, "", "Boot without noxsave, and pass XSAVE through to a guest.");
    need("glibc 2.35 or later", s.glibc_recent, s.glibc_version,
         "Use a newer distribution, such as Debian 12 or Ubuntu 22.04.");
    need("executable memory", s.executable_memory, "", kAllowNewCode);
    need("address space", s.address_space, "",
         "Raise LimitAS= or ulimit -v: the runtime reserves 620 MiB.");
    out_ << "This machine\n";
    line("PTI", s.pti ? "on: a box saves two page table switches on each system call"
                      : "off: system calls are cheaper, so a box saves less");
    line("SMEP", s.smep ? "on" : "off (not required)");
    line("SMAP", s.smap ? "on" : "off (not required)");
    line("PKU", s.pku ? "on" : "off (not required)");
    print_prices(found);
    out_ << "PRIVBOX_MODE\n";
    line("kernel", s.offers_kernel_mode() ? "available" : "not available");
    line("user", s.offers_user_mode() ? "available" : "not available");
    line("auto", s.offers_kernel_mode() ? "chooses kernel (ring 0)" : "chooses off (native)");
    print_batching(found);
    out_ << "For isolation\n";
    print_vault(found.vault);
    line("domains", found.domains.available() ? "available, by " + found.domains.interception
                                              : "not available: " + found.domains.obstacle);
  }

 private:
  void print_prices(const Findings& found) {
    const base::Host& host = found.host;
    line("safe RET", host.safe_ret ? "on: a box still pays the kernel's return thunks" : "off");
    line("branch predictors",
         host.thunks ? "apart: the kernel relies on thunks, so a box gets IBPB and STIBP"
                     : "shared: the kernel uses no thunks, and a box has what protects the kernel");
    if (host.legacy_ibrs) line("legacy IBRS", "on: a box's indirect branches are not predicted");
    if (host.full_calls) {
      line("gate calls", "full: a tracer or a filter's rule sees each read or write");
    } else if (host.filtered) {
      line("gate calls", "quick, if the seccomp filter allows them whatever their arguments");
    }
    if (host.audited) line("audit", "on: a quick call runs its hooks too");
    line("system call",
         std::to_string(host.null_call_ns) + " ns for getppid, " + found.timing_label());
    line("through the gate", std::to_string(base::Prices::on(host).gate_ns) + " ns, projected");
  }

  void print_batching(const Findings& found) {
    out_ << "PRIVBOX_BATCH\n";
    line("auto", "chooses " + std::string(found.back_end()) + ": " + found.back_end_reason());
    out_ << "Gain of a busy server like memcached, projected"
         << (found.emulated ? " from an emulator's timing, which no hardware has\n" : "\n");
    line("batched", gain(found.back_end_speedup()) + " with " + found.back_end() +
                        ", by `privbox run --batch` or <privbox/batch.hpp>");
    const char* proviso = found.support.offers_kernel_mode() ? "" : ", given mode kernel";
    line("boxed", gain(found.boxed_speedup()) + proviso);
    line("boxed, with calls", gain(found.batched().boxed_calls) + proviso);
  }

  void print_vault(const VaultSupport& vault) {
    line("vault", vault.available() ? "available" : "not available: " + vault.obstacle());
    if (vault.available()) return;
    line("", vault.in_kernel
                 ? remedy(vault.create_error, vault.create_reason, "privbox_vault_group")
                 : "Boot one with the Privbox patch and CONFIG_PRIVBOX_VAULT.");
  }

  void print_kernel(const Support& s) {
    const bool patched = s.abi_version.has_value();
    need("patched kernel", patched, patched ? "" : "the running kernel has no Privbox support",
         "Build one with `tools/kernel package` and boot it, or try one with tools/vm.");
    if (!patched) return;
    const bool same_abi = *s.abi_version == PRIVBOX_ABI_VERSION;
    need("ABI version " + std::to_string(PRIVBOX_ABI_VERSION), same_abi,
         same_abi ? "" : "the kernel's is " + std::to_string(*s.abi_version), kSameRelease);
    if (!same_abi) return;
    need("may create a box", s.create_error == 0, s.create_reason,
         remedy(s.create_error, s.create_reason, "privbox_group"));
  }

  static std::string remedy(int error, const std::string& reason, const std::string& sysctl) {
    const auto names = [&](const char* cause) { return reason.find(cause) != std::string::npos; };
    if (names("privbox_enabled")) return "As root: sysctl kernel.privbox_enabled=1";
    if (names("no new code")) return kAllowNewCode;
    if (names("locked down"))
      return "Boot without lockdown=, and without Secure Boot, which sets it.";
    if (error == EPERM || error == EACCES) {
      return "Set sysctl kernel." + sysctl + " to a group's number, and run in that group.\n" +
             std::string(kIndent, ' ') + "For a service or a container, see docs/operating.md.";
    }
    if (error == EPROTO) return kSameRelease;
    if (error == ENOMEM)
      return "Raise the limits on memory and address space: a box reserves 256 MiB.";
    return "Turn off what the reason names, or use another machine.";
  }

  void line(const std::string& name, const std::string& value) {
    out_ << "  " << std::left << std::setw(kIndent - 2) << name << value << '\n';
  }

  void need(const std::string& name, bool met, const std::string& detail,
            const std::string& remedy) {
    line(name, (met ? "yes" : "NO") + (detail.empty() ? "" : ": " + detail));
    if (!met) line("", remedy);
  }

  static constexpr int kIndent = 24;
  static constexpr const char* kAllowNewCode =
      "Lift MemoryDenyWriteExecute= or PR_SET_MDWE, or allow execmem in SELinux.";
  static constexpr const char* kSameRelease =
      "Build the kernel and the programs from the same release of Privbox.";
  std::ostream& out_;
};

}  // namespace privbox::cli
