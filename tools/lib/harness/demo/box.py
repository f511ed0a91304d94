# SPDX-License-Identifier: MIT
"""Serves a real client from a stock and a boxed server in the guest, and compares them."""

import argparse
import os
import re
from pathlib import Path

from harness.common import HarnessError, built, json_output, print_table, run_main, say
from harness.guest_counts import Counts
from harness.measure import counts_in_guest
from harness.servers import SERVERS

REQUESTS = 10_000
LEAST_GATE_SHARE = 0.99
MOST_SIDE_EXITS_PER_REQUEST = 0.01


def check_boxed(counts: Counts) -> None:
    if counts.system_calls == 0 or counts.gate_calls < LEAST_GATE_SHARE * counts.system_calls:
        raise HarnessError(f"under 99% of the loop's system calls went through the gate: {counts}")
    if counts.side_exits >= MOST_SIDE_EXITS_PER_REQUEST * counts.requests:
        raise HarnessError(f"the loop left the box once in 100 requests, or more: {counts}")


def crossing_ns() -> float:
    """A null system call on the real CPU: the best of three runs."""
    options = ["--benchmark_filter=^getppid/stock", "--benchmark_format=json"]
    options.append("--benchmark_repetitions=3")
    runs = json_output([built("bin/bench-calls"), *options])["benchmarks"]
    return min(float(run["cpu_time"]) for run in runs if run["run_type"] == "iteration")


def describe_cpu() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    meltdown = Path("/sys/devices/system/cpu/vulnerabilities/meltdown")
    pti = "on" if meltdown.exists() and "PTI" in meltdown.read_text() else "off"
    return f"{model[1] if model else 'unknown CPU'}, PTI {pti}"


def describe_machine() -> str:
    return f"Linux {os.uname().release}, {describe_cpu()}"


def column(counts: Counts) -> dict[str, str]:
    requests = counts.requests
    return {
        "requests": f"{requests:,}",
        "system calls per request": f"{counts.system_calls / requests:.3f}",
        "  through the gate": f"{counts.gate_calls / counts.system_calls:.2%}",
        "side exits per 100 requests": f"{100 * counts.side_exits / requests:.3f}",
        "ring crossings per request": f"{counts.crossings / requests:.3f}",
        "guest instructions per request": f"{counts.cpu_ns / requests:,.0f}",
    }


def report(name: str, stock: Counts, boxed: Counts, crossing: float) -> None:
    print(f"\n{name} on the patched kernel, PTI on, without batching (emulated)")
    print(f"client: {SERVERS[name].client}; no wrong or missing reply\n")
    left, right = column(stock), column(boxed)
    print_table([("", "stock", "boxed"), *((row, left[row], right[row]) for row in left)])
    saved = stock.crossings / stock.requests - boxed.crossings / boxed.requests
    print(
        "\nThe instructions are the server's, in user code and in the kernel. A count prices a\n"
        "crossing at one instruction, so it shows the sandbox's cost and hides the gain.\n"
        f"A crossing (a null system call) costs {crossing:.0f} ns on this CPU "
        f"(measured; {describe_cpu()}).\n"
        f"Boxing avoids {saved:.2f} of them per request. tools/bench weighs that against the cost."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SERVERS)
    parser.add_argument("--requests", type=int, default=REQUESTS)
    options = parser.parse_args()
    crossing = crossing_ns()
    say("    booting the guest")
    sides = counts_in_guest(options.name, options.requests, ["--icount", "--pti", "on"])
    report(options.name, sides["stock"], sides["boxed"], crossing)
    check_boxed(sides["boxed"])
    return 0


if __name__ == "__main__":
    run_main(main)
