# SPDX-License-Identifier: MIT
"""Compares the verdicts of CPython's own tests, boxed and confined, with the native ones."""

import argparse
import contextlib
import fnmatch
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from harness.common import BUILD, HarnessError, built, environment, run_main, unpacked

from .excluded import CONFINED

MODULES = "signal threadsignals thread threading threading_local ctypes subprocess os mmap".split()
SIDES = ("native", "run", "confine")
CASES = Path(__file__).with_name("cases.py")
RESULTS = BUILD / "cpython"
# A shell's background job ignores some, and the tests' children would inherit that.
DEFAULT_SIGNALS = ("env", "--default-signal")

Verdicts = dict[str, str]


def matches(case: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatch(case, pattern) for pattern in patterns)


def read_verdicts(path: Path) -> Verdicts:
    return dict(line.rsplit(" ", 1) for line in path.read_text().splitlines())


def wrapper(side: str, scratch: Path, library: Path) -> list[str | Path]:
    if side == "native":
        return []
    if side == "run":
        return [built("bin/privbox"), "run", "--all", "--mode", "user", "--"]
    flags: list[str | Path] = ["--dir", scratch, "--read", library, "--read", CASES]
    return [built("bin/privbox"), "confine", "--network", *flags, "--"]


def ending_of(process: subprocess.Popen[bytes], verdicts: Path, timeout: int) -> str:
    """Waits for it while it makes progress, and stops what it leaves behind."""
    try:
        while time.time() - verdicts.stat().st_mtime < timeout:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return f"ended({process.wait(1)})"
        return "hung"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_module(side: str, module: str, options: argparse.Namespace) -> Verdicts:
    version = f"python3.{sys.version_info.minor}"
    library = unpacked(f"lib{version}-testsuite") / "usr/lib" / version
    kept, log = RESULTS / f"{module}.{side}", RESULTS / f"{module}.{side}.log"
    if side in options.side:
        kept.unlink(missing_ok=True)
        log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="privbox-cpython-") as name, log.open("ab") as output:
        scratch = Path(name)
        verdicts, work = scratch / "verdicts", scratch / "work"
        verdicts.write_text(kept.read_text() if kept.exists() else "")
        work.mkdir()
        python: list[str | Path] = [sys.executable, "-B", "-P", CASES, library, verdicts, module]
        while True:
            verdicts.touch()
            process = subprocess.Popen(
                [*DEFAULT_SIGNALS, *wrapper(side, scratch, library), *python, *options.cases],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=work,
                env=environment(TMPDIR=str(work), HOME=str(work), PYTHONPATH=""),
                start_new_session=True,
            )
            ending = ending_of(process, verdicts, options.timeout)
            cut_short = [c for c, word in read_verdicts(verdicts).items() if word == "started"]
            if not cut_short:
                break
            with verdicts.open("a") as file:
                file.writelines(f"{case} {ending}\n" for case in cut_short)
        shutil.copy(verdicts, kept)
    found = {c: word for c, word in read_verdicts(kept).items() if matches(c, options.cases)}
    return found | {f"{module}, outside its cases": ending}


def differences(side: str, native: Verdicts, other: Verdicts) -> tuple[list[str], int]:
    """A line for each case that differs, and how many more the manual excludes."""
    excluded = [each for group in CONFINED.values() for each in group] if side == "confine" else []
    differing = [case for case in native | other if native.get(case) != other.get(case)]
    lines = [
        f"  {case}: {other.get(case, 'not run')}, natively {native.get(case, 'not run')}"
        for case in differing
        if not matches(case, excluded)
    ]
    return lines, len(differing) - len(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/cpython", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE")
    parser.add_argument("--side", action="append", choices=SIDES)
    parser.add_argument("--cases", action="append", metavar="PATTERN")
    parser.add_argument("--timeout", type=int, default=600)
    options = parser.parse_args()
    options.side = options.side or SIDES
    options.cases = options.cases or ["*"]
    if unknown := [name for name in options.modules if name not in MODULES]:
        parser.error(f"no module is named {unknown[0]!r}. Choose from {' '.join(MODULES)}")

    RESULTS.mkdir(parents=True, exist_ok=True)
    failed, passed = [], 0
    for module in options.modules or MODULES:
        native = run_module("native", module, options)
        passed += (passing := list(native.values()).count("passed"))
        print(f"{module}, native: {len(native) - 1} cases, of which {passing} pass", flush=True)
        for side in (side for side in SIDES[1:] if side in options.side):
            lines, excluded = differences(side, native, run_module(side, module, options))
            summary = f"{module}, {side}: {len(lines)} differ, and {excluded} that are excluded"
            print(summary, *lines, sep="\n", flush=True)
            if lines:
                failed.append(f"{module}.{side}")
    if failed:
        raise HarnessError(f"verdicts differ in {', '.join(failed)}. The logs are in {RESULTS}")
    if passed == 0:
        raise HarnessError(f"no case passed natively. Check --cases, and the logs in {RESULTS}")
    return 0


if __name__ == "__main__":
    run_main(main)
