# SPDX-License-Identifier: MIT
"""Runs a server's own test suite on our build, and compares with the stock build.

A unit that fails on ours runs on the stock build too, and counts as a failure if more passes there.
Neither side gets a second attempt.
A unit also fails if its servers made no call through the gate in the mode asked for, or did not
run the back end asked for. With a back end, half of the units or more must have batched a call.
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

from harness.common import (
    BUILD,
    HarnessError,
    UnavailableError,
    guest_command,
    module_command,
    run_main,
)
from harness.servers import ROWS, SERVERS
from harness.uring import offers_uring

from . import memcached, redis
from .units import Flaky, Outcome, Setting, Unit, cancelled, require_isolation, run_unit

FAMILIES = {"memcached": memcached, "redis": redis}
SUITES = {row.name: FAMILIES[row.family] for row in ROWS}
MODES = ("off", "user", "kernel")
BACK_ENDS = ("uring", "calls", "off")
SHOWN_LINES = 30


class Verdict(enum.StrEnum):
    PASSED = "passed"
    SKIPPED = "skipped"
    AS_STOCK = "failed as on stock"
    FLAKY = "flaky on stock too"
    FAILED = "FAILED"


@dataclasses.dataclass
class Result:
    verdict: Verdict
    boxed: Outcome
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Demand:
    """What a unit's stats lines must show, and which of its tests may fail by chance."""

    setting: Setting
    has_counts: bool = True
    flaky: Flaky | None = None


def judge_counts(boxed: Outcome, demand: Demand) -> Result:
    setting = demand.setting
    if setting.batch and (others := boxed.back_ends - {setting.batch}):
        return Result(Verdict.FAILED, boxed, f"the back end {min(others)} ran")
    if not demand.has_counts:
        return Result(Verdict.PASSED, boxed, "it can give no counts")
    if setting.is_boxed and boxed.gate_calls == 0:
        return Result(Verdict.FAILED, boxed, "no call went through the gate")
    if setting.is_batched and not boxed.back_ends:
        return Result(Verdict.FAILED, boxed, f"the back end {setting.batch} did not run")
    if setting.is_batched and boxed.batched_calls == 0:
        return Result(Verdict.PASSED, boxed, "it batched nothing")
    return Result(Verdict.PASSED, boxed)


def check_batched(results: list[Result]) -> None:
    """Not each unit can: some use TLS alone, and some hang up after one command."""
    counts = [result.boxed.batched_calls for result in results if result.verdict == Verdict.PASSED]
    if 2 * counts.count(0) > len(counts):
        raise HarnessError(
            f"{counts.count(0)} of {len(counts)} units batched nothing, which tests no back end. "
            "Add units with plain connections, or leave out --batch."
        )


def judge(boxed: Outcome, run_stock: Callable[[], Outcome], demand: Demand) -> Result:
    if boxed.succeeded and boxed.passed:
        return judge_counts(boxed, demand)
    stock = run_stock()
    if lost := stock.passed - boxed.passed:
        if demand.flaky and all(demand.flaky.tests in name for name in lost):
            return Result(Verdict.FLAKY, boxed, demand.flaky.reason)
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


def compare(unit: Unit, stages: Path, demand: Demand, logs: Path) -> Result:
    def run(side: str) -> Outcome:
        outcome = run_unit(unit, stages / side, demand.setting if side == "privbox" else None)
        (logs / f"{unit.name.replace('/', '_')}.{side}.log").write_text(outcome.output)
        return outcome

    return judge(run("privbox"), lambda: run("stock"), demand)


def select(suite: ModuleType, options: argparse.Namespace) -> list[Unit]:
    known: dict[str, Unit] = {unit.name: unit for unit in suite.units(SERVERS[options.name])}
    ring = "ring 0" if options.mode == "kernel" else "ring 3"
    preset = (suite.QUICK if options.quick else suite.FULL).get(ring, known)
    renamed = {old: new for old, new in suite.RENAMED.items() if new in known}
    names = options.units or [renamed.get(name, name) for name in preset]
    if unknown := [name for name in names if name not in known]:
        raise HarnessError(f"no unit is named {unknown[0]}. --list shows the names.")
    return [known[name] for name in names]


def print_result(name: str, result: Result) -> None:
    boxed = result.boxed
    print(
        f"{name:<38} {boxed.passed.total():>6} {boxed.gate_calls:>11} {boxed.side_exits:>10}"
        f" {boxed.batched_calls:>11} {boxed.seconds:>7.0f}"
        f"  {result.verdict}{': ' if result.note else ''}{result.note}",
        flush=True,
    )
    if result.verdict == Verdict.FAILED:
        lines = [line for line in boxed.output.splitlines() if not line.startswith(("ok", "[ok]"))]
        print("".join(f"    | {line[:200]}\n" for line in lines[-SHOWN_LINES:]), flush=True)


def run_suite(suite: ModuleType, units: list[Unit], options: argparse.Namespace) -> int:
    require_isolation()
    setting = Setting(options.mode, options.batch)
    if setting.batch == "uring" and not offers_uring():
        raise UnavailableError("io_uring is absent, off or filtered here. Use --batch calls.")
    logs = BUILD / "suites" / "-".join(filter(None, (options.name, setting.mode, setting.batch)))
    logs.mkdir(parents=True, exist_ok=True)
    print(f"{options.name}'s suite, in mode {setting.mode}, batch {setting.batch or 'not set'}")
    counts = f"{'gate calls':>11} {'side exits':>10} {'batched':>11}"
    print(f"{'unit':<38} {'tests':>6} {counts} {'seconds':>7}")
    results = []
    with tempfile.TemporaryDirectory(prefix="privbox-suite-") as scratch:
        stages = Path(scratch)
        for side in ("stock", "privbox"):
            suite.stage(SERVERS[options.name], side, stages / side, units)
        pool = concurrent.futures.ThreadPoolExecutor(options.jobs)
        try:
            names = {}
            for unit in units:
                demand = Demand(
                    setting,
                    unit.name not in suite.WITHOUT_COUNTS,
                    suite.FLAKY_ON_STOCK.get(unit.name),
                )
                future = pool.submit(compare, unit, stages, demand, logs)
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
        + f" and {sum(result.boxed.batched_calls for result in results)} batched calls"
    )
    if setting.is_batched:
        check_batched(results)
    if options.quick:  # its units are known to pass on stock
        return 0 if verdicts[Verdict.PASSED] == len(results) else 1
    return 1 if verdicts[Verdict.FAILED] or not verdicts[Verdict.PASSED] else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/test", description=__doc__)
    add = parser.add_argument
    add("name", choices=SUITES)
    add("units", nargs="*", metavar="UNIT", help="default: all that the mode is held to")
    add("--mode", choices=MODES, default="user", help="kernel runs in the guest")
    add("--batch", choices=BACK_ENDS, help="hold the servers to this back end, even for one socket")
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
        arguments += [f"--batch={options.batch}"] if options.batch else []
        machine = ["--memory", "6144", "--cpus", str(min(options.jobs, 16)), "--pti", options.pti]
        command = guest_command(module_command("suites.run", *arguments), *machine)
        os.execv(command[0], command)
    return run_suite(suite, units, options)


if __name__ == "__main__":
    run_main(main)
