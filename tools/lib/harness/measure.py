# SPDX-License-Identifier: MIT
"""What the demo, the tests and the benchmarks measure of a server."""

import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from .common import UnavailableError, guest_command, json_output, module_command
from .guest_counts import Counts
from .servers import SERVERS

STRACE_LINE = re.compile(r"^(\d+) +\[([0-9a-f]+)\] \w+\(")


def counts_in_guest(
    name: str, requests: int, vm_options: Sequence[str], options: Sequence[str] = ()
) -> dict[str, Counts]:
    """The kernel's counts for the sides "stock" and "boxed"."""
    command = module_command("guest_counts", name, str(requests), *options)
    sides = json_output(guest_command(command, *vm_options))
    return {side: Counts(**fields) for side, fields in sides.items()}


def program_code_ranges(maps: str) -> list[range]:
    """The mappings of ELF files and the vDSO. The twin is neither."""
    ranges = []
    for line in maps.splitlines():
        addresses, _, _, _, _, *path = line.split(maxsplit=5)
        if path and (path[0] == "[vdso]" or path[0].startswith("/")) and "memfd:" not in path[0]:
            start, end = addresses.split("-")
            ranges.append(range(int(start, 16), int(end, 16)))
    return ranges


def classify_trace(lines: Iterable[str], threads: Sequence[int], maps: str) -> Counts:
    native = program_code_ranges(maps)
    counts = Counts()
    for line in lines:
        if (call := STRACE_LINE.match(line)) and int(call[1]) in threads:
            address = int(call[2], 16)
            counts.system_calls += 1
            counts.gate_calls += not any(address in code for code in native)
    return counts


def system_calls_in_mode_user(
    name: str, requests: int, options: Sequence[str] = (), mode: str = "user"
) -> Counts:
    """A stock kernel has no gate count, but a call's address tells the twin's door from libc."""
    if subprocess.run(["strace", "true"], capture_output=True, check=False).returncode != 0:
        raise UnavailableError("strace may not trace its child here")
    with tempfile.NamedTemporaryFile("r", errors="replace") as trace:
        strace = ["strace", "--follow-forks", "-i", "-qq", "-e", "raw=all", "-o", trace.name]
        with SERVERS[name](mode, options, wrapper=strace, batch="off") as server:
            server.load(requests // 4)
            trace.read()
            served = server.load(requests)
            maps = Path(f"/proc/{server.pid}/maps").read_text()
            counts = classify_trace(trace.readlines(), server.loop_threads(), maps)
            counts.requests = served
            return counts


def footprint(name: str, runs: int) -> dict[str, dict[str, float]]:
    """Time from exec to the first reply, and peak resident memory once the same load is served."""
    modes = {"stock": None, "boxed": "user"}
    starts: dict[str, list[float]] = {side: [] for side in modes}
    for _ in range(runs):
        for side, mode in modes.items():
            with SERVERS[name](mode, batch="off") as server:
                starts[side].append(1000 * server.startup_seconds)
    figures = {}
    for side, mode in modes.items():
        with SERVERS[name](mode, batch="off") as server:
            server.load(20_000)
            figures[side] = {
                "startup_ms": statistics.median(starts[side]),
                "best_startup_ms": min(starts[side]),
                "memory_mib": server.memory_bytes() / 2**20,
                "peak_memory_mib": server.peak_memory_bytes() / 2**20,
            }
    return figures
