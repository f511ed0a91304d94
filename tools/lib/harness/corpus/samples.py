# SPDX-License-Identifier: MIT
"""Samples a command's user CPU time with perf, and says what kind of code each sample fell in."""

import collections
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from harness.common import HarnessError, UnavailableError
from harness.launcher import Command, outcome_of, output_of

PERIOD_NS = 200_000
# Start-up ends at a process's first translated sample, or after this many: 100 ms.
LONGEST_START_UP = 500
FEWEST_SAMPLES = 200
LEAST_SHARE = 0.99

# From kernel/abi/privbox.h.
DOORS = 0x82000
THUNKS = 0x0E000000
BOX_SIZE = 0x10000000
# From jit/runtime/state/threads.hpp: the runtime's stack lies just below a box's return stack.
PAGE = 0x1000
RUNTIME_STACK = 63 * PAGE

RUNTIME = re.compile(r"/libprivbox-run\.so|/libZydis\.so")
GENERATED = re.compile(r"/tmp/perf-\d+\.map|//anon|/dev/zero|/memfd:|\[")
EXEC = re.compile(r" *(\d+) PERF_RECORD_COMM exec:")
FORK = re.compile(r" *(\d+) PERF_RECORD_FORK\((\d+):")
MAPPING = re.compile(r" *(\d+) PERF_RECORD_MMAP2 \S+ \[(0x[0-9a-f]+)\(.*\]: \S+ (.*)")
SAMPLE = re.compile(r" *(\d+) +([0-9a-f]+) \((.*)\) ABI:\d +SP:(0x[0-9a-f]+)")
RECORD = f"perf record -q -N -B --no-bpf-event -e cpu-clock:u --user-regs=sp -c {PERIOD_NS}".split()


@dataclasses.dataclass
class Samples:
    start_up: int = 0
    translating: int = 0
    generated: int = 0
    translated: int = 0
    native: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    @property
    def judged(self) -> int:
        return self.translated + self.native.total()

    @property
    def share(self) -> float:
        return self.translated / max(self.judged, 1)

    def check(self) -> None:
        if self.judged < FEWEST_SAMPLES:
            raise HarnessError(f"{self.judged} samples are too few to judge")
        if self.share < LEAST_SHARE:
            places = ", ".join(f"{count} in {name}" for name, count in self.native.most_common(3))
            raise HarnessError(f"only {self.share:.2%} of the samples are translated: {places}")


def classify(lines: Iterable[str]) -> Samples:
    """Reads `perf script`. A twin's doors are the first code that the runtime maps."""
    samples = Samples()
    twins: list[int] = []
    awaiting_twin: set[str] = set()
    start_up_left: dict[str, int] = collections.defaultdict(int)
    stack_tops: dict[str, set[int]] = collections.defaultdict(set)
    for line in lines:
        if found := EXEC.match(line):
            start_up_left[found[1]] = LONGEST_START_UP
            stack_tops[found[1]].clear()
        elif found := FORK.match(line):
            stack_tops[found[2]] |= stack_tops[found[1]]
        elif found := MAPPING.match(line):
            if found[3].endswith("/libprivbox-run.so"):
                awaiting_twin.add(found[1])
            elif found[3] == "//anon" and found[1] in awaiting_twin:
                awaiting_twin.remove(found[1])
                twins.append(int(found[2], 16) - DOORS)
        elif found := SAMPLE.match(line):
            pid, address, place = found[1], int(found[2], 16), found[3]
            stack = int(found[4], 16)
            anonymous = place != "[vdso]" and GENERATED.match(place)
            offsets = [address - base for base in twins if 0 <= address - base < BOX_SIZE]
            if anonymous and offsets and offsets[-1] < THUNKS:
                samples.translated += 1
                start_up_left[pid] = 0
                # A door may still be on the program's stack.
                if offsets[-1] >= DOORS + PAGE:
                    stack_tops[pid].add(stack | (PAGE - 1))
            elif anonymous and offsets:
                samples.native["side exits"] += 1
            elif RUNTIME.search(place) or any(
                0 <= top - stack < RUNTIME_STACK for top in stack_tops[pid]
            ):
                samples.translating += 1
            elif start_up_left[pid] > 0:
                samples.start_up += 1
                start_up_left[pid] -= 1
            elif anonymous:
                samples.generated += 1
            else:
                samples.native[Path(place).name] += 1
        elif "PERF_RECORD_LOST" in line:
            raise HarnessError("perf lost samples")
    return samples


def require_perf(directory: Path) -> None:
    trial = outcome_of(sampled(["true"], directory / "trial"))
    if trial.status != 0:
        raise UnavailableError("perf may not sample here: set kernel.perf_event_paranoid=2")


def sampled(command: Command, data: Path) -> list[str | Path]:
    return ["env", "PRIVBOX_PERF_MAP=0", *RECORD, "-o", data, "--", *command]


def read_samples(data: Path) -> Samples:
    events = ["--show-mmap-events", "--show-task-events", "--show-lost-events"]
    script = output_of(["perf", "script", "-i", data, "-F", "pid,ip,dso,uregs", *events])
    return classify(script.decode(errors="replace").splitlines())
