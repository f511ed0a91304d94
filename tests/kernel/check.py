#!/usr/bin/python3 -B
# SPDX-License-Identifier: MIT
"""The kernel's long checks. Run tools/build first."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import bochs
import guest
import selftests

HERE = Path(__file__).resolve().parent
DEBUG = ["--debug", "--hang-after", "600"]
IN_FIRST_IMAGE = r"RIP=ff[0-9a-f]{6}00083[0-9a-f]{3} .*CPL=0"


def stress(options):
    """Boxes under every disturbance at once, with NMIs from QEMU's monitor."""
    os.environ["PRIVBOX_STRESS_SECONDS"] = str(options.seconds)
    command = ["/usr/bin/python3", "-B", HERE / "stress_guest.py", guest.BIN / "kernel_stress"]
    if not options.quick:
        command.append(guest.BIN / "memcached-privbox")
    machine = [] if options.quick else [*DEBUG, "--append", "nohz_full=1"]
    if options.kmemleak:
        machine += ["--append", "kmemleak=on"]
    with (
        tempfile.NamedTemporaryFile("r", errors="replace") as console,
        guest.start([*machine, "--console", console.name], command) as vm,
    ):
        vm.process.stdout.readline()
        threading.Thread(target=lambda: sys.stdout.writelines(vm.process.stdout)).start()
        while vm.process.poll() is None:
            with contextlib.suppress(ConnectionError, subprocess.TimeoutExpired):
                vm.process.wait(0.3)
            with contextlib.suppress(ConnectionError):
                vm.monitor("nmi")
        nmis = len(re.findall("NMI received", console.read()))
        print(f"{nmis} NMIs arrived")
        return vm.process.returncode or int(nmis == 0)


def fuzz(options):
    """Mutated pieces of real images, run in ring 0 with hostile registers."""
    flavour = "guest" if options.quick else "debug"
    kernel = subprocess.check_output([guest.REPOSITORY / "tools/kernel", "image", flavour])
    image = Path(os.fsdecode(kernel.rstrip(b"\n")))
    with tempfile.NamedTemporaryFile() as own:
        environment = os.environ | {"PRIVBOX_MODE": "user", "PRIVBOX_IMAGE": own.name}
        subprocess.run([guest.BIN / "kernel_fuzz_seed"], env=environment, check=True)
        generate = [guest.BIN / "kernel_fuzz_generate", str(options.seed), str(options.images)]
        with subprocess.Popen(
            [*generate, own.name, *options.file], stdout=subprocess.PIPE
        ) as cases:
            run = [guest.BIN / "kernel_fuzz_run", image.with_name("System.map")]
            # The stress run has five-level paging.
            machine = [*([] if options.quick else DEBUG), "--append", "no5lvl", "--cpus", "1"]
            if options.no_mitigations:
                machine += ["--pti", "off", "--append", "mitigations=off"]
            command = [guest.VM, *machine, "--", *run]
            status = subprocess.run(command, stdin=cases.stdout, check=False).returncode
    return status or cases.returncode


def machine_check(_):
    """An uncorrected memory error in a box must be a SIGBUS, and ring 0 must not resume."""
    intel = ["--cpus", "1", "--cpu", "vendor=GenuineIntel"]
    with guest.start([*DEBUG, *intel], [guest.BIN / "kernel_probe", "spin"]) as vm:
        vm.process.stdout.readline()
        while True:
            vm.monitor("stop")
            if re.search(IN_FIRST_IMAGE, vm.monitor("info registers")):
                break
            vm.monitor("cont")
        # An error with no restart address, at no physical page: from the kernel, it is a panic.
        vm.monitor("mce 0 1 0xbd00000000000134 0x6 0x1000 0xc")
        vm.monitor("cont")
        outcome = vm.process.stdout.readline()
        print(outcome or "no SIGBUS")
        return int(outcome != "SIGBUS in the twin, cs 16, then cs 51\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="CHECK")
    quick = {"action": "store_true", "help": "the ordinary guest kernel, as CI does"}

    command = commands.add_parser("stress", help=stress.__doc__)
    command.add_argument("--seconds", type=int, default=1800)
    command.add_argument("--quick", **quick)
    command.add_argument("--kmemleak", action="store_true", help="slower; scans at the end")
    command.set_defaults(run=stress)

    command = commands.add_parser("fuzz", help=fuzz.__doc__)
    command.add_argument("--images", type=int, default=100_000)
    command.add_argument("--seed", type=int, default=1)
    command.add_argument("--quick", **quick)
    command.add_argument("--no-mitigations", action="store_true", help="no PTI; faster")
    command.add_argument("file", nargs="*", help="more real images, saved with PRIVBOX_IMAGE")
    command.set_defaults(run=fuzz)

    command = commands.add_parser("selftests", help=selftests.compare.__doc__)
    command.add_argument("--suite", action="append", choices=selftests.SUITES, help="default: all")
    command.add_argument("--timeout", type=int, default=1800, help="seconds for each program")
    command.set_defaults(run=selftests.compare)

    command = commands.add_parser("machine-check", help=machine_check.__doc__)
    command.set_defaults(run=machine_check)

    command = commands.add_parser("bochs", help=bochs.check.__doc__)
    command.add_argument("--kernel", metavar="FILE", help="a bzImage in place of the guest's")
    command.add_argument("--timeout", type=int, default=3600, help="seconds for each CPU model")
    command.set_defaults(run=bochs.check)

    options = parser.parse_args()
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
