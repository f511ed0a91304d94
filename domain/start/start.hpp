// SPDX-License-Identifier: MIT
// Starts the monitor, when the first domain is made. All that can be refused is checked first.
#pragma once

#include <cpuid.h>
#include <dirent.h>
#include <sys/personality.h>
#include <sys/resource.h>
#include <sys/utsname.h>

#include <cstdlib>

#include "takeover.hpp"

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
      "syscall; test %%rax, %%rax; jnz 1f\n"
      "mov %3, %%eax; int $0x80; mov %%eax, %1\n"
      "mov $60, %%eax; xor %%edi, %%edi; syscall; 1:"
      : "+a"(result), "+m"(answer)
      : "D"(CLONE_VM | CLONE_VFORK), "i"(kGetpid), "S"(0)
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
  if (wanted != "dispatch" && system_call(SYS_prctl, PR_PRIVBOX_DELEGATE, 0, 0, 0, 0) == 0) {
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

inline i64 check_process(Error& error) {
  constexpr int kGetPermittedState = 0x1022;
  constexpr u64 kTiles = u64{1} << 18;
  u64 shadow_stack = 0;
  asm volatile("rdsspq %0" : "+r"(shadow_stack));
  u64 state = 0;
  system_call(SYS_arch_prctl, kGetPermittedState, &state);
  Action action;
  system_call(SYS_rt_sigaction, SIGSYS, 0, &action, sizeof action.mask);
  u64 mark = 0;
  if (action.handler > kPage) read_memory(&mark, action.handler - sizeof mark, sizeof mark);
  if (mark == kMagic) return unsupported(error, "another copy of Privbox runs the domains here");
  // 32-bit code could reach the gates there, and would read them differently.
  if (address_of(label::start) >> 32 == 0) {
    return unsupported(error, "domains need a position-independent program. Link it with -pie");
  }
  if (shadow_stack != 0 || (state & kTiles) != 0) {
    return unsupported(error, "domains cannot be used together with a shadow stack or AMX");
  }
  if ((system_call(SYS_personality, 0xffffffff) & READ_IMPLIES_EXEC) != 0) {
    return unsupported(error, "this process makes all readable memory executable");
  }
  if (!read_memory(&mark, address_of(&state), sizeof mark)) {
    return unsupported(error, "domains need process_vm_readv, which is forbidden here");
  }
  return has_vault() ? refuse_vault(error) : 0;
}

// The arena, and after it the Monitor, the seats, the descriptors and the Own page.
inline i64 make_state(Error& error) {
  int keys[3];
  for (int index = 0; index < 3; ++index) {
    keys[index] = static_cast<int>(system_call(SYS_pkey_alloc, 0, 0));
    if (keys[index] >= 0) continue;
    while (index != 0) system_call(SYS_pkey_free, keys[--index]);
    return fail(error, Cause::out_of_keys, "the monitor needs three protection keys");
  }
  constexpr u64 kSeats = round_up(sizeof(Monitor), kPage);
  constexpr u64 kDescriptors = kSeats + sizeof(Seat) * kMaxThreads * kKeys;
  constexpr u64 kOwn = kStateSize - kPage;
  static_assert(kDescriptors + 4 * (descriptors::kLimit + 1) <= kOwn);
  // Far from the libraries, which need free pages within reach of a jump.
  constexpr u64 kFar = u64{1} << 44;
  const u64 hint = kFar + page_of(address_of(&anchor) * 0x9e3779b1 % kFar);
  const u64 reserved = reserve(kSlotSize + kArenaSize + kStateSize, 0, hint);
  const u64 arena = round_up(reserved, kSlotSize);
  const u64 state = arena + kArenaSize;
  const u64 views = map_keyed(kMaxThreads * sizeof(View), keys[1]);
  const u64 tails = map_keyed(kMaxThreads * sizeof(Tail), 0);
  const u64 low_page = map_keyed(kPage, 0, MAP_32BIT);
  if (reserved == 0 || views == 0 || tails == 0 || low_page == 0 ||
      !tag(state, kStateSize, kReadWrite, keys[0]) ||
      !tag(state + kDescriptors, kOwn - kDescriptors, kReadWrite, 0) ||
      system_call(SYS_madvise, state + kOwn, kPage, MADV_WIPEONFORK) != 0 ||
      system_call(SYS_getrandom, &secret, sizeof secret, 0) != sizeof secret) {
    return fail(error, Cause::out_of_memory, "the monitor needs 8 GiB of address space");
  }
  system_call(SYS_madvise, arena, kArenaSize + kStateSize, MADV_NOHUGEPAGE);
  anchor.arena = arena;
  anchor.views = pointer_to<View>(views);
  anchor.monitor = pointer_to<Monitor>(state);
  anchor.host_rights = no_access(keys[0]) | no_access(keys[2]);
  u32 registers[4] = {};
  asm volatile("xgetbv" : "=a"(registers[0]), "=d"(registers[1]) : "c"(0));
  anchor.vector_mask = registers[0] & 0x800ff;
  __cpuid_count(0xd, 9, registers[0], registers[1], registers[2], registers[3]);
  if (registers[1] + 12 > Context::kVectorBytes) {
    return unsupported(error, "this CPU has more register state than the monitor knows");
  }

  Monitor& monitor = the();
  monitor.key = keys[0];
  monitor.public_key = keys[1];
  monitor.argument_key = keys[2];
  monitor.pkru_offset = registers[1];
  monitor.low_page = low_page;
  u64 limits[2] = {};
  system_call(SYS_getrlimit, RLIMIT_STACK, limits);
  monitor.stack_top = getauxval(AT_RANDOM);
  monitor.stack_limit =
      monitor.stack_top - std::clamp(limits[0], u64{120} << 20, u64{1} << 36) - kSlotSize;
  monitor.next_fixed = state + kStateSize + kSlotSize;
  anchor.descriptors = pointer_to<std::atomic<u32>>(state + kDescriptors);
  monitor.own = pointer_to<Own>(state + kOwn);
  monitor.own->pid = system_call(SYS_getpid);
  for (int key = 0; key < kKeys; ++key) {
    monitor.domains[key].seats = pointer_to<Seat>(state + kSeats) + key * kMaxThreads;
  }
  Domain& host = monitor.host();
  host.rights = anchor.host_rights;
  host.family = ~0U;
  host.ownable = ~(kTraps | kUnblockable | signal_bit(__SIGRTMIN) | signal_bit(__SIGRTMIN + 1));
  host.network = host.standard_streams = true;
  host.files = Files::all;
  host.tails = pointer_to<Tail>(tails);
  return 0;
}

// Needs the lock. Every handler becomes the monitor's.
inline void take_signals() {
  for (int number = 1; number < kSignals; ++number) {
    Action now;
    system_call(SYS_rt_sigaction, number, 0, &now, sizeof now.mask);
    if (now.handler == address_of(label::signal_entry)) continue;
    the().host().actions[number] = now;
    if (now.handler > kIgnore || is_trap_signal(number) || number == SIGPIPE)
      tell_kernel(number, now);
  }
}

// Threads that are older than the keys have no rights to them. glibc lets no thread block this
// signal. One that is too slow takes its rights at its first fault.
inline void update_other_threads() {
  constexpr int kSignal = __SIGRTMIN + 1;
  {
    const Locked locked(big_lock());
    tell_kernel(kSignal, {.handler = kIgnore + 1, .flags = SA_RESTART});
  }
  // The second round reaches those that were started during the first.
  u32 sent = 0;
  for (int round = 0; round < 2; ++round) {
    const Descriptor tasks(
        system_call(SYS_open, "/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    alignas(dirent64) char entries[kPage];
    for (i64 size;
         (size = system_call(SYS_getdents64, tasks.get(), entries, sizeof entries)) > 0;) {
      for (i64 at = 0; at < size;) {
        const auto* entry = reinterpret_cast<const dirent64*>(entries + at);
        const i64 tid = std::strtol(entry->d_name, nullptr, 10);
        if (tid != 0 && tid != system_call(SYS_gettid) && kick(tid, kSignal) == 0) ++sent;
        at += entry->d_reclen;
      }
    }
    const timespec moment{0, 100000};
    for (int waits = 0; threads_updated < sent && waits < 5000; ++waits) {
      system_call(SYS_nanosleep, &moment, 0);
    }
    threads_updated = sent;
  }
}

// Null, or what `privbox confine` passes from one program to the next. Its process has a single
// thread, runs no host afterwards, and may be unable to read /proc.
inline i64 take_over(const Policy* policy, Error& error) {
  the().policy = policy;
  if (PRIVBOX_DOMAIN_PROTECTS(undumpable)) system_call(SYS_prctl, PR_SET_DUMPABLE, 0);
  if (!copy_thread_variables()) return fail(error, Cause::out_of_memory, "there is no memory left");
  i64 result = 0;
  {
    const Locked locked(big_lock());
    take_signals();
    update_passing_calls();
  }
  if (policy == nullptr) update_other_threads();
  // The loader's lock comes first, as in dlopen. It also keeps the list of objects still.
  bool done = false;
  for_each_object([&](const HostObject&) {
    if (std::exchange(done, true)) return;
    const Locked locked(big_lock());
    if (policy == nullptr) {
      result = hook_glibc(error);
      take_signals();
      if (result == 0) result = clean_all_code(error);
      if (result == 0) result = hide_pointer_guard(error);
    } else {
      for_each_object([&](const HostObject& object) {
        object.for_each(PT_LOAD, [&](const Elf64_Phdr& header, u64 start, u64 end) {
          if (result != 0 || (header.p_flags & PF_X) == 0) return;
          result = clean_code(page_of(start), round_up(end, kPage), object.name, error);
        });
      });
    }
    if (result == 0) publish_constants();
  });
  if (result != 0) return result;
  const i64 clock_size =
      policy != nullptr ? static_cast<i64>(policy->clock_size) : measure_clock_pages(error);
  if (clock_size < 0) return -1;
  tag(anchor.machine.vdso - clock_size, clock_size, PROT_READ, the().public_key);
  tag(address_of(&hidden_functions), kPage, kReadWrite, the().public_key);
  tag(address_of(&anchor), sizeof anchor, kReadWrite, the().public_key);
  return 0;
}

inline i64 check_and_start(const Policy* policy, Error& error) {
  if (check_machine(error) != 0 || check_process(error) != 0) return -1;
  const i64 interception = choose_interception(error);
  if (interception < 0) return -1;
  if (policy == nullptr) {
    const auto check = [&](const Mapping& mapping) { return check_mapping(mapping, error); };
    if (check_32_bit_calls(error) != 0 || for_each_mapping(error, check) != 0) return -1;
    if (const char* why = make_way_for_domains()) return unsupported(error, why);
  }
  // Only the assembly calls these, so naming them is what brings them into the program.
  asm volatile("" ::"r"(&gate_code), "r"(&on_signal), "r"(&on_foreign_signal), "r"(&on_host_call),
               "r"(&serve_host));
  struct sigaction probe {};
  Action real;
  sigaction(SIGSYS, nullptr, &probe);
  sigaction(SIGSYS, &probe, nullptr);
  system_call(SYS_rt_sigaction, SIGSYS, 0, &real, sizeof real.mask);
  anchor.restorer = real.restorer;
  anchor.machine = {getauxval(AT_SYSINFO_EHDR), getauxval(AT_HWCAP), getauxval(AT_HWCAP2),
                    getauxval(AT_MINSIGSTKSZ)};
  if (pthread_key_create(&thread_key, &release_thread) != 0) {
    return fail(error, Cause::out_of_memory, "no thread-specific key is left");
  }

  const u64 all = ~u64{0};
  u64 mask = 0;
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof all);
  i64 result = -1;
  if (make_state(error) == 0) {
    set_rights(0);
    result = take_over(policy, error);
    if (result == 0) anchor.interception = static_cast<Interception>(interception);
    set_rights(anchor.host_rights);
    pthread_atfork(&before_fork, &after_fork, &after_fork);
  }
  system_call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
  return result;
}

// A failure is final: the process may be half changed, though it runs on as before.
inline i64 start(const Policy* policy, Error& error) {
  static Error failure;
  static const i64 result = check_and_start(policy, failure);
  if (result != 0) error = failure;
  return result;
}

}  // namespace privbox::monitor
