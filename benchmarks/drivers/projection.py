# SPDX-License-Identifier: MIT
"""Projects the gain of boxing from what a stock kernel and an emulator can measure.

The constants and formulas are those of base/prices.hpp, which privbox-prices answers for.
docs/internals/benchmarks.md explains them and what they leave out.
"""

import dataclasses
import functools
from typing import Any

from harness.common import built, json_output


def _ask(question: str, *numbers: float) -> Any:
    return json_output([built("bin/privbox-prices"), question, *map(str, numbers)])


@dataclasses.dataclass(frozen=True)
class Machine:
    crossing_ns: float  # a null system call where the times were measured
    gate_ns: float  # a null system call through the gate


@dataclasses.dataclass(frozen=True)
class Side:
    """Per operation. The time is measured on a stock kernel, so every call in it crossed."""

    cpu_ns: float
    system_calls: float
    gate_calls: float = 0

    def time_ns(self, machine: Machine, crossing_ns: float) -> float:
        """The time where a crossing costs crossing_ns, and the gate is real."""
        projection = (*dataclasses.astuple(machine), crossing_ns)
        return float(_ask("time", *projection, *dataclasses.astuple(self)))

    def boxed(self, user_ns: float) -> "Side":
        """A side that was measured natively, with the sandbox's cost and every call gated."""
        return Side(*_ask("boxed", *dataclasses.astuple(self), user_ns))


@functools.cache
def _host() -> Any:
    return _ask("host")


def this_machine() -> Machine:
    """Measured at the first call, which should be made while the machine is idle."""
    return Machine(_host()["null_call_ns"], _host()["gate_ns"])


def slow_crossing_ns() -> float:
    """The null system call of a CPU that needs PTI."""
    return float(_host()["slow_null_call_ns"])


def gate_ns(instructions: float, ghz: float, crossing_ns: float | None = None) -> float:
    """The gate on this kernel, from a count of its instructions and this machine's null call."""
    null_call_ns = this_machine().crossing_ns if crossing_ns is None else crossing_ns
    return float(_ask("gate", null_call_ns, 1000 * ghz, instructions))


def speedup(
    stock: Side, other: Side, machine: Machine, crossing_ns: float, floor_ns: float = 0
) -> float:
    """Throughput over stock's. The floor is the time of a stage that runs in parallel."""
    projection = (*dataclasses.astuple(machine), crossing_ns)
    sides = (*dataclasses.astuple(stock), *dataclasses.astuple(other))
    return float(_ask("speedup", *projection, *sides, floor_ns))
