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
from kernel_source import Linux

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
VAULT_MESSAGE = """x86/privbox: Add the vault

A vault is verified user code that runs in ring 2, with memory that the
rest of its process cannot read or write. A server can keep a private key
there."""
DELEGATE_MESSAGE = """x86/privbox: Add system call delegation for domains

A domain is a part of a process that runs under its own protection keys.
The kernel hands its system calls to a monitor in the same process."""


def write_files(tree: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        write_if_changed(tree / name, content)


def apply(tree: Path) -> None:
    """Changes nothing unless the whole patch applies."""
    install_packages("patch")
    linux = kernel_source.linux_of(tree)
    if (tree / "arch/x86/privbox").exists():
        raise ToolError(f"{tree} has Privbox already; start from a tree without it")
    hooked = kernel_source.hooked_files(tree, linux.all_hooks())
    write_files(tree, kernel_source.new_files() | hooked)
    say(f"patched {tree}; build it with CONFIG_PRIVBOX=y")


def commits(linux: Linux) -> list[tuple[str, dict[str, bytes]]]:
    """Messages and files, from the pristine ones on. The kernel builds after each."""
    pristine = linux.pristine_tree()
    files = kernel_source.new_files()
    patches = [patch.read_bytes() for patch in linux.patches]

    def hooks(parts: int) -> dict[str, bytes]:
        return kernel_source.hooked_files(pristine, b"".join(patches[:parts]))

    def without(words: str) -> dict[str, bytes]:
        """The box's Kconfig and Makefile have a line for each later part."""
        kept = {name: data for name, data in files.items() if not re.search(words, name)}
        for name in ("arch/x86/privbox/Kconfig", "arch/x86/privbox/Makefile"):
            kept[name] = re.sub(f"(?m)^(source|obj-).*({words}).*\n".encode(), b"", kept[name])
            kept[name] = kept[name].rstrip() + b"\n"
        return kept

    box = without("vault|domain|delegate")
    verifier = {name: data for name, data in box.items() if re.search("/(uapi|verifier)/", name)}
    hooked = kernel_source.hooked_names(b"".join(patches))
    return [
        ("Linux", {name: (pristine / name).read_bytes() for name in hooked}),
        (VERIFIER_MESSAGE, verifier),
        (BOX_MESSAGE, box),
        (HOOKS_MESSAGE, hooks(1)),
        (VAULT_MESSAGE, without("domain|delegate") | hooks(2)),
        (DELEGATE_MESSAGE, files | hooks(3)),
    ]


def series(linux: Linux, directory: Path) -> None:
    install_packages("git", "patch")
    history = commits(linux)
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    git = ["git", "-c", "user.name=Privbox", "-c", "user.email=privbox@localhost"]
    with tempfile.TemporaryDirectory() as scratch:

        def run(*arguments: str) -> None:
            subprocess.run([*git, *arguments], cwd=scratch, env=environment, check=True)

        run("init", "--quiet", "--initial-branch=main")
        for message, changes in history:
            write_files(Path(scratch), changes)
            run("add", "--all")
            run("commit", "--quiet", "--message", message)
        run("format-patch", f"-{len(history) - 1}", f"--output-directory={directory.absolute()}")


def package(linux: Linux, config: Path, directory: Path) -> None:
    inputs = Inputs.with_config(linux, config)
    directory.mkdir(parents=True, exist_ok=True)
    install_packages(*PACKAGING)
    with workspace("custom", inputs) as space:
        space.update_tree(inputs)
        space.adopt_config(inputs)
        for old in space.root.glob("linux-*.deb"):
            old.unlink()
        say("building the package; a distribution's configuration takes hours on two cores")
        for line in space.make("bindeb-pkg", "LOCALVERSION=-privbox").splitlines():
            if "warning: objtool" in line:
                say(line)
        for built in sorted(space.root.glob("linux-*.deb")):
            print(shutil.move(built, directory / built.name))
