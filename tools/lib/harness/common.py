# SPDX-License-Identifier: MIT
"""Paths, errors and the way into the guest."""

import json
import os
import platform
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("PRIVBOX_BUILD_DIR", ROOT / "build")).resolve()
SETTINGS = ("PRIVBOX_MODE", "PRIVBOX_STATS", "PRIVBOX_PACE", "PRIVBOX_BATCH", "PRIVBOX_BATCH_LEAST")
SKIPPED = 77
KNOWN_LOOP_INSTRUCTIONS = 1000
IS_DEBIAN_12 = platform.freedesktop_os_release().get("VERSION_CODENAME") == "bookworm"
HAPROXY_LIBRARIES = (
    ("liblua5.3-0", "libopentracing-c-wrapper0", "libopentracing1")
    if IS_DEBIAN_12
    else ("liblua5.4-0", "libopentracing-c-wrapper0t64", "libopentracing1")
)


class HarnessError(Exception):
    """A failure whose text is all that the user needs."""


class UnavailableError(HarnessError):
    """This machine cannot run the check."""


def built(path: str) -> Path:
    if not (BUILD / path).exists():
        raise HarnessError(f"{BUILD / path} is missing. Run tools/build.")
    return BUILD / path


def unpacked(package: str) -> Path:
    """The files of a Debian package. The guest has no network, so ask on the host first."""
    command = [str(ROOT / "tools/lib/debian-unpack"), package]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        raise HarnessError(f"Debian's package {package} could not be fetched")
    return Path(result.stdout.removesuffix("\n"))


def process_cpu_ns(pid: int) -> int:
    """By the clock that clock_getcpuclockid names. Under --icount, the process's instructions."""
    return time.clock_gettime_ns((~pid << 3) | 2)


def check_instruction_clock(counted: float) -> None:
    """Takes the guest's time for a loop of known length."""
    if abs(counted - KNOWN_LOOP_INSTRUCTIONS) > KNOWN_LOOP_INSTRUCTIONS / 100:
        raise HarnessError(f"the guest counts {counted} for {KNOWN_LOOP_INSTRUCTIONS} instructions")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def environment(**variables: str) -> dict[str, str]:
    """The caller's environment without its Privbox settings, which would skew a comparison."""
    return {k: v for k, v in os.environ.items() if k not in SETTINGS} | variables


def batch_variables(back_end: str | None, *, always: bool = False) -> dict[str, str]:
    """None leaves the default. With `always` one ready socket is enough, which tests need."""
    chosen = {"PRIVBOX_BATCH": back_end} if back_end else {}
    return chosen | ({"PRIVBOX_BATCH_LEAST": "1"} if always else {})


def read_stats(path: Path) -> list[dict[str, Any]]:
    """The lines of a PRIVBOX_STATS file."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def guest_command(command: Sequence[str | Path], *vm_options: str) -> list[str]:
    return [str(ROOT / "tools/vm"), *vm_options, "--", *map(str, command)]


def python_command(*arguments: str, build: Path = BUILD) -> list[str]:
    variables = [f"PYTHONPATH={ROOT}/tools/lib:{ROOT}/benchmarks", f"PRIVBOX_BUILD_DIR={build}"]
    return ["env", *variables, sys.executable, "-B", *arguments]


def module_command(module: str, *arguments: str) -> list[str]:
    return python_command("-m", f"harness.{module}", *arguments)


def json_output(command: Sequence[str | Path]) -> Any:
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment(), check=False
    )
    if result.returncode != 0:
        raise HarnessError(f"status {result.returncode} from {' '.join(map(str, command))}")
    return json.loads(result.stdout)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is text, the others are figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for label, *figures in rows:
        cells = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
        print("   ".join([label.ljust(widths[0]), *cells]).rstrip())


def run_main(main: Callable[[], int]) -> NoReturn:
    # As an exception, so that servers are stopped and scratch files removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except UnavailableError as error:
        say(f"SKIPPED: {error}")
        sys.exit(SKIPPED)
    except HarnessError as error:
        say(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
