# SPDX-License-Identifier: MIT
"""usage: mutate.py TEST_PROGRAM. The work of tools/mutate.

A mutant is the verifier with one change: a condition that never holds, one operand of && or ||
dropped, a comparison off by one, or a statement deleted. The tests run with it preloaded.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
KERNEL = HERE.parents[1] / "kernel"
SOURCES = ("verify.c", "decode.h")
OFF_BY_ONE = {"<": "<=", "<=": "<", ">": ">=", ">=": ">"}
CPU_SECONDS = 20

# Changes that alter no verdict, and why.
EQUIVALENT = {
    "privbox_mark: label > old -> >=": "it stores the same label again",
    "privbox_check_data: insn->has_memory -> 1": "no operand passes, as the address 0",
    "privbox_check_data: unit->kind == PRIVBOX_KIND_STRING -> 1": "no other moves rsi or rdi",
    "privbox_read_vector: insn->traits |= PRIVBOX_T_UNDEFINED -> (void)0": "opcode 0 has no form",
    "privbox_decode: insn->field[PRIVBOX_FIELD_VVVV] = 0 -> (void)0": "no legacy form uses it",
    "privbox_decode: insn->scale = 0 -> (void)0": "it matters only with an index",
}


@dataclass(frozen=True)
class Mutant:
    file: str
    name: str
    text: str


def without_comments(text: str) -> str:
    """Blanks comments, strings and directives, and keeps every offset."""
    pattern = r'/\*.*?\*/|//[^\n]*|"[^"\n]*"|^#[^\n]*'
    return re.sub(pattern, lambda m: " " * len(m[0]), text, flags=re.DOTALL | re.MULTILINE)


def operand_edge(code: str, at: int, step: int, stops: tuple[str, ...]) -> int:
    """Walks from `at` to the first stop or unmatched bracket."""
    opening, closing = ("([", ")]") if step > 0 else (")]", "([")
    depth = 0
    while True:
        ahead = code[at:] if step > 0 else code[:at]
        char = ahead[0 if step > 0 else -1]
        stopped = ahead.startswith(stops) if step > 0 else ahead.endswith(stops)
        if depth == 0 and (stopped or char in closing):
            return at
        depth += (char in opening) - (char in closing)
        at += step


def changes(code: str) -> Iterator[tuple[int, int, str]]:
    """Yields the start, the end and the new text of each change."""
    for match in re.finditer(r"\bif \(", code):
        yield match.end(), operand_edge(code, match.end(), 1, ()), "0"
    for match in re.finditer(r"&&|\|\|", code):
        neutral = " 1 " if match[0] == "&&" else " 0 "
        stops = (match[0], "||", ";", ",", "?", " = ", "return")
        yield operand_edge(code, match.start(), -1, stops), match.start(), neutral
        yield match.end(), operand_edge(code, match.end(), 1, stops), neutral
    for match in re.finditer(r"(?<= )[<>]=?(?= )", code):
        yield match.start(), match.end(), OFF_BY_ONE[match[0]]
    statement = r"^\t+((?:(?:w|unit|insn)->[^=;(]+ [|&^+]?= |privbox_\w+\()[^;{]*);"
    for match in re.finditer(statement, code, flags=re.MULTILINE):
        yield match.start(1), match.end(1), "(void)0"


def mutants(file: str) -> Iterator[Mutant]:
    text = (KERNEL / "verifier" / file).read_text()
    code = without_comments(text)
    for start, end, new in sorted(set(changes(code))):
        function = re.findall(r"^(?:PRIVBOX_\w+ [^(=;]*?)(privbox_\w+)\(", code[:start], re.M)[-1]
        old = text[start:end]
        if old in OFF_BY_ONE:
            left, right = text[:start].split()[-1], text[end:].split()[0]
            old = f"{left.split('(')[-1]} {old} {right.rstrip(');')}"
        name = f"{function}: {' '.join(old.split())} -> {new.strip()}"
        yield Mutant(file, name, text[:start] + new + text[end:])


def passes_tests(mutant: Mutant, tests: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        for part in ("abi", "verifier"):
            shutil.copytree(KERNEL / part, Path(directory, part))
        Path(directory, "verifier", mutant.file).write_text(mutant.text)
        library = f"{directory}/mutant.so"
        # A variable left unset must not happen to hold the right value.
        flags = ["-w", "-shared", "-fPIC", "-ftrivial-auto-var-init=pattern"]
        source = [f"-I{directory}/verifier", str(HERE / "tested.c")]
        subprocess.run(["gcc", *flags, *source, "-o", library], check=True)
        # For a mutant that loops. A limit on wall time would depend on the machine's load.
        finished = subprocess.run(
            ["prlimit", f"--cpu={CPU_SECONDS}", tests, "--gtest_fail_fast"],
            env={**os.environ, "LD_PRELOAD": library, "TMPDIR": directory},
            capture_output=True,
            check=False,
        )
        return finished.returncode == 0


def main(tests: str) -> int:
    unchanged = Mutant("verify.c", "", (KERNEL / "verifier/verify.c").read_text())
    if not passes_tests(unchanged, tests):
        sys.exit("mutate: the tests fail on the verifier as it is. Fix that first.")
    every = [mutant for file in SOURCES for mutant in mutants(file)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda mutant: passes_tests(mutant, tests), every)
        alive = [mutant.name for mutant, passed in zip(every, results, strict=True) if passed]
    unnoticed = [name for name in alive if name not in EQUIVALENT]
    stale = [name for name in EQUIVALENT if name not in alive]
    for name in unnoticed:
        print(f"no test notices: {name}")
    for name in stale:
        print(f"listed as equivalent, but caught or gone: {name}")
    print(
        f"{len(every)} mutants: {len(every) - len(alive)} caught, "
        f"{len(alive) - len(unnoticed)} equivalent, {len(unnoticed)} unnoticed"
    )
    return 1 if unnoticed or stale else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
