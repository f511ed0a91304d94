// SPDX-License-Identifier: MIT
// What this machine offers a box.
#pragma once

#include <cpuid.h>
#include <gnu/libc-version.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>

#include "../../jit/common/abi.hpp"

namespace privbox {

struct Support {
  // What translated code needs, in either ring.
  bool bmi2 = false;
  bool xsave = false;
  std::string glibc_version;
  bool glibc_recent = false;  // 2.35 or later
  bool executable_memory = false;

  // What ring 0 needs as well.
  std::optional<long> abi_version;  // none on a kernel without the patch
  int create_error = 0;             // the errno of creating a box, if that was tried
  std::string create_reason;        // the kernel's words for it

  // What the running kernel uses. None is required.
  bool pti = false;
  bool smep = false;
  bool smap = false;
  bool pku = false;

  bool address_space = true;  // for what the runtime reserves; translated code needs it

  [[nodiscard]] bool offers_user_mode() const {
    return bmi2 && xsave && glibc_recent && executable_memory && address_space;
  }
  [[nodiscard]] bool offers_kernel_mode() const {
    return offers_user_mode() && abi_version == PRIVBOX_ABI_VERSION && create_error == 0;
  }
};

namespace detail {

inline bool is_recent_glibc(const std::string& version) {
  std::istringstream text(version);
  int first = 0;
  int second = 0;
  char dot = 0;
  text >> first >> dot >> second;
  return first > 2 || (first == 2 && second >= 35);
}

inline void probe_cpu(Support& support) {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  support.xsave = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_OSXSAVE) != 0;
  support.bmi2 = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (ebx & bit_BMI2) != 0;

  std::ifstream cpuinfo("/proc/cpuinfo");
  std::string flags;
  while (std::getline(cpuinfo, flags) && !flags.starts_with("flags")) continue;
  flags += ' ';
  const auto has = [&](const char* flag) { return flags.find(flag) != std::string::npos; };
  support.pti = has(" pti ");
  support.smep = has(" smep ");
  support.smap = has(" smap ");
  support.pku = has(" ospke ");
}

inline bool probe_executable_memory() {
  void* page =
      mmap(nullptr, PRIVBOX_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) return false;
  const bool allowed = mprotect(page, PRIVBOX_PAGE, PROT_READ | PROT_EXEC) == 0;
  munmap(page, PRIVBOX_PAGE);
  return allowed;
}

inline bool probe_address_space() {
  constexpr std::size_t kReserved = std::size_t{620} << 20;
  void* room = mmap(nullptr, kReserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return room != MAP_FAILED && munmap(room, kReserved) == 0;
}

struct CreateProbe {
  int error;
  trusted::privbox_create_args args;
};

inline CreateProbe create_box_here() {
  CreateProbe probe{};
  void* twin =
      mmap(nullptr, PRIVBOX_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  probe.args.abi_version = PRIVBOX_ABI_VERSION;
  probe.args.twin = reinterpret_cast<uintptr_t>(twin);
  if (twin == MAP_FAILED || syscall(SYS_arch_prctl, trusted::kArchCreate, &probe.args) != 0) {
    probe.error = errno;
  }
  return probe;
}

// A process has one box for life, so a child makes the attempt.
inline void probe_create(Support& support) {
  void* shared =
      mmap(nullptr, sizeof(CreateProbe), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) {
    support.create_error = errno;
    return;
  }
  auto& probe = *static_cast<CreateProbe*>(shared);
  probe.error = ECHILD;  // stands if the child is killed
  const pid_t child = fork();
  if (child == 0) {
    probe = create_box_here();
    syscall(SYS_exit_group, 0);
  }
  if (child < 0) probe.error = errno;
  while (child > 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  // EEXIST: the child inherited the caller's box, which is proof enough.
  support.create_error = probe.error == EEXIST ? 0 : probe.error;
  if (support.create_error != 0) {
    support.create_reason.assign(probe.args.reason,
                                 strnlen(probe.args.reason, PRIVBOX_REASON_SIZE));
  }
  munmap(shared, sizeof(CreateProbe));
}

}  // namespace detail

// Leaves the calling process as it was. On a patched kernel it forks a short-lived child.
inline Support probe_support() {
  Support support;
  detail::probe_cpu(support);
  support.glibc_version = gnu_get_libc_version();
  support.glibc_recent = detail::is_recent_glibc(support.glibc_version);
  support.executable_memory = detail::probe_executable_memory();
  support.address_space = detail::probe_address_space();
  if (const long version = syscall(SYS_arch_prctl, trusted::kArchVersion, 0); version > 0) {
    support.abi_version = version;
    detail::probe_create(support);
  }
  if (support.create_error != 0 && support.create_reason.empty()) {
    support.create_reason = std::generic_category().message(support.create_error);
  }
  return support;
}

}  // namespace privbox
