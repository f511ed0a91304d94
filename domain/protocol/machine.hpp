// SPDX-License-Identifier: MIT
// What domains need of the machine. `privbox doctor` asks the same as the monitor.
#pragma once

#include <cpuid.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include <cstdlib>

#include "delegate.hpp"
#include "system.hpp"

namespace privbox::monitor {

inline i64 unsupported(Error& error, const char* why) {
  return fail(error, Cause::unsupported, why);
}

inline bool has_protection_keys() {
  u32 registers[4] = {};
  __cpuid_count(7, 0, registers[0], registers[1], registers[2], registers[3]);
  return (registers[2] & bit_OSPKE) != 0;
}

inline bool is_kernel_recent() {
  utsname names{};
  system_call(SYS_uname, &names);
  char* rest = nullptr;
  const long version = std::strtol(names.release, &rest, 10);
  return version > 6 || (version == 6 && std::strtol(rest + 1, nullptr, 10) >= 12);
}

// Without the 32-bit ABI the instruction faults. So this asks in a child, which shares the memory.
inline i64 check_32_bit_calls(Error& error) {
  constexpr u64 kGetpid = 20;

  const u64 all = ~u64{0};
  u64 mask = 0;
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof all);
  i64 result = SYS_clone;
  i32 answer = 0;
  asm volatile(
      "syscall\n"
      "nopl %c5(%%rax)\n"
      "test %%rax, %%rax\n"
      "jnz 1f\n"
      "mov %3, %%eax\n"
      "int $0x80\n"
      "mov %%eax, %1\n"
      "mov %6, %%eax\n"
      "xor %%edi, %%edi\n"
      "syscall\n"
      "nopl %c5(%%rax)\n"
      "1:"
      : "+a"(result), "+m"(answer)
      : "D"(CLONE_VM | CLONE_VFORK), "i"(kGetpid), "S"(0), "i"(kOwnCallMark), "i"(SYS_exit)
      : "rcx", "r11", "cc", "memory");
  if (result > 0) system_call(SYS_wait4, result, 0, __WCLONE, 0);
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
  if (answer > 0) return 0;
  if (result < 0) {
    return fail(error,
                result == -EAGAIN || result == -ENOMEM ? Cause::out_of_memory : Cause::unsupported,
                "the monitor cannot start a process to try the kernel with: ",
                strerrordesc_np(static_cast<int>(-result)),
                result == -EAGAIN ? ". Raise the limit with ulimit -u" : "");
  }
  return unsupported(error,
                     "domains need the kernel's 32-bit system calls. Boot with ia32_emulation=1");
}

inline i64 choose_interception(Error& error) {
  const char* setting = secure_getenv("PRIVBOX_INTERCEPT");
  const std::string_view wanted = setting != nullptr && *setting != '\0' ? setting : "auto";
  if (wanted != "auto" && wanted != "delegate" && wanted != "dispatch") {
    return fail(error, Cause::invalid, "PRIVBOX_INTERCEPT must be auto, delegate or dispatch");
  }
  if (wanted != "dispatch" && system_call(SYS_prctl, kSetDelegate, 0, 0, 0, 0) == 0) {
    return static_cast<i64>(Interception::delegate);
  }
  if (wanted == "delegate") {
    return unsupported(error, "the running kernel has no delegate. Unset PRIVBOX_INTERCEPT");
  }
  if (system_call(SYS_prctl, PR_SET_SYSCALL_USER_DISPATCH, PR_SYS_DISPATCH_OFF, 0, 0, 0) != 0) {
    return unsupported(error, "the kernel has neither the delegate nor Syscall User Dispatch");
  }
  return static_cast<i64>(Interception::dispatch);
}

inline i64 check_machine(Error& error) {
  constexpr u64 kFsgsbase = 2;
  if (!has_protection_keys() || (getauxval(AT_HWCAP2) & kFsgsbase) == 0) {
    return unsupported(error,
                       "domains need protection keys (PKU) and FSGSBASE, and this CPU or kernel "
                       "has none. Look for ospke in /proc/cpuinfo");
  }
  if (!is_kernel_recent()) {
    return unsupported(error,
                       "domains need Linux 6.12 or later, which can put a signal's frame where "
                       "the interrupted code cannot write");
  }
  return 0;
}

}  // namespace privbox::monitor
