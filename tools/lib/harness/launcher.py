# SPDX-License-Identifier: MIT
"""Runs a command natively or under `privbox run`, and never for ever."""

import contextlib
import dataclasses
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from .common import HarnessError, built, environment

PATIENCE_SECONDS = 600

Command = Sequence[str | Path]


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int
    output: bytes
    errors: bytes


def boxed(
    command: Command, mode: str = "user", everything: bool = True, batched: bool = False
) -> list[str | Path]:
    options = ["--all"] * everything + ["--batch"] * batched
    return [built("bin/privbox"), "run", "--mode", mode, *options, "--", *command]


def outcome_of(
    command: Command,
    directory: Path | None = None,
    variables: Mapping[str, str] | None = None,
    given: bytes = b"",
) -> Outcome:
    try:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=environment(**(variables or {})),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise HarnessError(f"{command[0]} is missing. tools/corpus installs it.") from None
    with process:
        try:
            output, errors = process.communicate(given, PATIENCE_SECONDS)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise HarnessError(f"still running after {PATIENCE_SECONDS} s: {command}") from None
            raise
    return Outcome(process.returncode, output, errors)


def output_of(command: Command, directory: Path | None = None) -> bytes:
    outcome = outcome_of(command, directory)
    if outcome.status != 0:
        errors = outcome.errors.decode(errors="replace")
        raise HarnessError(f"status {outcome.status} from {command[0]}:\n{errors}")
    return outcome.output


def check_same(native: Outcome, in_box: Outcome) -> None:
    if in_box.status != native.status:
        errors = in_box.errors[-400:].decode(errors="replace")
        raise HarnessError(f"status {in_box.status} boxed, {native.status} natively. {errors}")
    for name in ("output", "errors"):
        expected, actual = getattr(native, name), getattr(in_box, name)
        if actual != expected:
            at = len(os.path.commonprefix([expected, actual]))
            raise HarnessError(
                f"{name}, from byte {at}: {actual[at : at + 200]!r} boxed, "
                f"{expected[at : at + 200]!r} natively"
            )
