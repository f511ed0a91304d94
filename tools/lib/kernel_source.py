# SPDX-License-Identifier: MIT
"""Debian's Linux source, and the files and the patch that we add to it."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from kernel_cache import (
    REPOSITORY,
    ToolError,
    cache_directory,
    content_key,
    install_packages,
    locked,
    say,
)

PACKAGE = "linux-source-6.12"
TARBALL = Path(f"/usr/src/{PACKAGE}.tar.xz")
KERNEL = REPOSITORY / "kernel"
PATCH = KERNEL / "hooks.patch"
# Each applies on top of those before it.
PATCHES = [PATCH, KERNEL / "vault.patch", KERNEL / "domain.patch"]
# Where each of our directories goes in a Linux tree.
PLACES = {
    "abi": "arch/x86/include/uapi/asm",
    "box": "arch/x86/privbox",
    "domain": "arch/x86/privbox/domain",
    "include/asm": "arch/x86/include/asm",
    "include/linux": "include/linux",
    "vault": "arch/x86/privbox/vault",
    "verifier": "arch/x86/privbox/verifier",
}


def source_key() -> str:
    """The end of an xz file holds a checksum and the size of every block."""
    if not TARBALL.exists():
        install_packages(PACKAGE)
    if not TARBALL.exists():
        raise ToolError(f"{TARBALL} is missing. Take it from Debian 12's package {PACKAGE}")
    size = TARBALL.stat().st_size
    with TARBALL.open("rb") as tarball:
        tarball.seek(max(0, size - 65536))
        return content_key([b"%d" % size, tarball.read()])


def pristine_tree() -> Path:
    tree = cache_directory() / f"linux-{source_key()}"
    with locked("linux-source"):
        if not tree.exists():
            install_packages("xz-utils")
            say(f"unpacking {TARBALL}")
            partial = tree.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            unpack = ["tar", "-I", "xz -T0", "--strip-components=1", "--no-same-owner", "-xf"]
            subprocess.run([*unpack, TARBALL], cwd=partial, check=True)
            partial.rename(tree)
    return tree


def our_files() -> dict[str, Path]:
    """Our own files, by their paths in a Linux tree."""
    return {
        f"{place}/{file.name}": file
        for directory, place in PLACES.items()
        for file in sorted((KERNEL / directory).glob("*"))
        if file.suffix in (".c", ".h", ".S") or file.name in ("Kconfig", "Makefile")
    }


def new_files() -> dict[str, bytes]:
    return {name: file.read_bytes() for name, file in our_files().items()}


def all_hooks() -> bytes:
    return b"".join(patch.read_bytes() for patch in PATCHES)


def hooked_names(patch: bytes) -> list[str]:
    names = re.findall(rb"^\+\+\+ b/(\S+)", patch, re.MULTILINE)
    return [name.decode() for name in dict.fromkeys(names)]


def hooked_files(tree: Path, patch: bytes) -> dict[str, bytes]:
    """The files that the patch changes, as it would leave them. The tree is not written."""
    names = hooked_names(patch)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(tree / name, Path(scratch, name))
        command = ["patch", "-p1", "--forward", "--batch", "--silent", "--reject-file=-"]
        result = subprocess.run(command, input=patch, cwd=scratch, capture_output=True, check=False)
        if result.returncode:
            details = (result.stdout + result.stderr).decode(errors="replace")
            raise ToolError(f"the patch does not apply to {tree}:\n{details}")
        return {name: Path(scratch, name).read_bytes() for name in names}
