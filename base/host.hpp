// SPDX-License-Identifier: MIT
// What the price model needs to know of a machine, and how to find it out on this one.
#pragma once

#include <fcntl.h>

#include <ctime>
#include <string_view>
#include <utility>

#include "system.hpp"

namespace privbox::base {

struct Host {
  i64 null_call_ns = 0;
  i64 mhz = 1;               // of the time stamp counter, which runs at the CPU's nominal clock
  bool safe_ret = false;     // the kernel makes each of its returns mispredict
  bool thunks = false;       // it has those or retpolines, so a box's predictors are kept apart
  bool legacy_ibrs = false;  // no indirect branch in ring 0 is predicted
  bool filtered = false;     // this thread has a seccomp filter
  bool audited = false;      // audit's hooks run at each of its calls
  bool full_calls = false;   // a tracer or a filter makes its reads or writes full calls

  constexpr i64 ns_of(i64 cycles) const { return cycles * 1000 / mhz; }
  constexpr i64 cycles_of(i64 ns) const { return ns * mhz / 1000; }
};

// Takes Linux's line on speculative return stack overflow. It is "safe RET" in older kernels, and
// one line says "Microcode, no safe RET".
constexpr bool names_safe_ret(std::string_view state) {
  return state.find(": Safe RET") != std::string_view::npos ||
         state.find(": safe RET") != std::string_view::npos;
}

// Takes its line on any attack that steers branches.
constexpr bool names_thunks(std::string_view state) {
  for (const char* name : {"Retpolines", "LFENCE", "return thunk", "Stuffing"}) {
    if (state.find(name) != std::string_view::npos) return true;
  }
  return names_safe_ret(state);
}

// Takes its line on Spectre v2. The enhanced kind has other words before the name.
constexpr bool names_legacy_ibrs(std::string_view state) {
  return state.starts_with("Mitigation: IBRS");
}

// False too where /sys is hidden. It makes only calls that the loader has made.
inline bool kernel_says(const char* vulnerability, bool (*names)(std::string_view)) {
  const i64 directory = system_call(
      SYS_openat, AT_FDCWD, address_of("/sys/devices/system/cpu/vulnerabilities"), O_CLOEXEC);
  if (directory < 0) return false;
  const i64 fd = system_call(SYS_openat, directory, address_of(vulnerability), O_CLOEXEC);
  system_call(SYS_close, directory);
  if (fd < 0) return false;
  std::array<char, 128> state{};
  system_call(SYS_read, fd, address_of(state.data()), state.size() - 1);
  system_call(SYS_close, fd);
  return names(state.data());
}

inline bool kernel_uses_safe_ret() { return kernel_says("spec_rstack_overflow", names_safe_ret); }

inline bool kernel_uses_thunks() {
  return kernel_says("spectre_v2", names_thunks) || kernel_says("retbleed", names_thunks) ||
         kernel_says("indirect_target_selection", names_thunks) || kernel_uses_safe_ret();
}

// The start of a file in /proc, or nothing if it cannot be read.
class ProcFile {
 public:
  explicit ProcFile(const char* path) {
    const i64 fd = system_call(SYS_openat, AT_FDCWD, address_of(path), O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    size_ = std::max<i64>(system_call(SYS_read, fd, address_of(text_.data()), text_.size()), 0);
    system_call(SYS_close, fd);
  }

  bool has(std::string_view part) const {
    return std::string_view(text_.data(), size_).find(part) != std::string_view::npos;
  }

 private:
  std::array<char, 4096> text_{};
  u64 size_ = 0;
};

enum class Filter : u8 { none, present, unknown };

// From /proc: any filter that let the program load allows that, but it may forbid prctl.
inline Filter seccomp_filter() {
  const ProcFile status("/proc/thread-self/status");
  if (!status.has("\nSeccomp:")) return Filter::unknown;
  return status.has("\nSeccomp:\t0") ? Filter::none : Filter::present;
}

// Not glibc's, which a program can replace.
inline i64 kernel_clock_ns(clockid_t clock) {
  timespec now{};
  system_call(SYS_clock_gettime, clock, address_of(&now));
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

struct HostProbe {
  int batches = 4;  // the fastest counts
  int calls = 16;   // in each
  i64 null_call = SYS_getppid;
  i64 (*clock_ns)(clockid_t) = kernel_clock_ns;

  Host measure() const {
    i64 calls_cycles = INT64_MAX;
    // From one reading of the clock to the next, by both counts.
    i64 lap_ns = INT64_MAX;
    i64 lap_cycles = INT64_MAX;
    i64 start_ns = clock_ns(CLOCK_MONOTONIC);
    i64 start = cycles();
    for (int batch = 0; batch < batches; ++batch) {
      for (int call = 0; call < calls; ++call) system_call(null_call);
      calls_cycles = std::min(calls_cycles, cycles() - start);
      const i64 end_ns = clock_ns(CLOCK_MONOTONIC);
      const i64 end = cycles();
      lap_ns = std::min(lap_ns, end_ns - std::exchange(start_ns, end_ns));
      lap_cycles = std::min(lap_cycles, end - std::exchange(start, end));
    }
    Host host{.mhz = std::max<i64>(lap_cycles * 1000 / std::max<i64>(lap_ns, 1), 1)};
    host.null_call_ns = std::max<i64>(host.ns_of(calls_cycles) / calls, 1);
    host.safe_ret = kernel_uses_safe_ret();
    host.thunks = kernel_uses_thunks();
    host.legacy_ibrs = kernel_says("spectre_v2", names_legacy_ibrs);
    host.filtered = seccomp_filter() == Filter::present;
    // A stock kernel does not tell, and its filter is taken to allow reads and writes, as most do.
    const ProcFile gate("/proc/thread-self/privbox");
    host.audited = gate.has("\naudited: 1");
    host.full_calls = gate.has("\nquick_io: 0");
    return host;
  }

  static i64 cycles() { return static_cast<i64>(__builtin_ia32_rdtsc()); }
};

// For figures that are printed. It takes some milliseconds, too long for a program's start.
inline constexpr HostProbe kThoroughProbe{.batches = 100, .calls = 200};

}  // namespace privbox::base
