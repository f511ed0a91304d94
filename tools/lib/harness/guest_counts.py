# SPDX-License-Identifier: MIT
"""In the guest: loads a server, stock and boxed, and prints the kernel's counts as JSON."""

import argparse
import ctypes
import dataclasses
import json
import os
import struct
import sys
from pathlib import Path

from .common import HarnessError, process_cpu_ns, run_main, say
from .servers import SERVERS, Server

SYS_PERF_EVENT_OPEN = 298
PERF_TYPE_TRACEPOINT = 2
PERF_ATTR_SIZE = 64
SYS_ENTER = Path("/sys/kernel/tracing/events/raw_syscalls/sys_enter/id")


@dataclasses.dataclass
class Counts:
    """Of the loop's threads, after warm-up. Under --icount a nanosecond is an instruction."""

    requests: int = 0
    system_calls: int = 0
    gate_calls: int = 0
    side_exits: int = 0
    cpu_ns: int = 0

    @property
    def crossings(self) -> int:
        """A side exit and the invoke that follows it make one round trip, counted at the invoke."""
        return self.system_calls - self.gate_calls


def open_system_call_counter(thread: int) -> int:
    attributes = struct.pack(
        "IIQ", PERF_TYPE_TRACEPOINT, PERF_ATTR_SIZE, int(SYS_ENTER.read_text())
    )
    buffer = ctypes.create_string_buffer(attributes, PERF_ATTR_SIZE)
    libc = ctypes.CDLL(None, use_errno=True)
    arguments = map(ctypes.c_long, (thread, -1, -1, 0))
    descriptor = int(libc.syscall(SYS_PERF_EVENT_OPEN, buffer, *arguments))
    if descriptor < 0:
        raise HarnessError(f"cannot count system calls: {os.strerror(ctypes.get_errno())}")
    return descriptor


def box_count(server: Server, name: str) -> int:
    total = 0
    for thread in server.loop_threads():
        lines = Path(f"/proc/{server.pid}/task/{thread}/privbox").read_text().splitlines()
        total += sum(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))
    return total


def count(server: Server, requests: int) -> Counts:
    server.load(requests)
    counts = Counts()

    counters = [open_system_call_counter(thread) for thread in server.loop_threads()]
    gate_calls, side_exits = box_count(server, "gate_calls"), box_count(server, "side_exits")
    counts.requests = server.load(requests)
    counts.gate_calls = box_count(server, "gate_calls") - gate_calls
    counts.side_exits = box_count(server, "side_exits") - side_exits
    for counter in counters:
        counts.system_calls += int.from_bytes(os.read(counter, 8), sys.byteorder)
        os.close(counter)

    # A pass of its own, since the tracepoint adds instructions to every system call. It comes last,
    # when the hot code has been optimised.
    before = process_cpu_ns(server.pid)
    timed_requests = server.load(requests)
    counts.cpu_ns = (process_cpu_ns(server.pid) - before) * counts.requests // timed_requests
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SERVERS)
    parser.add_argument("requests", type=int)
    parser.add_argument("options", nargs=argparse.REMAINDER, help="for the server")
    options = parser.parse_args()
    sides = {}
    for side, mode in (("stock", None), ("boxed", "kernel")):
        say(f"    {side} {options.name} is serving")
        with SERVERS[options.name](mode, options.options, batch="off") as server:
            sides[side] = dataclasses.asdict(count(server, options.requests))
            if mode and (ran := server.stop().get("mode")) != mode:
                raise HarnessError(f"the boxed server ran in mode {ran}, not {mode}")
    print(json.dumps(sides))
    return 0


if __name__ == "__main__":
    run_main(main)
