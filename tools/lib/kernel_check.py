# SPDX-License-Identifier: MIT
"""Static checks of the kernel side."""

import dataclasses
import re
import subprocess
from pathlib import Path

import kernel_source
from kernel_build import Inputs, Workspace, workspace
from kernel_cache import ToolError, install_packages, say
from kernel_source import Linux

OUR_DIRECTORY = "arch/x86/privbox/"
MAX_HOOK_LINES = 150
# The gate sets rax to -ENOSYS as entry_SYSCALL_64 does, and a hook that is off ignores arguments.
CHECKPATCH = ["--no-tree", "--quiet", "--terse", "--no-summary", "--ignore=ENOSYS,MACRO_ARG_UNUSED"]
# With IBT, objtool would wait for the link of the whole kernel.
OBJTOOL_NOW = ["delay-objtool=", "objtool-args=$(objtool-args-y) --link"]


def fail_on_warnings(output: str, about: str = "") -> None:
    found = [
        line
        for line in output.splitlines()
        if re.search(r"\b(warning|error):", line) and about in line.split(":")[0]
    ]
    if found:
        raise ToolError("\n".join(["there are warnings:", *found]))


def sparse(linux: Linux) -> None:
    install_packages("sparse")
    inputs = Inputs.read(linux, "guest")
    with workspace("guest", inputs) as space:
        space.update_tree(inputs)
        space.configure(inputs)
        output = space.make("C=2", OUR_DIRECTORY)
    if "CHECK" not in output:
        raise ToolError(f"sparse did not run:\n{output}")
    fail_on_warnings(output, about=OUR_DIRECTORY)
    say("sparse: clean")


def checkpatch(linux: Linux) -> None:
    install_packages("perl")
    tree = linux.pristine_tree()
    command = [str(tree / "scripts/checkpatch.pl"), *CHECKPATCH]
    files = [str(file) for file in kernel_source.our_files().values()]
    hooks = ["--no-signoff", "--ignore=COMMIT_MESSAGE", *map(str, linux.patches)]
    for arguments in (["--file", *files], hooks):
        if subprocess.run([*command, *arguments], cwd=tree, check=False).returncode:
            raise ToolError("checkpatch found faults")
    patch = linux.patches[0].read_text()
    lines = len(re.findall(r"^[-+](?!\+\+ |-- )", patch, re.MULTILINE))
    if lines > MAX_HOOK_LINES:
        raise ToolError(f"the patch changes {lines} lines; the limit is {MAX_HOOK_LINES}")
    say(f"checkpatch: clean; {lines} lines added or removed in existing files")


def hooked_objects(patch: bytes) -> list[str]:
    """The objects of the hooked sources, and of those that expand the hooked headers."""
    names = [*kernel_source.hooked_names(patch), "kernel/fork.c", "mm/mmap.c", "fs/exec.c"]
    sources = [name for name in names if name.endswith((".c", ".S")) and "asm-offsets" not in name]
    return sorted({f"{name[:-2]}.o" for name in sources})


def disassemble(space: Workspace, inputs: Inputs, objects: list[str]) -> list[bytes]:
    space.update_tree(inputs)
    space.configure(inputs)
    space.make(*objects)
    return [
        subprocess.check_output(["objdump", "-dr", name], cwd=space.objects) for name in objects
    ]


def compiles_away(linux: Linux) -> None:
    """The code must be the unpatched kernel's. Only the line numbers of warnings may move."""
    patched = Inputs.read(linux, "guest")
    config = patched.config + b"CONFIG_PRIVBOX=n\nCONFIG_DEBUG_BUGVERBOSE=n\n"
    off = dataclasses.replace(patched, config=config)
    objects = hooked_objects(patched.patch)
    with workspace("off", off) as space:
        before = disassemble(space, dataclasses.replace(off, patch=b"", files={}), objects)
        after = disassemble(space, off, objects)
    changed = [name for name, old, new in zip(objects, before, after, strict=True) if old != new]
    if changed:
        raise ToolError(f"without CONFIG_PRIVBOX the patch still changes {', '.join(changed)}")
    say(f"without CONFIG_PRIVBOX the code of {len(objects)} objects is unchanged")


def compile_with(linux: Linux, config: Path) -> None:
    inputs = Inputs.with_config(linux, config)
    with workspace("custom", inputs) as space:
        space.update_tree(inputs)
        space.adopt_config(inputs)
        objects = hooked_objects(inputs.patch)
        # An object that is up to date would not repeat its warnings.
        ours = (space.objects / OUR_DIRECTORY).rglob("*.o")
        for old in [*ours, *(space.objects / name for name in objects)]:
            old.unlink(missing_ok=True)
        # The keys are what a distribution's configuration is likeliest to fail on.
        fail_on_warnings(space.make(*OBJTOOL_NOW, "certs/", OUR_DIRECTORY, *objects))
    say(f"compiles with {config}, and objtool has no warning")
