# SPDX-License-Identifier: MIT
"""Random C programs, natively and boxed. They are too short to sample, so the proof is exact."""

import dataclasses
import tempfile
from pathlib import Path

from harness.common import HarnessError
from harness.launcher import boxed, check_same, outcome_of, output_of

BUILDS = [(compiler, f"-O{level}") for level in range(4) for compiler in ("gcc", "clang")]
SHAPE = "--max-funcs 5 --max-block-depth 3 --max-array-dim 2 --max-array-len-per-dim 6 --concise"
# After these exits the thread goes on in the box, without one native instruction of the program.
TRANSLATING_EXITS = {"untranslated", "relink", "flags"}


def build_of(seed: int) -> tuple[str, str]:
    return BUILDS[seed % len(BUILDS)]


def compile_witness(directory: Path) -> Path:
    source = Path(__file__).with_name("witness.cpp")
    output_of(["g++", "-O1", "-fno-exceptions", "-c", source, "-o", directory / "witness.o"])
    return directory / "witness.o"


def check_stayed_boxed(report: str, last_words: bytes) -> None:
    """The witness speaks from a destructor, and the report lists every exit before that."""
    if last_words != b"boxed":
        raise HarnessError(f"it did not end in the box: {last_words!r}")
    exits = [line.split() for line in report.splitlines() if line.startswith("exit ")]
    if not exits:
        raise HarnessError("its report lists no translation")
    if others := {fields[2] for fields in exits} - TRANSLATING_EXITS:
        raise HarnessError(f"it left the box: {', '.join(sorted(others))}")


def check_seed(seed: int, witness: Path) -> bool:
    """False if the program does not end natively, or crashes there, and so says nothing."""
    with tempfile.TemporaryDirectory(prefix="privbox-csmith-") as scratch:
        directory = Path(scratch)
        output_of(["csmith", "--seed", str(seed), *SHAPE.split(), "-o", "random.c"], directory)
        # Lazy binding would save the vector state, which is a side exit.
        options = ["-w", "-I/usr/include/csmith", "-Wl,-z,now", "random.c", "-o", "random"]
        output_of([*build_of(seed), *options, witness], directory)
        # With this argument it prints a checksum after each variable.
        command = ["./random", "1"]
        native = outcome_of(command, directory, {"CORPUS_LIMIT_TIME": "1"})
        if native.status < 0:
            return False
        if native.status != 0 or b"checksum = " not in native.output:
            raise HarnessError(f"natively it gives no checksum, and status {native.status}")
        # So short a program is optimised only if asked.
        for tuning in ({}, {"PRIVBOX_WARM_UP": "1"}):
            in_box = outcome_of(boxed(command), directory, {"PRIVBOX_REPORT": "report"} | tuning)
            check_same(native, dataclasses.replace(in_box, errors=native.errors))
            check_stayed_boxed((directory / "report").read_text(), in_box.errors)
    return True
