# SPDX-License-Identifier: MIT
"""Compares programs under `privbox run --mode user --all` with their native runs."""

import argparse
import collections
import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from harness.common import HarnessError, built, run_main

from . import csmith
from .programs import PROGRAMS, QUICK, WITH_JIT, run_program, write_input
from .samples import require_perf

ROW = "{:<10} {:>8} {:>10} {:>7} {:>9} {:>11} {:>8}  {}"
QUICK_SEEDS = 16


def check_programs(names: Sequence[str], directory: Path) -> list[str]:
    """Returns the failures."""
    require_perf(directory)
    write_input(directory)
    print(ROW.format(*"program share translated native generated translating start-up".split(), ""))
    failures = []
    for name in names:
        figures, verdict = ["-"] * 6, "same"
        try:
            got = run_program(name, directory)
            counts = (
                got.translated,
                got.native.total(),
                got.generated,
                got.translating,
                got.start_up,
            )
            figures = [f"{got.share:.2%}", *map(str, counts)]
            if name in WITH_JIT:
                verdict = "same; its share is not judged"
            else:
                got.check()
        except HarnessError as error:
            failures.append(name)
            verdict = f"FAILED: {error}"
        print(ROW.format(name, *figures, verdict), flush=True)
    return failures


def check_csmith(first_seed: int, count: int, directory: Path) -> list[str]:
    """Returns the failures."""
    witness = csmith.compile_witness(directory)
    passed: collections.Counter[str] = collections.Counter()
    failures = []
    left_out = 0
    for seed in itertools.count(first_seed):
        build = " ".join(csmith.build_of(seed))
        try:
            if csmith.check_seed(seed, witness):
                passed[build] += 1
            else:
                left_out += 1
        except HarnessError as error:
            failures.append(f"seed {seed}")
            print(f"csmith: seed {seed}, {build}, FAILED: {error}", flush=True)
        done = passed.total() + len(failures)
        if done == count or (seed - first_seed) % 100 == 99:
            print(
                f"csmith: seeds {first_seed} to {seed}: {passed.total()} same and boxed throughout,"
                f" {len(failures)} failed, {left_out} left out that loop or crash natively",
                flush=True,
            )
        if done == count:
            break
    print("csmith:", ", ".join(f"{build}: {number}" for build, number in sorted(passed.items())))
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/corpus", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="csmith, or a program")
    parser.add_argument("--quick", action="store_true", help="the part that CI runs")
    parser.add_argument("--seed", type=int, default=1, help="Csmith's first seed (default: 1)")
    parser.add_argument("--count", type=int, help="of Csmith programs (default: 1000)")
    options = parser.parse_args()
    names = options.names or [*(QUICK if options.quick else PROGRAMS), "csmith"]
    if unknown := [name for name in names if name not in (*PROGRAMS, "csmith")]:
        parser.error(f"no program is named {unknown[0]!r}. Choose from csmith {' '.join(PROGRAMS)}")
    if options.count is None:
        options.count = QUICK_SEEDS if options.quick else 1000
    if options.count < 1 or options.seed < 0:
        parser.error("--count must be 1 or more, and --seed 0 or more")

    built("bin/privbox")
    failures = []
    with tempfile.TemporaryDirectory(prefix="privbox-corpus-") as scratch:
        if programs := [name for name in names if name != "csmith"]:
            failures += check_programs(programs, Path(scratch))
        if "csmith" in names:
            failures += check_csmith(options.seed, options.count, Path(scratch))
    if failures:
        raise HarnessError(f"failed: {', '.join(failures)}")
    return 0


if __name__ == "__main__":
    run_main(main)
