# SPDX-License-Identifier: MIT
"""Runs the Google Benchmark programs, and reduces their JSON to {workload: {side: figures}}."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.common import HarnessError, built, environment, guest_command, say

Figures = dict[str, float]
Results = dict[str, dict[str, Figures]]

CALL_COUNTERS = ("gate_calls", "side_exits", "cycles", "instructions", "branch_misses")


def run(command: Sequence[str | Path], vm_options: Sequence[str] | None, raw: Path) -> Any:
    """In the guest if there are options for it. Keeps the program's own JSON in a file."""
    command = [*command, "--benchmark_format=json"]
    if vm_options is not None:
        command = guest_command(command, *vm_options)
    with raw.open("w") as output:
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, env=environment())  # noqa: PLW1510
    try:
        report = json.loads(raw.read_text())
    except json.JSONDecodeError:
        raise HarnessError(f"no results from {' '.join(map(str, command))}") from None
    errors = {r["name"]: r["error_message"] for r in report["benchmarks"] if "error_message" in r}
    for name, message in errors.items():
        if "/io_uring" not in name:
            raise HarnessError(f"{name}: {message}")
        say(f"    skipped {name}: {message}")
    return report


def registration_order(entry: Any) -> tuple[int, int]:
    return entry["family_index"], entry["per_family_instance_index"]


def reduce_calls(report: Any) -> Results:
    """Keeps each benchmark's fastest repetition: a disturbance only ever adds time."""
    results: Results = {}
    for entry in sorted(report["benchmarks"], key=registration_order):
        if entry["run_type"] != "iteration" or "error_message" in entry:
            continue
        workload, side, *size = entry["name"].split("/")
        sides = results.setdefault("/bytes:".join([workload, *size]), {})
        if side not in sides or entry["cpu_time"] < sides[side]["cpu_ns"]:
            counters = {k: v for k, v in entry.items() if k.startswith(CALL_COUNTERS)}
            sides[side] = {"cpu_ns": entry["cpu_time"]} | counters
    return results


def reduce_servers(report: Any) -> Results:
    results: Results = {}
    for entry in report["benchmarks"]:
        sides = results.setdefault(entry["name"].partition("/iterations:")[0], {})
        for name, value in entry.items():
            side, dot, figure = name.partition(".")
            if dot:
                sides.setdefault(side, {})[figure] = value
    return results


def calls_command(mode: str, pattern: str, repetitions: int, seconds: float) -> list[str]:
    return [
        *("env", f"PRIVBOX_MODE={mode}", str(built("bin/bench-calls"))),
        f"--benchmark_filter={pattern}",
        f"--benchmark_repetitions={repetitions}",
        f"--benchmark_min_time={seconds}",
        "--benchmark_enable_random_interleaving",
    ]


def servers_command(mode: str, pattern: str, rounds: int, cold_ms: int) -> list[str]:
    options = [f"--mode={mode}", f"--rounds={rounds}", f"--cold_ms={cold_ms}"]
    return [str(built("bin/bench-servers")), *options, f"--benchmark_filter={pattern}"]
