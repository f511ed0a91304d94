# SPDX-License-Identifier: MIT
"""Prints the results of tools/bench as tables."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from harness.common import print_table

from .runs import Figures, Results

SIDES = ("stock", "boxed", "io_uring")
LEVELS = ("none", "spap", "boxed")
RING_BATCH = 32


def crossings(side: str, counts: dict[str, Figures]) -> float:
    """bench-calls opens no tracepoint, which would add instructions. Its sides make the calls
    that the gate counted on the boxed one, one by one or in batches."""
    own, boxed = counts[side], counts["boxed"]
    if "system_calls" in own:
        return max(own["system_calls"] - own.get("gate_calls", 0), 0)
    if side == "boxed":
        return own["side_exits"]
    return boxed["gate_calls"] / (RING_BATCH if side == "io_uring" else 1)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print(f"\n{title}")
        print_table([["", *header], *rows])


def by_side(sides: dict[str, Figures], cell: Callable[[Figures], str]) -> list[str]:
    return [cell(sides[side]) if side in sides else "-" for side in SIDES]


def print_costs(title: str, results: Results) -> None:
    rows = [
        [name, *by_side(sides, lambda figures: f"{figures['cpu_ns']:,.0f}")]
        + [f"{sides['boxed']['cpu_ns'] / sides['stock']['cpu_ns']:.3f}"]
        for name, sides in results.items()
        if "boxed" in sides
    ]
    table(title, [*SIDES, "boxed/stock"], rows)


def print_user_time(results: Results) -> None:
    rows = []
    for name, sides in results.items():
        if sides["stock"].get("user_ns"):
            stock, boxed = sides["stock"], sides["boxed"]
            ratio = boxed["user_ns"] / stock["user_ns"]
            error = ratio * math.hypot(stock["user_error"], boxed["user_error"])
            share = f"{boxed['boxed_share']:.1%}" if "boxed_share" in boxed else "-"
            times = [f"{side['user_ns']:,.0f}" for side in (stock, boxed)]
            rows.append([name, *times, f"{ratio:.3f} ± {error:.3f}", share])
    header = ["stock", "boxed", "boxed/stock", "in translated code"]
    table("Measured: user time per request, in ns", header, rows)


def print_levels(title: str, results: Results, figure: str) -> None:
    """The Privbox paper's levels of instrumentation."""
    ratios = {
        name: {
            level: sides[level][figure] / sides["stock"][figure]
            for level in LEVELS
            if level in sides
        }
        for name, sides in results.items()
        if "spap" in sides and sides["stock"].get(figure)
    }
    if len(ratios) > 2:
        ratios["geometric mean"] = {
            level: statistics.geometric_mean(row[level] for row in ratios.values())
            for level in LEVELS[1:]
        }
    rows = [
        [name, *(f"{row[level]:.3f}" if level in row else "-" for level in LEVELS)]
        for name, row in ratios.items()
    ]
    table(title, ["none", "control only (SPAP)", "full"], rows)


def print_latency(title: str, results: Results) -> None:
    def cell(figures: Figures) -> str:
        return " / ".join(f"{figures[f]:,.0f}" for f in ("p999_us", "cold_p999_us", "cold_max_us"))

    rows = [
        [n, *by_side(sides, cell)] for n, sides in results.items() if "p999_us" in sides["stock"]
    ]
    table(f"{title}, in µs: p99.9 warm / p99.9 from a cold start / worst then", SIDES, rows)


def print_counters(results: Results) -> None:
    for counter in ("cycles", "instructions", "branch_misses"):
        for name in (counter, f"{counter}_user"):
            rows = [
                [workload, *(f"{sides[s][name]:,.1f}" if s in sides else "-" for s in SIDES)]
                for workload, sides in results.items()
                if name in sides["stock"]
            ]
            table(f"Measured: {name} per operation", SIDES, rows)


def print_footprint(footprints: Results) -> None:
    rows = []
    for name, sides in footprints.items():
        for label, figure in (
            ("start-up, ms", "startup_ms"),
            ("memory, MiB", "memory_mib"),
            ("peak memory, MiB", "peak_memory_mib"),
        ):
            stock, boxed = sides["stock"][figure], sides["boxed"][figure]
            rows.append(
                [f"{name} {label}", f"{stock:.1f}", f"{boxed:.1f}", f"{boxed - stock:+.1f}"]
            )
    table("Measured: start-up and memory", ["stock", "boxed", "added"], rows)


def print_crossings(emulated: Results) -> None:
    rows = [
        [name, *(f"{crossings(s, sides):.3f}" if s in sides else "-" for s in SIDES)]
        for name, sides in emulated.items()
        if "boxed" in sides
    ]
    table("Emulated: ring crossings per operation", SIDES, rows)


def print_projection(projected: dict[str, Any]) -> None:
    columns = [(side, cost) for cost in ("this CPU", "1,000 ns") for side in SIDES[1:]]
    columns += [(level, "1,000 ns") for level in LEVELS[:2]]
    rows = [
        [name, *(f"{sides[side][cost]:.3f}" if side in sides else "-" for side, cost in columns)]
        for name, sides in projected["speedups"].items()
    ]
    title = (
        "Projected: throughput over stock, by the cost of a crossing "
        f"({projected['crossing_ns']:.0f} ns on this CPU), "
        f"with {projected['gate_ns']:.0f} ns for the gate"
    )
    table(title, [f"{side}, {cost}" for side, cost in columns], rows)


def print_report(results: dict[str, Any]) -> None:
    machine = results["machine"]
    print(f"\n{machine['cpu']}, {machine['num_cpus']} CPUs, Linux {machine['kernel']}")
    print(f"Hardware counters: {machine['counters']}")
    print_costs("Measured: CPU time per operation, in ns; boxed is mode user", results["measured"])
    print_user_time(results["measured"])
    print_levels("Measured: user time over stock, by guards", results["measured"], "user_ns")
    title = "Measured: CPU time under `privbox run --all` over native, by guards"
    print_levels(title, results.get("programs", {}), "cpu_ns")
    print_counters(results["measured"])
    print_latency("Measured: latency", results["measured"])
    print_footprint(results["footprint"])
    if "emulated" in results:
        print_costs("Emulated: guest instructions per operation, PTI on", results["emulated"])
        print_crossings(results["emulated"])
        print_projection(results["projected"])
    print_costs("Emulated: guest instructions per operation in mode auto", results.get("auto", {}))
    if "direct" in results:
        print_costs("Measured in ring 0: CPU time per operation, in ns", results["direct"])
        print_latency("Measured in ring 0: latency", results["direct"])
    else:
        print("\nThe gain itself was not measured: that needs KVM or the patched kernel.")
