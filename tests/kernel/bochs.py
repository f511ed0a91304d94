# SPDX-License-Identifier: MIT
"""The box and the vault on a CPU with what QEMU lacks: IBT, AVX-512, #XM, #SS and #AC."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import guest

sys.path.insert(0, str(guest.REPOSITORY / "tools/lib"))
from kernel_cache import install_packages  # noqa: E402

PACKAGES = "bochs bochs-term bochsbios vgabios isolinux syslinux-common xorriso busybox-static cpio"
# Bochs gets PKRU wrong in ring 0, and a SYSCALL under the trap flag makes any kernel warn.
TESTS = {
    "kernel_test": "Invoke.*:Fault.*:Branch.*:Signal.*:Sigreturn.*-*ProtectionKey*:*WithFlags*",
    "vault_kernel_test": "Privcall.*:Copy.*:Fault.*-*ProtectionKey*",
    "library_tests": "Signals.*Alignment*:Signals.*Avx512*:*BadAddress*",
}
# Each model, with its kernel parameters and what the guest must then show.
MODELS = {
    "tigerlake": ("", ["avx512f", "CET detected: Indirect Branch Tracking enabled"]),
}
PARAMETERS = "console=ttyS0,115200 tsc_early_khz=200000 tsc=reliable oops=panic panic_on_warn=1"
SETTINGS = """display_library: term
cpu: model={model}, count=1, ips=200000000, reset_on_triple_fault=0, ignore_bad_msrs=1
memory: guest=1024, host=1024
clock: sync=none, time0=utc
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest
com1: enabled=1, mode=file, dev=console.log
sound: driver=dummy
speaker: enabled=0
"""
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
exec </dev/null >/dev/console 2>&1
grep -m1 ^flags /proc/cpuinfo
export PRIVBOX_MODE=kernel
{commands}
echo "== status $?"
sleep 1000
"""
END = re.compile(r"== status \d+\s|Kernel panic")


def write_initramfs(root, archive):
    programs = [guest.BIN / name for name in TESTS]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    for name in ("bin", "dev", "proc", "sys", "tmp"):
        (root / name).mkdir(parents=True)
    for file in (shutil.which("busybox"), *programs):
        shutil.copy(file, root / "bin")
    for library in set(libraries):
        copy = root / library.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, copy)
    commands = [
        f"{name} --gtest_color=no --gtest_filter='{cases}'" for name, cases in TESTS.items()
    ]
    (root / "init").write_text(INIT.format(commands=" && ".join(commands)))
    (root / "init").chmod(0o755)
    with archive.open("wb") as output:
        subprocess.run(
            ["sh", "-c", "find | cpio -oH newc --quiet"], cwd=root, stdout=output, check=True
        )


def write_disc(scratch, kernel, parameters):
    disc = scratch / "disc"
    disc.mkdir()
    write_initramfs(scratch / "root", disc / "initrd")
    shutil.copy(kernel, disc / "linux")
    shutil.copy("/usr/lib/ISOLINUX/isolinux.bin", disc)
    shutil.copy("/usr/lib/syslinux/modules/bios/ldlinux.c32", disc)
    (disc / "isolinux.cfg").write_text(f"default /linux initrd=/initrd {PARAMETERS} {parameters}\n")
    boot = "-b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table".split()
    command = ["xorriso", "-as", "mkisofs", "-quiet", *boot, "-o", scratch / "boot.iso", disc]
    subprocess.run(command, check=True)


def console_of(scratch, model, seconds):
    (scratch / "bochsrc").write_text(SETTINGS.format(model=model))
    console = scratch / "console.log"
    console.touch()
    deadline = time.monotonic() + seconds
    with (
        (scratch / "bochs.log").open("w") as log,
        subprocess.Popen(
            ["env", "TERM=vt100", "bochs", "-q", "-f", "bochsrc"],
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ) as bochs,
    ):
        while bochs.poll() is None and time.monotonic() < deadline:
            if END.search(console.read_text(errors="replace")):
                break
            time.sleep(1)
        bochs.kill()
    return console.read_text(errors="replace") or (scratch / "bochs.log").read_text()


def check(options):
    """The box and the vault under Bochs 3.0, which Debian 13 has."""
    install_packages(*PACKAGES.split())
    version = subprocess.check_output(["dpkg-query", "-Wf", "${Version}", "bochs"], text=True)
    if not version.startswith("3.0"):
        sys.exit(f"Bochs {version} does not serve. Run tools/check-release bochs.")
    build = [guest.REPOSITORY / "tools/kernel"]
    kernel = options.kernel or os.fsdecode(subprocess.check_output(build).rstrip(b"\n"))
    for model, (parameters, features) in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_disc(Path(scratch), kernel, parameters)
            console = console_of(Path(scratch), model, options.timeout)
        faults = [f"no {text}" for text in (*features, "== status 0") if text not in console]
        # A skip would mean that this CPU model lacks what it is here for.
        faults += re.findall(r".*(?:SKIPPED|FAILED).*", console)
        if faults:
            print(console, f"{model}:", *faults, sep="\n")
            return 1
        print(f"{model}: {console.count('[       OK ]')} tests passed")
    return 0
