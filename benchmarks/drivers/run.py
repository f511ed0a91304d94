# SPDX-License-Identifier: MIT
"""Runs the benchmarks, prints their figures, and writes them as JSON and plots."""

import argparse
import dataclasses
import json
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.common import BUILD, check_instruction_clock, run_main, say
from harness.demo.box import describe_cpu
from harness.measure import footprint
from harness.servers import DEFAULT_SERVERS, SERVERS

from . import batch, costs, domain, projection, report, runs, vault
from .programs import measure_programs
from .runs import Results, calls_command, servers_command

IN_PROCESS = ("getppid", "read_write", "sqlite")
SERVED = ("io_server", *DEFAULT_SERVERS)
BOXED = (*IN_PROCESS, *SERVED, "programs", "auto")
WORKLOADS = ("batch", *BOXED, "costs", "domain", "vault")
ONLY_WHEN_NAMED = [name for name in SERVERS if name not in DEFAULT_SERVERS]


@dataclasses.dataclass
class Plan:
    workloads: Sequence[str]
    output: Path
    quick: bool
    context: dict[str, Any] = dataclasses.field(default_factory=dict)

    def run(self, label: str, mode: str, vm_options: Sequence[str] | None) -> Results:
        """A count of instructions needs no repetition, nor more than one amount of computing."""
        counting = vm_options is not None and "--icount" in vm_options
        effort = 1 if counting else 2 if self.quick else 40
        names = [name for name in self.workloads if name in IN_PROCESS]
        pattern = f"^({'|'.join(['known_loop', 'getppid', 'filtered_getppid', *names])})/"
        say(f"    {label}: {', '.join(names) or 'getppid'}")
        command = calls_command(mode, pattern, effort, 0.005 if counting else 0.02)
        report = runs.run(command, vm_options, self.output / f"{label}-calls.json")
        self.context = self.context or report["context"]
        results = runs.reduce_calls(report)
        for name in self.workloads:
            if name not in SERVED:
                continue
            say(f"    {label}: {name}")
            pattern = "^io_server/compute_us:1/" if counting and name == "io_server" else f"^{name}"
            rounds = effort * (15 if name in SERVERS and not counting else 1)
            command = servers_command(mode, pattern, rounds, 20 if counting or self.quick else 1000)
            report = runs.run(command, vm_options, self.output / f"{label}-{name}.json")
            results |= runs.reduce_servers(report)
        return results


def project(measured: Results, emulated: Results, ghz: float) -> dict[str, Any]:
    null_call_ns = measured["getppid"]["stock"]["cpu_ns"]
    gate_ns = projection.gate_ns(emulated["getppid"]["boxed"]["cpu_ns"], ghz, null_call_ns)
    machine = projection.Machine(null_call_ns, gate_ns)
    crossings = {"this CPU": machine.crossing_ns, "1,000 ns": projection.slow_crossing_ns()}
    speedups: dict[str, dict[str, dict[str, float]]] = {}
    for workload, times in measured.items():
        if workload in ("known_loop", "filtered_getppid"):
            continue
        counts = emulated[re.sub(r"compute_us:\d+", "compute_us:1", workload)]
        compute = re.search(r"compute_us:(\d+)", workload)
        compute_ns = 1000.0 * int(compute[1]) if compute else 0.0
        sides = sides_of(times, counts, compute_ns)
        speedups[workload] = {
            name: {
                label: projection.speedup(sides["stock"], side, machine, crossing, compute_ns)
                for label, crossing in crossings.items()
            }
            for name, side in sides.items()
            if name != "stock"
        }
    return dataclasses.asdict(machine) | {"speedups": speedups}


def sides_of(
    times: dict[str, runs.Figures],
    counts: dict[str, runs.Figures],
    compute_ns: float,
) -> dict[str, projection.Side]:
    """Stock and boxed make the same calls, and differ by the sandbox's user time alone."""
    stock_ns = times["stock"]["cpu_ns"] - compute_ns
    figure = "user_ns" if "user_ns" in times["stock"] else "cpu_ns"
    sandbox_ns = max(times["boxed"][figure] - times["stock"][figure], 0)
    gate_calls = counts["boxed"]["gate_calls"]
    calls = counts["boxed"].get("system_calls", gate_calls + counts["boxed"]["side_exits"])
    sides = {
        "stock": projection.Side(stock_ns, calls),
        "boxed": projection.Side(stock_ns + sandbox_ns, calls, gate_calls),
    }
    if "spap" in times:
        spap_ns = max(times["spap"][figure] - times["stock"][figure], 0)
        sides["spap"] = projection.Side(stock_ns + spap_ns, calls, gate_calls)
        sides["none"] = projection.Side(stock_ns, calls, gate_calls)
    if "io_uring" in times and "io_uring" in counts:
        ring_calls = report.crossings("io_uring", counts)
        sides["io_uring"] = projection.Side(times["io_uring"]["cpu_ns"] - compute_ns, ring_calls)
    return sides


