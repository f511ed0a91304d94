// SPDX-License-Identifier: MIT
// A vault's gate is in the LDT, and takes a far call from any code on a thread that is attached. It
// turns back a caller whose PKRU has no_write(0), as every domain's has. An older kernel's does
// not, so the monitor tries that once before it relies on it.
#pragma once

#include "../core/gates.hpp"
#include "../core/monitor.hpp"

namespace privbox::monitor {

inline constexpr u32 kVaultGate = 7;
inline constexpr int kAttachToVault = 0x7012;

inline bool has_vault() {
  u32 rights = 0;
  bool present = false;
  asm volatile("lar %k2, %0" : "+r"(rights), "=@ccz"(present) : "r"(kVaultGate));
  return present && (rights & 0x1f00) == 0x0c00;
}

// On an attached thread. No vault has this privcall. Out of line, since the gate clears every
// register that a function may change.
[[gnu::noinline]] inline i64 knock_as_domain() {
  const u32 target[] = {0, kVaultGate};
  i64 number = -1;
  i64 status = 0;
  const SignalsBlocked blocked;
  set_rights(no_write(0));
  asm volatile("lcall *(%2)"
               : "+a"(number), "=d"(status)
               : "b"(target)
               : "rcx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
  set_rights(0);
  return status;
}

// Whether a domain could make a privcall on this thread. A thread attaches only in the host, so the
// answer holds until it has been there again.
inline bool is_vault_open(Monitor& monitor) {
  if (monitor.vault_refuses_domains.load(std::memory_order_relaxed) || !has_vault()) return false;
  const i64 attached = system_call(SYS_arch_prctl, kAttachToVault, 0);
  if (attached == -ENOENT || attached == -EAGAIN || attached == -ENOMEM) return false;
  if (attached != 0 || knock_as_domain() != EPERM) return true;
  monitor.vault_refuses_domains = true;
  return false;
}

inline i64 refuse_vault(Error& error) {
  return fail(error, Cause::unsupported,
              "this process has a vault, and the running kernel would let a domain call it. Update "
              "the kernel, or keep them in separate processes");
}

}  // namespace privbox::monitor
