# SPDX-License-Identifier: MIT
"""Compares the ways to filter system calls, and times a domain's switch, signal and start."""

import argparse
import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.common import (
    SKIPPED,
    HarnessError,
    built,
    check_instruction_clock,
    environment,
    guest_command,
    json_output,
    module_command,
    python_command,
    run_main,
    say,
)

from .report import table

Sides = dict[str, dict[str, float]]
WAYS = ("dispatch", "delegate")
CALLS = {
    "unwanted": "a call that no filter wants",
    "wanted": "a call that a filter allows",
    "base_rule": "a call that a base rule answers",
    "signal": "sending and handling a signal",
    "switch": "a call into a domain, and back",
    "nginx": "nginx's worker, for a request",
}
JOBS = {"gcc": "gcc compiles and links a small file", "tar": "tar packs 1,000 files"}
STARTS = {
    "free_start": "running /bin/true",
    "confined_start": "the same with `privbox confine`",
    "confined_exec": "the same by exec, once confined",
    "scan": "  of each, copying and scanning code",
    "first_domain": "a process's first domain",
    "next_domain": "making and destroying another",
}


def measure(rounds: int, seconds: int) -> Sides:
    """On the running kernel. Leaves out, and names, what it lacks."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    sides: Sides = {}
    for side in ("none", "seccomp", "ptrace", *WAYS):
        command = [built("bin/bench-domain"), "domain" if side in WAYS else side, str(rounds)]
        result = subprocess.run(
            [*map(str, command), built("bin/privbox")],
            env=environment(PRIVBOX_INTERCEPT=side),
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode == SKIPPED:
            say(f"    skipped {side}: {result.stderr.strip()}")
        elif result.returncode != 0:
            raise HarnessError(f"bench-domain {side}: {result.stderr.strip()}")
        else:
            sides[side] = json.loads(result.stdout)
    ways = [way for way in WAYS if way in sides]
    served = json_output(module_command("domain_nginx", f"--seconds={seconds}", "free", *ways))
    for side, work in served.items():
        sides["none" if side == "free" else side]["nginx"] = work["cpu_ns"]
    runs = f"--runs={max(rounds // 5, 1)}"
    done = json_output(module_command("domain_jobs", runs, "free", "bubblewrap", *ways))
    for side, jobs in done.items():
        sides.setdefault("none" if side == "free" else side, {}).update(jobs)
    return sides


def collect(quick: bool, use_guest: bool) -> dict[str, Any]:
    say("    measured: domain")
    efforts = ("5", "1") if quick else ("100", "5")
    results = {"measured": json_output(python_command("-m", "drivers.domain", *efforts))}
    if use_guest:
        say("    emulated: domain")
        command = guest_command(
            python_command("-m", "drivers.domain", "2", "1"), "--icount", "--pti", "on"
        )
        results["emulated"] = json_output(command)
        check_instruction_clock(results["emulated"]["none"]["thousand_nops"])
    return results


def print_rows(
    title: str, sides: Sides, labels: dict[str, str], cell: Callable[[str, float], str]
) -> None:
    columns = [side for side in sides if labels.keys() & sides[side].keys()]
    rows = [
        [
            label,
            *(cell(name, sides[side][name]) if name in sides[side] else "-" for side in columns),
        ]
        for name, label in labels.items()
    ]
    table(title, columns, rows)


def print_figures(label: str, unit: str, large_unit: str, sides: Sides) -> None:
    def with_ratio(name: str, value: float) -> str:
        plain = sides["none"].get(name)
        return f"{value:,.0f}" + (f" ({value / plain:.3f})" if plain else "")

    print_rows(f"{label}: domains, in {unit} (and over no filter)", sides, CALLS, with_ratio)

    def in_large_unit(name: str, value: float) -> str:
        return f"{value / 1e6:.1f} ({value / sides['none'][name]:.2f})"

    print_rows(
        f"{label}: confined jobs, in {large_unit} (and over free)", sides, JOBS, in_large_unit
    )
    print_rows(f"{label}: start-up, in {large_unit}", sides, STARTS, lambda _, x: f"{x / 1e6:.2f}")


def run(output: Path, quick: bool, use_guest: bool) -> None:
    results = collect(quick, use_guest)
    (output / "domain.json").write_text(json.dumps(results, indent=1) + "\n")
    print_figures("Measured", "ns", "ms", results["measured"])
    if "emulated" in results:
        print_figures("Emulated", "instructions", "millions of instructions", results["emulated"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rounds", type=int)
    parser.add_argument("seconds", type=int)
    options = parser.parse_args()
    print(json.dumps(measure(options.rounds, options.seconds)))
    return 0


if __name__ == "__main__":
    run_main(main)
