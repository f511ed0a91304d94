# SPDX-License-Identifier: MIT
"""Debian's Linux source, and the files and the patch that we add to it."""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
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

KERNEL = REPOSITORY / "kernel"
SERIES_VARIABLE = "PRIVBOX_LINUX"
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


@dataclass(frozen=True)
class Linux:
    """A series of Linux that has our hooks."""

    series: str
    # The Debian release to fetch its source from, unless this machine's own has it.
    release: str | None = None

    @property
    def directory(self) -> Path:
        """Holds its patches, and what it adds to the guests' configurations."""
        return KERNEL if self.series == "6.12" else KERNEL / f"linux-{self.series}"

    @property
    def patches(self) -> list[Path]:
        """The box's first. Each applies on top of those before it."""
        return [self.directory / f"{part}.patch" for part in ("hooks", "vault", "domain")]

    def all_hooks(self) -> bytes:
        return b"".join(patch.read_bytes() for patch in self.patches)

    def tarball(self) -> Path:
        package = f"linux-source-{self.series}"
        installed = Path(f"/usr/src/{package}.tar.xz")
        if installed.exists():
            return installed
        if self.release:
            unpack = [str(REPOSITORY / "tools/lib/debian-unpack"), package, self.release]
            files = subprocess.check_output(unpack, stdin=subprocess.DEVNULL).rstrip(b"\n")
            return Path(os.fsdecode(files), installed.relative_to("/"))
        install_packages(package)
        if not installed.exists():
            raise ToolError(f"{installed} is missing. Take it from Debian 12's package {package}")
        return installed

    def source_key(self) -> str:
        """The end of an xz file holds a checksum and the size of every block."""
        with self.tarball().open("rb") as tarball:
            size = tarball.seek(0, os.SEEK_END)
            tarball.seek(max(0, size - 65536))
            return content_key([b"%d" % size, tarball.read()])

    def pristine_tree(self) -> Path:
        tree = cache_directory() / f"linux-{self.source_key()}"
        with locked("linux-source"):
            if not tree.exists():
                install_packages("xz-utils")
                say(f"unpacking {self.tarball()}")
                partial = tree.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir()
                unpack = ["tar", "-I", "xz -T0", "--strip-components=1", "--no-same-owner", "-xf"]
                subprocess.run([*unpack, self.tarball()], cwd=partial, check=True)
                partial.rename(tree)
        return tree


DEFAULT = Linux("6.12")
SUPPORTED = {linux.series: linux for linux in (DEFAULT, Linux("7.2", release="forky"))}


def chosen(series: str | None = None) -> Linux:
    """The series that is named, or else the environment's, or else the default."""
    name = series or os.environ.get(SERIES_VARIABLE) or DEFAULT.series
    if name not in SUPPORTED:
        raise ToolError(f"{SERIES_VARIABLE} is {name!r}; expected {' or '.join(SUPPORTED)}")
    return SUPPORTED[name]


def add_series_option(parser: argparse.ArgumentParser) -> None:
    text = f"the kernel's series (default: ${SERIES_VARIABLE}, or {DEFAULT.series})"
    parser.add_argument("--linux", choices=SUPPORTED, help=text)


def linux_of(tree: Path) -> Linux:
    makefile = tree / "Makefile"
    text = makefile.read_text(errors="replace") if makefile.is_file() else ""
    found = re.search(r"^VERSION = (\d+)\nPATCHLEVEL = (\d+)$", text, re.MULTILINE)
    if not found or (series := ".".join(found.groups())) not in SUPPORTED:
        raise ToolError(f"{tree} is not the top of a Linux {' or '.join(SUPPORTED)} tree")
    return SUPPORTED[series]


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
        command = ["patch", "-p1", "--forward", "--batch", "--reject-file=-"]
        result = subprocess.run(command, input=patch, cwd=scratch, capture_output=True, check=False)
        if result.returncode:
            log = (result.stdout + result.stderr).decode(errors="replace")
            files = re.split(r"^patching file ", log, flags=re.MULTILINE)
            details = "".join(file for file in files if re.search("FAILED|ignored", file)) or log
            raise ToolError(f"the patch does not apply to {tree}:\n{details}")
        return {name: Path(scratch, name).read_bytes() for name in names}
