# SPDX-License-Identifier: MIT
"""What a box costs around its steady state: forks, start-up, stalls, memory and side exits."""

import csv
import dataclasses
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.common import (
    HarnessError,
    built,
    guest_command,
    json_output,
    print_table,
    python_command,
    read_stats,
    run_main,
    say,
)
from harness.launcher import Command, boxed, output_of
from harness.servers import LOOPBACK, Redis, run_client

from . import daemons
from .programs import children_cpu_ns

# Mode user never leaves the box to spare a request, unless it is given mode auto's pace.
PACE = {"PRIVBOX_PACE": "32"}


@dataclasses.dataclass
class Row:
    label: str
    figure: str
    native: float
    boxed: float


def wrapper(variables: Mapping[str, object] | None = None, mode: str = "user") -> Command:
    settings = [f"{name}={value}" for name, value in (variables or {}).items()]
    return ["env", *settings, *boxed([], mode)]


def subject(work: str, count: int) -> Command:
    return [built("bin/bench-costs"), work, str(count)]


def substitutions(count: int) -> Command:
    return ["bash", "-c", f"for i in $(seq {count}); do x=$(echo $i); done"]


def cpu_ms(command: Command, runs: int) -> float:
    def once() -> float:
        before = children_cpu_ns()
        output_of(command)
        return (children_cpu_ns() - before) / 1e6

    return min(once() for _ in range(runs))


def forks(label: str, mode: str, scale: int, runs: int) -> Iterator[Row]:
    """The cost of one more, so that the parent's own translation is left out."""
    count = 100 * scale
    works = {
        "A fork and a short child": (subject("forks", 20), subject("forks", 20 + count)),
        "A command substitution in bash": (substitutions(20), substitutions(20 + count)),
    }
    for name, (few, many) in works.items():
        sides: tuple[Command, Command] = ([], wrapper(mode=mode))
        times = [cpu_ms([*side, *many], runs) - cpu_ms([*side, *few], runs) for side in sides]
        yield Row(label, f"{name}, ms of CPU", *(total / count for total in times))


def in_guest(scale: int) -> Iterator[Row]:
    """Under --icount a millisecond is a million instructions."""
    works = {
        f"{10 * scale} forks": subject("forks", 10 * scale),
        f"{200_000 * scale:,} calls of generated code": subject("generated", 200_000 * scale),
        f"{100 * scale:,} cycles of a plug-in": subject("plugins", 100 * scale),
        f"{100 * scale:,} substitutions in bash": substitutions(100 * scale),
    }
    cpu_ms(boxed(substitutions(1), "auto", everything=False), 1)  # fills the page cache
    for name, command in works.items():
        times = [cpu_ms(boxed(command, mode, everything=False), 1) for mode in ("off", "auto")]
        yield Row("emulated", f"Mode auto beside off: {name}, ms", *times)
    yield from forks("emulated", "kernel", scale, 1)


def workers_memory(scale: int) -> Iterator[Row]:
    def pss_mib(side: Command, workers: int) -> float:
        with daemons.nginx(side, workers) as server:
            server.load(8000 * scale)
            return server.pss_bytes() / 2**20

    sides: tuple[Command, Command] = ([], wrapper(PACE))
    one, eight = ([pss_mib(side, workers) for side in sides] for workers in (1, 8))
    yield Row("measured", "nginx's PSS with one worker, MiB", *one)
    yield Row("measured", "With eight, MiB", *eight)
    yield Row("measured", "Eight over one", eight[0] / one[0], eight[1] / one[1])


def slowest_request_ms(server: Redis) -> float:
    """Of the first 50,000, which take about a second."""
    client = built("servers/redis/stock/src/redis-benchmark")
    load = ["-t", "ping,get,set,incr", "-c", "50", "-n", "10000", "--csv"]
    report = run_client([client, "-h", LOOPBACK, "-p", str(server.port), *load])
    return max(float(row["max_latency_ms"]) for row in csv.DictReader(report.splitlines()))


