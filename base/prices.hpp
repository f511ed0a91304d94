// SPDX-License-Identifier: MIT
// The price model: what a box saves and what it costs. Mode `auto`, `privbox run`, `profile`,
// `doctor` and the benchmarks all decide by it, and batch_prices.hpp extends it to batching.
// docs/performance.md has the measurements.
#pragma once

#include "host.hpp"

namespace privbox::base {

// Emulated: a getppid through the gate, from translated code, as `tools/bench` counts it.
inline constexpr i64 kGateInstructions = 179;
// Emulated: what a quick call adds for a look in seccomp's cache, and for audit's hooks.
inline constexpr i64 kFilterCacheInstructions = 37;
inline constexpr i64 kAuditInstructions = 120;
// Assumed, for what a count prices at one cycle and a CPU does not: pushfq 5, popfq 40, two cli
// and a sti 10 each, clac 30, cld 5, and the indirect call into the kernel 30.
inline constexpr i64 kGateSlowCycles = 140;
// Of a null call. A CPU that crosses quickly runs more than an instruction a cycle in the gate too,
// where it has 0.63 to 0.68 of a plain call's instructions (emulated).
inline constexpr i64 kMostGatePercent = 66;
// Emulated: what a full call has more than a quick one, and its share of a plain call's.
inline constexpr i64 kFullCallInstructions = 148;
inline constexpr i64 kMostFullGatePercent = 122;
// Emulated: seccomp's own work in a full call, without the filter's program.
inline constexpr i64 kSeccompInstructions = 161;
// Assumed: a server has 20 indirect branches for each system call, and a miss takes 20 cycles.
inline constexpr i64 kLegacyIbrsCycles = 400;
// Of a null call under safe RET. A gated getppid takes eight return thunks and a retpoline, at 6 to
// 11 ns each on a Zen 3 whose null call takes 355 to 380 ns (measured). As a share it follows the
// machine and its load. The untraining and the buffer clearing belong to the crossing.
inline constexpr i64 kThunksPercent = 25;
// Measured on a Zen 3: what IBPB adds to a switch between two processes, 2.9 µs at 2.6 GHz.
inline constexpr i64 kBarrierCycles = 7'600;
// Assumed: one for each wait of a busy server (emulated). One with a CPU to itself has none.
inline constexpr i64 kCallsPerBarrier = 77;
// Of user time. Measured: 3 on memcached and 6 on Redis.
inline constexpr i64 kSandboxPercent = 6;
// Assumed: what the guards and the counting add to a function call or a turn of a loop, in code
// that is not optimised yet. Mode `auto` counts these ticks, as it cannot read user time.
inline constexpr i64 kTickPicoseconds = 1500;
// Assumed: entering the box and leaving it are two crossings, and the kernel's checks.
inline constexpr i64 kNullCallsPerEntry = 3;
// A side exit has two more calls, for the signal mask. Assumed: xsave, xrstor and the runtime.
inline constexpr i64 kSideExitCycles = 1'000;
// Measured on a Zen 3, as Python, Perl and ls start: to find, write, verify and install code.
inline constexpr i64 kTranslationCyclesPerByte = 135;
// The null call of a CPU that needs PTI, for which each projection is given as well.
inline constexpr i64 kSlowNullCallNs = 1000;

// What the kernel's return thunks add to any call, whether or not it crosses.
constexpr i64 thunks_ns(const Host& host) {
  return host.safe_ret ? host.null_call_ns * kThunksPercent / 100 : 0;
}

// A gated call's share of keeping its process's branch predictors apart.
constexpr i64 barriers_ns(const Host& host) {
  return host.thunks ? host.ns_of(kBarrierCycles) / kCallsPerBarrier : 0;
}

// What those who watch a thread add to each of its gate calls.
constexpr i64 watchers_instructions(const Host& host) {
  const i64 quick =
      (host.filtered ? kFilterCacheInstructions : 0) + (host.audited ? kAuditInstructions : 0);
  if (!host.full_calls) return quick;
  return quick + kFullCallInstructions + (host.filtered ? kSeccompInstructions : 0);
}

// In integers, since the runtime must not raise the program's floating-point flags.
struct Prices {
  i64 null_call_ns = 0;
  i64 gate_ns = 0;  // the same call through the gate
  i64 mhz = 1;

  static constexpr Prices on(const Host& host, i64 gate_instructions = kGateInstructions) {
    const i64 percent = host.full_calls ? kMostFullGatePercent : kMostGatePercent;
    const i64 most_ns = (host.null_call_ns - thunks_ns(host)) * percent / 100;
    const i64 cycles = gate_instructions + kGateSlowCycles + watchers_instructions(host);
    const i64 path_ns = std::min(host.ns_of(cycles), most_ns);
    const i64 misses_ns = host.legacy_ibrs ? host.ns_of(kLegacyIbrsCycles) : 0;
    return {host.null_call_ns, path_ns + thunks_ns(host) + barriers_ns(host) + misses_ns, host.mhz};
  }

  constexpr i64 saving_ns() const { return std::max<i64>(null_call_ns - gate_ns, 0); }
  constexpr i64 entry_ns() const { return kNullCallsPerEntry * null_call_ns; }
  constexpr i64 side_exit_ns() const {
    return entry_ns() + 2 * null_call_ns + kSideExitCycles * 1000 / mhz;
  }
  constexpr i64 translation_ns(i64 bytes) const {
    return bytes * kTranslationCyclesPerByte * 1000 / mhz;
  }
  static constexpr i64 ticks_ns(i64 ticks) { return ticks * kTickPicoseconds / 1000; }

  // The user time between two calls at which the sandbox costs what the gate saves.
  constexpr i64 break_even_gap_ns() const { return saving_ns() * 100 / kSandboxPercent; }
};

// Some work as it was measured on a stock kernel, where each of its calls crossed.
struct Work {
  double cpu_ns = 0;
  double calls = 0;
  double gate_calls = 0;  // those of them that would go through the gate

  // For work that was measured without the sandbox.
  constexpr Work boxed(double user_ns) const {
    return {cpu_ns + user_ns * kSandboxPercent / 100, calls, calls};
  }
};

// Carries work to a machine like the one that it was measured on, but with a real gate and with a
// null call of `null_call_ns`.
struct Projection {
  Prices measured;
  double null_call_ns = static_cast<double>(measured.null_call_ns);

  constexpr double time_ns(const Work& work) const {
    const double rest_ns = std::max(work.cpu_ns - work.calls * measured.null_call_ns, 0.0);
    const double crossings = work.calls - work.gate_calls;
    return rest_ns + crossings * null_call_ns + work.gate_calls * measured.gate_ns;
  }

  // The throughput of `after` over that of `before`. The floor is a stage that runs in parallel.
  constexpr double speedup(const Work& before, const Work& after, double floor_ns = 0) const {
    return std::max(time_ns(before), floor_ns) / std::max(time_ns(after), floor_ns);
  }
};

}  // namespace privbox::base
