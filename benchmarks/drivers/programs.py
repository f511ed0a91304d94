# SPDX-License-Identifier: MIT
"""The CPU time of Debian programs that only compute, natively and under `privbox run --all`."""

import dataclasses
import resource
import shlex
from pathlib import Path

from harness.common import say
from harness.launcher import Outcome, boxed, check_same, outcome_of, output_of

from .runs import Results

LUA = """local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end
local t = {} for i = 1, 1500000 do t[i] = tostring(i * 7919 % 100003) end
table.sort(t) print(fib(36), t[5])"""
PYTHON = """def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
d = {}
for i in range(7000000): d[str(i % 50021)] = d.get(str(i % 997), 0) + 1
print(fib(36), len(d))"""
SQL = """create table t(a, b);
with recursive c(x) as (select 1 union all select x + 1 from c where x < 1800000)
insert into t select x * 7919 % 100003, hex(x) from c;
create index i on t(a, b); select count(distinct b), sum(a) from t;"""

# Each takes a few seconds. FILE is the C++ compiler, 30 MB of code and tables.
PROGRAMS = {
    "gzip": "gzip -7 -c FILE",
    "bzip2": "bzip2 -c FILE",
    "xz": "xz -1 -T1 -c FILE",
    "zstd": "zstd -13 --single-thread -c FILE",
    "lua": f"lua5.4 -e {shlex.quote(LUA)}",
    "python": f"/usr/bin/python3 -c {shlex.quote(PYTHON)}",
    "sqlite": f"sqlite3 :memory: {shlex.quote(SQL)}",
}
SIDES = {"stock": None, "spap": "control", "boxed": "full"}


def children_cpu_ns() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1e9


def timed(command: list[str], guards: str | None) -> tuple[Outcome, float]:
    # Python's time depends on the collisions in its dictionaries.
    variables = {"PYTHONHASHSEED": "1"} | ({"PRIVBOX_GUARDS": guards} if guards else {})
    before = children_cpu_ns()
    outcome = outcome_of(boxed(command) if guards else command, variables=variables)
    return outcome, children_cpu_ns() - before


def measure_programs(repetitions: int) -> Results:
    """Keeps each side's fastest run, translation included."""
    file = Path(output_of(["g++", "-print-prog-name=cc1plus"]).decode().strip())
    results: Results = {}
    for name, text in PROGRAMS.items():
        say(f"    measured: {name}")
        command = [str(file) if word == "FILE" else word for word in shlex.split(text)]
        outcomes = []
        times: dict[str, list[float]] = {side: [] for side in SIDES}
        for _ in range(repetitions):
            for side, guards in SIDES.items():
                outcome, cpu_ns = timed(command, guards)
                outcomes.append(outcome)
                check_same(dataclasses.replace(outcomes[0], status=0), outcome)
                times[side].append(cpu_ns)
        results[name] = {side: {"cpu_ns": min(runs)} for side, runs in times.items()}
    return results
