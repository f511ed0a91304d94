# SPDX-License-Identifier: MIT
"""Checks, by their objects' symbols, that our kernel files use each other one way."""

import graphlib
import re
import subprocess
from pathlib import Path

import kernel_source
from kernel_build import Inputs, workspace
from kernel_cache import ToolError, say
from kernel_check import OUR_DIRECTORY
from kernel_source import Linux

# Each states the order of the files beside it.
HEADERS = [kernel_source.KERNEL / "box/box.h", kernel_source.KERNEL / "vault/vault.h"]

# From a source, to each other source that it uses, to a symbol by which it does.
Uses = dict[Path, dict[Path, str]]


def symbols(compiled: Path, which: str) -> list[str]:
    command = ["nm", "--extern-only", "--format=just-symbols", which, str(compiled)]
    return subprocess.check_output(command, text=True).split()


def find_uses(linux: Linux) -> Uses:
    inputs = Inputs.read(linux, "guest")
    with workspace("guest", inputs) as space:
        space.update_tree(inputs)
        space.configure(inputs)
        space.make(OUR_DIRECTORY)
        # hooks.S is a part of entry_64.S.
        objects = {
            source: (space.objects / name).with_suffix(".o")
            for name, source in kernel_source.our_files().items()
            if source.suffix in (".c", ".S") and source.name != "hooks.S"
        }
        homes = {
            name: source
            for source, compiled in objects.items()
            for name in symbols(compiled, "--defined-only")
        }
        return {
            source: {homes[n]: n for n in symbols(compiled, "--undefined-only") if n in homes}
            for source, compiled in objects.items()
        }


def short(source: Path) -> str:
    return str(source.relative_to(kernel_source.KERNEL))


def faults_against(header: Path, uses: Uses) -> list[str]:
    lines = re.findall(r"^ \*\t((?:\w+\.[cS] ?)+)$", header.read_text(), re.MULTILINE)
    rows = {header.parent / name: row for row, line in enumerate(lines) for name in line.split()}
    present = {source for source in uses if source.parent == header.parent}
    if strays := sorted(present ^ set(rows)):
        return [f"{short(header)} and its directory disagree on {short(s)}" for s in strays]
    return [
        f"{short(user)} uses {symbol} of {short(used)}, which {short(header)} does not put below it"
        for user, row in rows.items()
        for used, symbol in uses[user].items()
        if used in rows and rows[used] <= row
    ]


def check(linux: Linux) -> None:
    uses = find_uses(linux)
    faults = [fault for header in HEADERS for fault in faults_against(header, uses)]
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        faults.append("a circle: " + " -> ".join(map(short, reversed(error.args[1]))))
    if faults:
        raise ToolError("\n".join(["calls must go one way:", *faults]))
    say(f"order: calls among {len(uses)} files go one way")