def host_offers_ring_0() -> bool:
    command = calls_command("kernel", "^getppid/boxed", 1, 0.001)
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.returncode == 0 and "ERROR" not in result.stdout


def has_hardware_virtualization() -> bool:
    flags = re.search(r"^flags.*\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.M)
    return flags is not None and os.access("/dev/kvm", os.R_OK | os.W_OK)


def collect(plan: Plan, use_guest: bool) -> dict[str, Any]:
    results: dict[str, Any] = {"measured": plan.run("measured", "user", None)}
    results["machine"] = {"cpu": describe_cpu(), "kernel": os.uname().release} | {
        name: plan.context[name] for name in ("num_cpus", "mhz_per_cpu", "counters", "load_avg")
    }
    starts = 3 if plan.quick else 21
    results["footprint"] = {
        name: footprint(name, starts) for name in DEFAULT_SERVERS if name in plan.workloads
    }
    if "programs" in plan.workloads:
        results["programs"] = measure_programs(1 if plan.quick else 3)
    if use_guest:
        results["emulated"] = plan.run("emulated", "kernel", ["--icount", "--pti", "on"])
        check_instruction_clock(results["emulated"]["known_loop"]["stock"]["cpu_ns"])
        ghz = plan.context["mhz_per_cpu"] / 1000
        results["projected"] = project(results["measured"], results["emulated"], ghz)
    if use_guest and "auto" in plan.workloads:
        say("    emulated: auto")
        command = calls_command("auto", "^rare_calls/", 1, 0.5)
        report = runs.run(command, ["--icount"], plan.output / "emulated-auto.json")
        results["auto"] = runs.reduce_calls(report)
    if host_offers_ring_0():
        results["direct"] = plan.run("direct", "kernel", None)
    elif use_guest and has_hardware_virtualization():
        results["direct"] = plan.run("direct", "kernel", ["--pti", "on"])
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"of {', '.join(WORKLOADS)} (default: all), and {', '.join(ONLY_WHEN_NAMED)}",
    )
    add("--quick", action="store_true", help="short runs, with rough figures")
    add("--no-guest", action="store_true", help="leave out the emulated and projected figures")
    add("--scale", type=int, default=1, metavar="N", help="N times each size of costs")
    add("--no-plots", action="store_true")
    add(
        "--preload",
        action="append",
        default=[],
        metavar="NAME=LIBRARY[,VARIABLE=VALUE...]",
        help="one more side for batch: the stock servers, with this in LD_PRELOAD",
    )
    add("--output", type=Path, default=BUILD / "bench", metavar="DIR", help="default: build/bench")
    options = parser.parse_intermixed_args()
    if unknown := set(options.workloads) - {*WORKLOADS, *ONLY_WHEN_NAMED}:
        parser.error(f"there is no workload named {unknown.pop()!r}")
    workloads = options.workloads or WORKLOADS
    if options.scale < 1:
        parser.error("--scale takes a number from 1 up")
    if options.scale != 1 and "costs" not in workloads:
        parser.error("--scale sets the sizes of the workload costs, so name that too")
    batched = [*DEFAULT_SERVERS, "nginx"] if "batch" in workloads else []
    batched += [name for name in ONLY_WHEN_NAMED if name in workloads]
    if options.preload and not batched:
        parser.error("--preload adds a side to the workload batch, so name that too")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot write to {options.output}: {error.strerror}")
    boxed = [name for name in workloads if name in BOXED]
    plan = Plan(boxed, options.output, options.quick)
    results: dict[str, Any] = {}
    if batched:
        results["batch"] = batch.collect(
            batched, options.quick, not options.no_guest, options.preload
        )
    if boxed:
        results |= collect(plan, not options.no_guest)
    cost_rows = []
    if "costs" in workloads:
        cost_rows = costs.collect(options.scale, options.quick, not options.no_guest)
        cost_rows += costs.steady_state(results)
        results["costs"] = [dataclasses.asdict(row) for row in cost_rows]
    if "domain" in workloads:
        domain.run(options.output, options.quick, not options.no_guest)
    if "vault" in workloads:
        results["vault"] = vault.collect(options.output, options.quick, not options.no_guest)
    (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    if "batch" in results:
        batch.print_report(results["batch"])
    if boxed:
        report.print_report(results)
    if cost_rows:
        costs.print_report(cost_rows)
    if "vault" in results:
        vault.print_report(results["vault"])
    if boxed and not options.no_plots:
        from .plots import plot  # matplotlib is needed only here

        plot(results, options.output)
    print(f"\nThe results are in {options.output}/")
    return 0


if __name__ == "__main__":
    run_main(main)
