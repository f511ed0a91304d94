// SPDX-License-Identifier: MIT
// What `privbox doctor` found, for its text and its JSON alike.
#pragma once

#include <privbox/support.hpp>
#include <string>

#include "../base/batch_prices.hpp"

namespace privbox::cli {

struct VaultSupport {
  bool in_kernel = false;
  int create_error = 0;
  std::string create_reason;  // the kernel's words for it

  [[nodiscard]] bool available() const { return in_kernel && create_error == 0; }
  [[nodiscard]] std::string obstacle() const {
    return in_kernel ? create_reason : "the running kernel has no Privbox vault support";
  }
};

struct DomainSupport {
  std::string interception;  // "delegate" or "dispatch"; empty if there can be no domain
  std::string obstacle;      // the monitor's words, which hold the remedy

  [[nodiscard]] bool available() const { return !interception.empty(); }
};

struct Findings {
  Support support;
  base::Host host;
  bool emulated = false;
  std::string why_no_uring;  // empty if PRIVBOX_BATCH=auto takes it
  VaultSupport vault = {};
  DomainSupport domains = {};

  [[nodiscard]] const char* timing_label() const { return emulated ? "emulated" : "measured"; }
  [[nodiscard]] bool offers_uring() const { return why_no_uring.empty(); }
  [[nodiscard]] const char* back_end() const { return offers_uring() ? "uring" : "calls"; }

  [[nodiscard]] std::string back_end_reason() const {
    return offers_uring() ? "io_uring works here, and no seccomp filter is set" : why_no_uring;
  }

  // These are for the model's typical server.
  [[nodiscard]] base::BatchSpeedups batched() const {
    return base::project_batching(host, base::LoopWork::typical_request(host), host.null_call_ns);
  }

  [[nodiscard]] double back_end_speedup() const {
    return offers_uring() ? batched().uring : batched().calls;
  }

  [[nodiscard]] double boxed_speedup() const {
    const auto request = base::LoopWork::typical_request(host);
    const base::Projection here{base::Prices::on(host)};
    return here.speedup(request.work, request.work.boxed(request.user_ns));
  }
};

}  // namespace privbox::cli