def redis_start(starts: int) -> Iterator[Row]:
    """The best of the starts, since a disturbance only ever adds time."""
    sides = [(None, {}), ("user", PACE), ("user", {})]
    startups: list[list[float]] = [[] for _ in sides]
    slowest: list[list[float]] = [[] for _ in sides]
    for _ in range(starts):
        for index, (mode, variables) in enumerate(sides):
            with Redis(mode, batch="off", variables=variables) as server:
                startups[index].append(1000 * server.startup_seconds)
                slowest[index].append(slowest_request_ms(server))
    for name, times in (("start-up", startups), ("slowest request of the first second", slowest)):
        stock, paced, unpaced = map(min, times)
        yield Row("measured", f"Redis's {name}, ms", stock, paced)
        yield Row("measured", "  with no pace", stock, unpaced)


def unmodified_server(name: str, scale: int) -> Iterator[Row]:
    """A process counts its side exits as it ends, so warm ones are the difference of two runs."""
    requests = 20_000 * scale
    first = 200 if name == "PostgreSQL" else 1

    def run(side: Command, count: int) -> float:
        with daemons.DAEMONS[name](side) as server:
            start = time.monotonic()
            server.load(first)
            took = 1000 * (time.monotonic() - start)
            if count != 0:
                server.load(count)
        return took

    exits, times = [], []
    for count in (requests, 2 * requests):
        with tempfile.TemporaryDirectory() as directory:
            stats = Path(directory, "stats")
            times.append(run(wrapper(PACE | {"PRIVBOX_STATS": str(stats)}), count))
            lines = read_stats(stats)
        if sum(line["gate_calls"] for line in lines) < count:
            raise HarnessError(f"{name} did not serve its requests from the box: {lines}")
        exits.append(sum(line["side_exits"] for line in lines))
    what = "first request" if first == 1 else f"first connection, with {first} selects"
    yield Row("measured", f"{name}'s {what}, ms", run([], 0), min(times))
    yield Row("measured", "  side exits a request, warm", 0, max(exits[1] - exits[0], 0) / requests)


def collect(scale: int, quick: bool, use_guest: bool) -> list[Row]:
    rows: list[Row] = []
    if use_guest:
        say("    emulated: mode auto, and forks")
        command = guest_command(python_command("-m", "drivers.costs", str(scale)), "--icount")
        rows += [Row(**fields) for fields in json_output(command)]
    say("    measured: forks, memory and Redis's start")
    rows += forks("measured", "user", scale, 3 if quick else 9)
    rows += workers_memory(scale)
    rows += redis_start(3 if quick else 11)
    for name in daemons.DAEMONS:
        say(f"    measured: {name}")
        rows += unmodified_server(name, scale)
    return rows


def steady_state(
    results: Mapping[str, Mapping[str, Mapping[str, Mapping[str, float]]]],
) -> list[Row]:
    """From the workloads memcached, redis and programs, if they ran."""
    rows = []
    for name in ("memcached", "redis"):
        if sides := results.get("emulated", {}).get(name):
            counts = (sides[side]["cpu_ns"] for side in ("stock", "boxed"))
            rows.append(Row("emulated", f"Instructions a request, {name}", *counts))
    if programs := results.get("programs"):
        means = (
            statistics.geometric_mean(sides[side]["cpu_ns"] / 1e6 for sides in programs.values())
            for side in ("stock", "boxed")
        )
        rows.append(Row("measured", "CPU-bound programs, geometric mean, ms", *means))
    return rows


def print_report(rows: list[Row]) -> None:
    def cells(row: Row) -> list[str]:
        digits = 0 if row.native >= 1000 else 1 if row.native >= 10 else 2 if row.native else 4
        ratio = f"{row.boxed / row.native:.2f}" if row.native else "-"
        figures = (f"{value:,.{digits}f}" for value in (row.native, row.boxed))
        return [row.figure, row.label, *figures, ratio]

    print("\nWhat a box costs")
    print_table([["", "", "native", "boxed", "ratio"], *map(cells, rows)])


def main() -> int:
    """The part that runs in the guest."""
    print(json.dumps([dataclasses.asdict(row) for row in in_guest(int(sys.argv[1]))]))
    return 0


if __name__ == "__main__":
    run_main(main)
