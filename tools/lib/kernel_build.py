# SPDX-License-Identifier: MIT
"""Builds the guest kernels. A finished one is kept under a key of all that went into it."""

import contextlib
import lzma
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import kernel_source
from kernel_cache import (
    ToolError,
    cache_directory,
    content_key,
    install_packages,
    locked,
    say,
    write_if_changed,
)
from kernel_source import Linux

BUILD_PACKAGES = ["gcc", "libc6-dev", "make", "patch", "flex", "bison", "bc", "libelf-dev", "perl"]
CONFIGS = {
    "guest": ["guest.config"],
    "debug": ["guest.config", "debug.config"],
    "stock": ["guest.config"],
}
PRODUCTS = ["arch/x86/boot/bzImage", "vmlinux", "System.map", ".config"]
# A distribution's configuration names key files that only its own packaging has.
KEY_OPTION = re.compile(
    rb"CONFIG_(?:SYSTEM_(?:TRUSTED_KEYS|REVOCATION_KEYS|BLACKLIST_HASH_LIST)|MODULE_SIG_KEY)"
    rb'="(?!pkcs11:|certs/signing_key.pem")(.+)"'
)
KEPT_KERNELS = 12
PROGRESS_SECONDS = 15


@dataclass(frozen=True)
class Inputs:
    """Read once, so that an edit during a build cannot put a kernel under the wrong key."""

    linux: Linux
    source: str
    config: bytes
    patch: bytes
    files: dict[str, bytes]

    @staticmethod
    def read(linux: Linux, flavour: str) -> "Inputs":
        places = dict.fromkeys([kernel_source.KERNEL, linux.directory])
        parts = [place / name for name in CONFIGS[flavour] for place in places]
        config = b"".join(part.read_bytes() for part in parts if part.exists())
        if flavour == "stock":
            return Inputs(linux, linux.source_key(), config, b"", {})
        files = kernel_source.new_files()
        return Inputs(linux, linux.source_key(), config, linux.all_hooks(), files)

    @staticmethod
    def with_config(linux: Linux, file: Path) -> "Inputs":
        try:
            config = lzma.decompress(file.read_bytes())
        except lzma.LZMAError:
            config = file.read_bytes()
        if b"CONFIG_X86_64=y" not in config.splitlines():
            raise ToolError(f"{file} is not the configuration of an x86-64 kernel")
        return replace(Inputs.read(linux, "guest"), config=config)

    def key(self) -> str:
        files = [part for name, data in self.files.items() for part in (name.encode(), data)]
        return content_key([self.source.encode(), self.config, self.patch, *files])


def without_missing_keys(config: bytes, tree: Path) -> bytes:
    """Leaves to their defaults the options that name key files which are not there."""
    kept = []
    for line in config.splitlines():
        option = KEY_OPTION.fullmatch(line)
        if option and not all((tree / os.fsdecode(name)).exists() for name in option[1].split()):
            say(f"leaving out {os.fsdecode(line)}: no such file. To keep it, give a full path")
        else:
            kept.append(line)
    return b"\n".join(kept)


