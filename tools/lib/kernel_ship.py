# SPDX-License-Identifier: MIT
"""The ways to take the patch elsewhere: into a tree, as a series, as a package."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import kernel_source
from kernel_build import Inputs, workspace
from kernel_cache import ToolError, install_packages, say, write_if_changed

PACKAGING = ["build-essential", "debhelper", "cpio", "kmod", "rsync"]
VERIFIER_MESSAGE = """x86/privbox: Add the ABI and the verifier

A box is user code that runs in ring 0, where a system call is a function
call. The verifier proves that such code runs no privileged instruction,
touches no kernel memory and branches to nothing unverified."""
BOX_MESSAGE = """x86/privbox: Load and run boxes

While a thread is in a box, the rest of the kernel sees it in user mode, in
the process's own copy of the code. Faults, signals, preemption and ptrace
therefore work unchanged."""
HOOKS_MESSAGE = """x86/privbox: Hook into entry, fork and exit

Each hook compiles away without CONFIG_PRIVBOX, and none is on the path of
an unfiltered SYSCALL that returns by SYSRET."""


def write_files(tree: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        write_if_changed(tree / name, content)


def apply(tree: Path) -> None:
    """Changes nothing unless the whole patch applies."""
    install_packages("patch")
    makefile = tree / "Makefile"
    text = makefile.read_text(errors="replace") if makefile.is_file() else ""
    if not re.search(r"^VERSION = 6\nPATCHLEVEL = 12$", text, re.MULTILINE):
        raise ToolError(f"{tree} is not the top of a Linux 6.12 tree")
    if (tree / "arch/x86/privbox").exists():
        raise ToolError(f"{tree} has Privbox already; start from a tree without it")
    hooked = kernel_source.hooked_files(tree, kernel_source.all_hooks())
    write_files(tree, kernel_source.new_files() | hooked)
    say(f"patched {tree}; build it with CONFIG_PRIVBOX=y")


def series(directory: Path) -> None:
    install_packages("git", "patch")
    pristine = kernel_source.pristine_tree()
    patch = kernel_source.all_hooks()
    files = kernel_source.new_files()
    verifier = {name: data for name, data in files.items() if re.search("/(uapi|verifier)/", name)}
    base = {name: (pristine / name).read_bytes() for name in kernel_source.hooked_names(patch)}
    commits = [
        ("Linux", base),
        (VERIFIER_MESSAGE, verifier),
        (BOX_MESSAGE, files),
        (HOOKS_MESSAGE, kernel_source.hooked_files(pristine, patch)),
    ]
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Privbox", "-c", "user.email=privbox@localhost"]
    with tempfile.TemporaryDirectory() as scratch:

        def run(*arguments: str) -> None:
            subprocess.run([*git, *arguments], cwd=scratch, env=environment, check=True)

        run("init", "--quiet", "--initial-branch=main")
        for message, changes in commits:
            write_files(Path(scratch), changes)
            run("add", "--all")
            run("commit", "--quiet", "--message", message)
        run("format-patch", f"-{len(commits) - 1}", f"--output-directory={directory.absolute()}")


def package(config: Path, directory: Path) -> None:
    inputs = Inputs.with_config(config)
    directory.mkdir(parents=True, exist_ok=True)
    install_packages(*PACKAGING)
    with workspace("custom", inputs) as space:
        space.update_tree(inputs)
        space.adopt_config(inputs)
        for old in space.root.glob("linux-*.deb"):
            old.unlink()
        say("building the package; a distribution's configuration takes hours on two cores")
        space.make("bindeb-pkg", "LOCALVERSION=-privbox")
        for built in sorted(space.root.glob("linux-*.deb")):
            print(shutil.move(built, directory / built.name))
