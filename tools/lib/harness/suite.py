# SPDX-License-Identifier: MIT
"""Runs a server's own test suite on the boxed build, and compares with the stock build.

A unit that fails boxed runs on the stock build too, and counts as a failure if more passes there.
A unit also fails if its servers made no call through the gate in the mode asked for.
"""

import argparse
import concurrent.futures
import dataclasses
import enum
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from . import suite_memcached, suite_redis
from .common import BUILD, HarnessError, guest_command, module_command, run_main
from .units import Outcome, Unit, cancelled, require_isolation, run_unit

SUITES = {"memcached": suite_memcached, "redis": suite_redis}
ATTEMPTS = 3  # both suites have tests that depend on timing
SHOWN_LINES = 30


class Verdict(enum.StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    AS_STOCK = "failed as on stock"
    FAILED = "FAILED"


@dataclasses.dataclass
class Result:
    verdict: Verdict
    boxed: Outcome
    note: str = ""


def judge(boxed: Outcome, run_stock: Callable[[], Outcome], needs_counts: bool) -> Result:
    if boxed.succeeded and boxed.passed:
        if needs_counts and boxed.gate_calls == 0:
            return Result(Verdict.FAILED, boxed, "no call went through the gate")
        return Result(Verdict.PASSED, boxed, "" if needs_counts else "it can give no counts")
    stock = run_stock()
    if lost := stock.passed - boxed.passed:
        return Result(
            Verdict.FAILED, boxed, f"{lost.total()} pass only on stock: {next(iter(lost))}"
        )
    if boxed.succeeded:
        reason = boxed.output.partition("skipped: ")[2].partition("\n")[0]
        return Result(Verdict.SKIPPED, boxed, reason or "it runs no test here, nor on stock")
    if stock.succeeded:
        return Result(Verdict.FAILED, boxed, "it ends well only on stock")
    if not stock.passed:
        return Result(Verdict.FAILED, boxed, "nothing passes on stock either: the set-up is broken")
    return Result(Verdict.AS_STOCK, boxed, f"stock passes {stock.passed.total()}")


def compare(unit: Unit, stages: Path, mode: str, needs_counts: bool, logs: Path) -> Result:
    def run(side: str, attempt: int) -> Outcome:
        outcome = run_unit(unit, stages / side, mode if side == "privbox" else None)
        (logs / f"{unit.name.replace('/', '_')}.{side}.{attempt}.log").write_text(outcome.output)
        return outcome

    stock: list[Outcome] = []

    def run_stock() -> Outcome:
        stock[:] = stock or [run("stock", 1)]
        return stock[0]

    for attempt in range(1, ATTEMPTS + 1):
        result = judge(run("privbox", attempt), run_stock, needs_counts)
        if result.verdict != Verdict.FAILED:
            break
    if attempt > 1:
        result.note = f"{result.note} (attempt {attempt})".strip()
    return result


def select(suite: ModuleType, options: argparse.Namespace) -> list[Unit]:
    known: dict[str, Unit] = {unit.name: unit for unit in suite.units()}
    preset = (suite.QUICK if options.quick else suite.FULL).get(options.mode, known)
    names = options.units or preset
    if unknown := [name for name in names if name not in known]:
        raise HarnessError(f"no unit is named {unknown[0]}. --list shows the names.")
    return [known[name] for name in names]


def print_result(name: str, result: Result) -> None:
    boxed = result.boxed
    print(
        f"{name:<38} {boxed.passed.total():>6} {boxed.gate_calls:>11} {boxed.side_exits:>10}"
        f" {boxed.seconds:>7.0f}  {result.verdict}{': ' if result.note else ''}{result.note}",
        flush=True,
    )
    if result.verdict == Verdict.FAILED:
        lines = [line for line in boxed.output.splitlines() if not line.startswith(("ok", "[ok]"))]
        print("".join(f"    | {line[:200]}\n" for line in lines[-SHOWN_LINES:]), flush=True)


def run_suite(suite: ModuleType, units: list[Unit], options: argparse.Namespace) -> int:
    require_isolation()
    logs = BUILD / "suites" / f"{options.name}-{options.mode}"
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{options.name}'s suite, boxed, in mode {options.mode}")
    print(f"{'unit':<38} {'tests':>6} {'gate calls':>11} {'side exits':>10} {'seconds':>7}")
    results = []
    with tempfile.TemporaryDirectory(prefix="privbox-suite-") as scratch:
        stages = Path(scratch)
        for side in ("stock", "privbox"):
            suite.stage(side, stages / side, units)
        pool = concurrent.futures.ThreadPoolExecutor(options.jobs)
        try:
            names = {}
            for unit in units:
                needs_counts = unit.name not in suite.WITHOUT_COUNTS
                future = pool.submit(compare, unit, stages, options.mode, needs_counts, logs)
                names[future] = unit.name
            for future in concurrent.futures.as_completed(names):
                results.append(future.result())
                print_result(names[future], results[-1])
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
    verdicts = Counter(result.verdict for result in results)
    print(
        ", ".join(f"{verdicts[verdict]} {verdict.lower()}" for verdict in Verdict)
        + f"; {sum(result.boxed.passed.total() for result in results)} tests passed"
        + f" with {sum(result.boxed.gate_calls for result in results)} gate calls"
    )
    if options.quick:  # its units are known to pass on stock
        return 0 if verdicts[Verdict.PASSED] == len(results) else 1
    return 1 if verdicts[Verdict.FAILED] or not verdicts[Verdict.PASSED] else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/test", description=__doc__)
    add = parser.add_argument
    add("name", choices=SUITES)
    add("units", nargs="*", metavar="UNIT", help="default: all that the mode is held to")
    add("--mode", choices=["user", "kernel"], default="user", help="kernel runs in the guest")
    add("--quick", action="store_true", help="the part that CI runs")
    add("--list", action="store_true", help="print the units' names")
    add("--jobs", type=int, help="units at a time")
    add("--pti", choices=["on", "off"], default="on", help="in the guest; off is much faster")
    add("--here", action="store_true", help="this kernel has the patch: boot no guest")
    options = parser.parse_intermixed_args()
    in_guest = options.mode == "kernel" and not options.here
    if options.jobs is None:
        # On a real CPU the units mostly sleep. The guest has two slow ones.
        options.jobs = 2 if in_guest else 2 * len(os.sched_getaffinity(0))
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    suite = SUITES[options.name]
    units = select(suite, options)
    if options.list:
        print("\n".join(unit.name for unit in units))
        return 0
    if in_guest:
        arguments = [options.name, "--mode=kernel", "--here", f"--jobs={options.jobs}"]
        arguments += [unit.name for unit in units] + ["--quick"] * options.quick
        machine = ["--memory", "6144", "--cpus", str(min(options.jobs, 16)), "--pti", options.pti]
        command = guest_command(module_command("suite", *arguments), *machine)
        os.execv(command[0], command)
    return run_suite(suite, units, options)


if __name__ == "__main__":
    run_main(main)
