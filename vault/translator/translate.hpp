// SPDX-License-Identifier: MIT
// Turns the reachable code into code that follows the vault's rules.
#pragma once

#include <unordered_map>

#include "../../include/privbox/vault.h"
#include "assembler.hpp"
#include "discover.hpp"

namespace privbox::vault {

struct Translation {
  Code code;
  // The entry of each slot, or 0. Those up to PRIVCALL_LIMIT are left for privcalls.
  std::vector<std::uint32_t> entries;
  // By native address: the slot of each indirect target.
  std::unordered_map<Address, std::uint32_t> slots;
  Address landing_pads = 0;
  // By translated address: each instruction's native one.
  std::map<Address, Address> origins;
  // The native addresses of the instructions that became traps.
  std::vector<Address> refused;
};

// The runtime's entry, and its stand-ins for instructions that ring 2 may not run.
inline constexpr const char* kEntryRoutine = "privbox_vault_enter";
inline constexpr const char* kSyscallRoutine = "privbox_vault_syscall";
inline constexpr const char* kCpuidRoutine = "privbox_vault_cpuid";
inline constexpr const char* kXgetbvRoutine = "privbox_vault_xgetbv";

Translation translate(const ElfFile& file, const Reachable& reachable);

}  // namespace privbox::vault