@dataclass(frozen=True)
class Workspace:
    """A patched source tree and its objects, locked for one process."""

    root: Path
    lock: int

    @property
    def tree(self) -> Path:
        return self.root / "linux"

    @property
    def objects(self) -> Path:
        return self.root / "objects"

    def make(self, *arguments: str) -> str:
        """Runs make with a line of progress now and then, and returns its output."""
        jobs = len(os.sched_getaffinity(0))
        command = ["make", "-C", str(self.tree), f"O={self.objects}", f"-j{jobs}", *arguments]
        # A caller's compiler settings and job server are not meant for the kernel.
        environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        environment |= {"KBUILD_BUILD_USER": "privbox", "KBUILD_BUILD_HOST": "privbox"}
        log = self.root / "make.log"
        started = time.monotonic()
        with log.open("w") as output:
            make = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[self.lock],
            )
        while True:
            try:
                make.wait(PROGRESS_SECONDS)
                break
            except subprocess.TimeoutExpired:
                compiled = log.read_text(errors="replace").count("  CC ")
                say(f"{compiled} files compiled in {time.monotonic() - started:.0f} s")
        text = log.read_text(errors="replace")
        if make.returncode:
            tail = "\n".join(text.splitlines()[-40:])
            raise ToolError(f"make failed; the whole log is in {log}\n{tail}")
        return text

    def update_tree(self, inputs: Inputs) -> None:
        pristine = inputs.linux.pristine_tree()
        if not self.tree.exists():
            partial = self.tree.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            subprocess.run(["cp", "-al", pristine, partial], check=True)
            partial.rename(self.tree)
        wanted = inputs.files | kernel_source.hooked_files(pristine, inputs.patch)
        record = self.root / "changed-files"
        earlier = set(record.read_text().split()) if record.exists() else set()
        write_if_changed(record, "\n".join(sorted(earlier | set(wanted))).encode())
        for name in earlier - set(wanted):
            if (pristine / name).exists():
                wanted[name] = (pristine / name).read_bytes()
            else:
                (self.tree / name).unlink(missing_ok=True)
        for name, content in wanted.items():
            write_if_changed(self.tree / name, content)

    def configure(self, inputs: Inputs) -> None:
        """Puts our options on top of tinyconfig."""
        stamp = self.root / "configured"
        kconfigs = [data for name, data in inputs.files.items() if name.endswith("Kconfig")]
        key = content_key([inputs.config, *kconfigs])
        if stamp.exists() and stamp.read_text() == key:
            return
        stamp.unlink(missing_ok=True)
        tiny = [self.tree / part / "configs/tiny.config" for part in ("kernel", "arch/x86")]
        scratch = self.root / "tiny.config"
        base = self.tree / "kernel/configs/tiny-base.config"
        self.make(f"KCONFIG_CONFIG={scratch}", f"KCONFIG_ALLCONFIG={base}", "allnoconfig")
        parts = [*(part.read_bytes() for part in [scratch, *tiny]), inputs.config]
        (self.objects / ".config").write_bytes(b"\n".join(parts))
        self.make("olddefconfig")
        stamp.write_text(key)

    def adopt_config(self, inputs: Inputs) -> None:
        """Takes a user's whole configuration, and turns Privbox on."""
        install_packages("libssl-dev", "libdw-dev", "openssl", "zstd", "lz4")
        if b"CONFIG_DEBUG_INFO_BTF=y" in inputs.config:
            install_packages("dwarves")
        config = self.objects / ".config"
        config.write_bytes(without_missing_keys(inputs.config, self.tree) + b"\nCONFIG_PRIVBOX=y\n")
        self.make("olddefconfig")
        if "CONFIG_PRIVBOX=y" not in config.read_text():
            raise ToolError("Privbox needs CONFIG_PROC_SYSCTL and CONFIG_MULTIUSER")


@contextlib.contextmanager
def workspace(name: str, inputs: Inputs) -> Iterator[Workspace]:
    install_packages(*BUILD_PACKAGES)
    series = "" if inputs.linux == kernel_source.DEFAULT else f"-{inputs.linux.series}"
    with locked(f"kernel-{name}{series}") as lock:
        space = Workspace(cache_directory() / f"build-{name}-{inputs.source}", lock)
        space.objects.mkdir(parents=True, exist_ok=True)
        yield space


def forget_old_kernels(kernels: Path) -> None:
    by_use = sorted(kernels.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True)
    for old in by_use[KEPT_KERNELS:]:
        shutil.rmtree(old, ignore_errors=True)


def build(flavour: str, inputs: Inputs, result: Path) -> None:
    with workspace(flavour, inputs) as space:
        if result.exists():
            return
        name = f"{flavour} kernel, Linux {inputs.linux.series}"
        say(f"building the {name}; the first time takes about 10 minutes on two cores")
        space.update_tree(inputs)
        space.configure(inputs)
        for line in space.make("bzImage").splitlines():
            if "warning:" in line:
                say(line)
        partial = space.root / "result"
        partial.mkdir(exist_ok=True)
        for product in PRODUCTS:
            shutil.copy(space.objects / product, partial)
        result.parent.mkdir(parents=True, exist_ok=True)
        partial.rename(result)
        forget_old_kernels(result.parent)


def image(linux: Linux, flavour: str) -> Path:
    """The path of a flavour's bzImage, built if need be. vmlinux and System.map lie beside it."""
    inputs = Inputs.read(linux, flavour)
    result = cache_directory() / "kernels" / flavour / inputs.key()
    if not result.exists():
        build(flavour, inputs, result)
    with contextlib.suppress(OSError):
        os.utime(result)
    return result / "bzImage"
