# SPDX-License-Identifier: MIT
"""Runs one unit of a server's own suite, in namespaces and a scratch tree of its own.

The suites use fixed ports and fixed names under /tmp, so they could neither run side by side nor
be kept away from the machine's own servers otherwise.
"""

import dataclasses
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

from harness.common import HarnessError, UnavailableError, batch_variables, environment, read_stats

UNIT_SECONDS = 2400
cancelled = threading.Event()


@dataclasses.dataclass(frozen=True)
class Unit:
    name: str
    command: tuple[str, ...]
    passed_tests: Callable[[str], list[str]]  # from the command's output


@dataclasses.dataclass(frozen=True)
class Flaky:
    """Tests that sometimes fail on the stock build. Their failure is reported, and is no pass."""

    tests: str  # a part of their names
    reason: str


@dataclasses.dataclass(frozen=True)
class Setting:
    """How our build is to run. Without a back end it chooses, and is not held to any."""

    mode: str
    batch: str | None = None

    @property
    def is_boxed(self) -> bool:
        return self.mode != "off"

    @property
    def is_batched(self) -> bool:
        return self.batch not in (None, "off")

    def variables(self) -> dict[str, str]:
        # Most tests talk on one connection, which would never be batched otherwise.
        return {"PRIVBOX_MODE": self.mode} | batch_variables(self.batch, always=self.is_batched)


@dataclasses.dataclass
class Outcome:
    succeeded: bool
    passed: Counter[str]
    gate_calls: int = 0
    side_exits: int = 0
    batched_calls: int = 0
    back_ends: frozenset[str] = frozenset()  # those that ran
    seconds: float = 0
    output: str = ""


def isolated(directory: Path, *command: str) -> list[str]:
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    namespaces = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    first_process = Path(__file__).with_name("isolate")
    return ["unshare", *user, *namespaces, str(first_process), str(directory), *command]


def require_isolation() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tree").mkdir()
        command = isolated(Path(scratch), "true")
        probe = subprocess.run(command, capture_output=True, text=True, check=False)
    if probe.returncode != 0:
        raise UnavailableError(f"the suites need namespaces of their own: {probe.stderr.strip()}")


def run_bounded(command: list[str], variables: dict[str, str], log: TextIO) -> int:
    """Killing unshare ends every process in the unit's namespace."""
    deadline = time.monotonic() + UNIT_SECONDS
    with subprocess.Popen(
        command, env=environment(**variables), stdin=subprocess.DEVNULL, stdout=log, stderr=log
    ) as process:
        while process.poll() is None:
            if cancelled.wait(0.1):
                process.kill()
                raise HarnessError("cancelled")
            if time.monotonic() > deadline:
                process.kill()
                process.wait()
                print(f"\nstopped after {UNIT_SECONDS} s", file=log)
        return process.returncode


def run_unit(unit: Unit, tree: Path, setting: Setting | None) -> Outcome:
    """Only processes that report the wanted mode add to the counts."""
    variables = {"TERM": "dumb", "TMPDIR": "/tmp"}
    if setting:
        variables |= setting.variables() | {"PRIVBOX_STATS": "/tmp/stats"}
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="privbox-unit-") as name:
        scratch = Path(name)
        scratch.chmod(0o1777)
        shutil.copytree(tree, scratch / "tree", symlinks=True)
        with (scratch / "output").open("w") as log:
            status = run_bounded(isolated(scratch, *unit.command), variables, log)
        output = (scratch / "output").read_text(errors="replace")
        lines = read_stats(scratch / "stats")
    stats = [line for line in lines if setting and line["mode"] == setting.mode]
    return Outcome(
        succeeded=status == 0,
        passed=Counter(unit.passed_tests(output)),
        gate_calls=sum(line["gate_calls"] for line in stats),
        side_exits=sum(line["side_exits"] for line in stats),
        batched_calls=sum(line["batched_calls"] for line in stats),
        back_ends=frozenset(line["batch"] for line in lines) - {"off"},
        seconds=time.monotonic() - started,
        output=output,
    )
