# SPDX-License-Identifier: MIT
"""What batching gains: runs bench-batch, and projects a batched server into a box."""

import json
import subprocess
from collections.abc import Sequence
from typing import Any

from harness.common import HarnessError, built, environment, guest_command, say, unpacked
from harness.demo.box import describe_machine
from harness.servers import SERVERS
from harness.uring import offers_uring

from . import projection
from .report import table

HEADLINE = "50"
SHAPES = {
    HEADLINE: "50 connections",
    "1": "1 connection",
    "4": "4 connections",
    "200": "200 connections",
    "pipelined": "16 pipelined",
    "large": "100 KB values",
    "reconnect": "a connection a request",
}
# Stock is the measure, and the other two repeat another side.
NOT_PROJECTED = ("stock", "again", "default")

Sides = dict[str, dict[str, Any]]
Results = dict[str, dict[str, Sides]]  # by server, then by shape


def compare(options: Sequence[str], vm_options: Sequence[str] | None = None) -> Results:
    """In the guest if there are options for it."""
    command = [str(built("bin/bench-batch")), "--json", *options]
    if vm_options is not None:
        command = guest_command(command, *vm_options)
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment(), check=False
    )
    if result.returncode != 0:
        raise HarnessError(f"status {result.returncode} from {' '.join(command)}")
    results: Results = {}
    for line in map(json.loads, result.stdout.splitlines()):
        results.setdefault(line["server"], {})[line["shape"]] = line["sides"]
    return results


def nginx_option() -> str:
    return f"--nginx={unpacked('nginx') / 'usr/sbin/nginx'}"


def measure(servers: Sequence[str], quick: bool, extra_sides: Sequence[str]) -> Results:
    sides = "again,default,uring,calls"
    if not offers_uring():
        say("    skipped the side uring: io_uring is absent, off or filtered here")
        sides = sides.replace("uring,", "")
    drop_ins = ",".join(name for name in servers if name in SERVERS)
    other_shapes = ",".join(shape for shape in SHAPES if shape != HEADLINE)
    runs = [(5, [f"--servers={drop_ins}", f"--sides={sides},boxed", *extra_sides])]
    nginx = []
    if "nginx" in servers:
        nginx = [nginx_option()]
        runs.append((5, ["--servers=nginx", f"--sides={sides}", *extra_sides]))
        runs.append((3, ["--servers=nginx_sendfile", "--sides=again,default"]))
    runs.append(
        (3, [f"--servers={','.join(servers)}", "--sides=again,default", f"--shapes={other_shapes}"])
    )
    results: Results = {}
    for starts, options in runs:
        say(f"    measured: batch, {' '.join(options)}")
        effort = ["--starts=1", "--rounds=6"] if quick else [f"--starts={starts}"]
        for server, shapes in compare([*nginx, *effort, *options]).items():
            results.setdefault(server, {}).update(shapes)
    return results


def count_in_guest(servers: Sequence[str], extra_sides: Sequence[str]) -> Results:
    """Its clock counts instructions, so the host's load adds no calls of the servers' timers."""
    options = [f"--servers={','.join(servers)}", "--sides=uring,calls,ring0", *extra_sides]
    effort = ["--starts=1", "--rounds=1", "--warm_ms=20"]
    return compare([*options, *effort], ["--icount", "--pti", "off"])


def project(
    measured: Sides, counted: Sides, machine: projection.Machine, crossing_ns: float
) -> dict[str, float]:
    """Each side's throughput over stock's. Boxed has the time of mode user, and ring 0's counts."""

    def side(name: str) -> projection.Side:
        counts = counted["ring0" if name == "boxed" else name]
        # By its gain, which is paired with stock slice by slice as its own median is not.
        cpu_ns = measured["stock"]["cpu_ns"] / measured[name]["gain"]
        calls = counts["system_calls"]
        return projection.Side(cpu_ns, calls, calls - counts["crossings"])

    return {
        name: projection.speedup(side("stock"), side(name), machine, crossing_ns)
        for name in measured
        if name not in NOT_PROJECTED
    }


def collect(
    servers: Sequence[str], quick: bool, use_guest: bool, preloads: Sequence[str]
) -> dict[str, Any]:
    extra_sides = [f"--preload={preload}" for preload in preloads]
    machine = projection.this_machine()
    measured = measure(servers, quick, extra_sides)
    results: dict[str, Any] = {"machine": describe_machine(), "measured": measured}
    if not use_guest:
        return results
    say("    emulated: batch")
    counted = count_in_guest([name for name in servers if name in SERVERS], extra_sides)
    crossings = {"this CPU": machine.crossing_ns, "slow": projection.slow_crossing_ns()}
    speedups = {
        server: {
            label: project(measured[server][HEADLINE], shapes[HEADLINE], machine, crossing_ns)
            for label, crossing_ns in crossings.items()
        }
        for server, shapes in counted.items()
    }
    crossings_made = {
        server: {name: side["crossings"] for name, side in shapes[HEADLINE].items()}
        for server, shapes in counted.items()
    }
    projected = {"crossing_ns": crossings, "gate_ns": machine.gate_ns, "speedups": speedups}
    return results | {"emulated": crossings_made, "projected": projected}


def with_error(side: dict[str, Any], figure: str) -> str:
    return f"{side[figure]:.3f} ± {side[f'{figure}_error']:.3f}"


def print_by_side(title: str, rows: dict[str, dict[str, str]]) -> None:
    names = list(dict.fromkeys(name for cells in rows.values() for name in cells))
    lines = [[label, *(cells.get(name, "-") for name in names)] for label, cells in rows.items()]
    table(title, names, lines)


def print_measured(title: str, results: Results, figure: str) -> None:
    rows = {
        f"{server}, {SHAPES[shape]}": {
            name: with_error(side, figure) for name, side in sides.items() if name != "stock"
        }
        for server, shapes in results.items()
        for shape, sides in shapes.items()
    }
    print_by_side(title, rows)


def print_report(results: dict[str, Any]) -> None:
    measured = results["measured"]
    print(f"\nBatching, on {results['machine']}")
    print_measured("Measured: requests per second of server CPU, over stock", measured, "gain")
    chosen = {server: shapes[HEADLINE]["default"]["batch"] for server, shapes in measured.items()}
    print("again is stock once more; boxed is calls in mode user; default chose ", end="")
    print(", ".join(f"{back_end} for {server}" for server, back_end in chosen.items()))
    print_measured("Measured: p99 over stock", measured, "p99_ratio")
    if "projected" not in results:
        return
    rows = {
        server: {name: f"{count:.3f}" for name, count in sides.items()}
        for server, sides in results["emulated"].items()
    }
    print_by_side("Emulated: ring crossings per request, 50 connections", rows)
    projected = results["projected"]
    rows = {
        f"{server}, {projected['crossing_ns'][label]:,.0f} ns a crossing": {
            name: f"{speedup:.3f}" for name, speedup in sides.items()
        }
        for server, by_crossing in projected["speedups"].items()
        for label, sides in by_crossing.items()
    }
    gate = f"{projected['gate_ns']:.0f} ns for the gate"
    print_by_side(f"Projected: throughput over stock; boxed is calls in ring 0, with {gate}", rows)
