# SPDX-License-Identifier: MIT
"""Runs gcc and tar free, in bubblewrap or in `privbox confine`, and prints CPU ns as JSON."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

from .common import HarnessError, built, environment, run_main, say

AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
SIDES = ("free", "bubblewrap", "delegate", "dispatch")
SOURCE = "#include <stdio.h>\nint main(int n, char** w) { while (n--) puts(w[n]); }\n"
JOBS = {"gcc": "gcc -O2 main.c -o main", "tar": "tar --numeric-owner -cf files.tar files"}
FILES = 1000


def copy_of_confine(directory: Path) -> Path:
    """The command with its launcher, for a user who may not reach the build."""
    for name in ("bin/privbox", "lib/privbox-confine"):
        (directory / name).parent.mkdir()
        shutil.copy(built(name), directory / name)
    return directory / "bin/privbox"


def wrapper(side: str, privbox: Path, work: Path) -> list[str]:
    if side == "free":
        return []
    if side == "bubblewrap":
        shown = [path for path in ("/usr", "/bin", "/lib", "/lib64", "/etc") if Path(path).exists()]
        binds = [word for path in shown for word in ("--ro-bind", path, path)]
        # Nobody waits for bubblewrap's own first process, so its children's time would be lost.
        binds += ["--bind", str(work), str(work)]
        return ["bwrap", "--unshare-all", "--as-pid-1", *binds, "--"]
    return ["env", f"PRIVBOX_INTERCEPT={side}", str(privbox), "confine", "--dir", str(work), "--"]


def children_ns() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1e9


def cpu_ns(command: list[str], work: Path) -> float:
    variables = environment(TMPDIR=str(work), PATH="/usr/bin:/bin", LC_ALL="C")
    before = children_ns()
    result = subprocess.run(
        command, cwd=work, env=variables, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise HarnessError(f"{' '.join(command)}: {result.stderr.strip()}")
    return children_ns() - before


def prepare(top: Path) -> Path:
    work = top / "work"
    (work / "files").mkdir(parents=True)
    (work / "main.c").write_text(SOURCE)
    for number in range(FILES):
        (work / "files" / str(number)).write_text(SOURCE * 50)
    top.chmod(0o755)
    work.chmod(0o777)
    return work


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="+", choices=SIDES)
    parser.add_argument("--runs", type=int, default=20, help="of each job, in one sandbox")
    parser.add_argument("--as-root", action="store_true", help="do not become nobody")
    options = parser.parse_args()
    user = list(AS_NOBODY) if os.getuid() == 0 and not options.as_root else []
    results = {}
    with tempfile.TemporaryDirectory(prefix="privbox-jobs-") as scratch:
        work, privbox = prepare(Path(scratch)), copy_of_confine(Path(scratch))
        for job in JOBS.values():
            cpu_ns([*user, "sh", "-c", job], work)
        for side in options.sides:
            shell = [*user, *wrapper(side, privbox, work), "sh", "-ec"]
            try:
                cpu_ns([*shell, ":"], work)
            except HarnessError as error:
                if side != "bubblewrap":
                    raise
                say(f"    skipped {side}: {error}")
                continue
            results[side] = {
                name: cpu_ns([*shell, f"{job};" * options.runs], work) / options.runs
                for name, job in JOBS.items()
            }
    print(json.dumps(results))
    return 0


if __name__ == "__main__":
    run_main(main)
