# SPDX-License-Identifier: MIT
"""Linux's own selftests, on the unpatched kernel and on the patched one."""

import collections
import difflib
import os
import re
import shlex
import subprocess
import sys
import time

import guest

sys.path.insert(0, str(guest.REPOSITORY / "tools/lib"))
import kernel_build  # noqa: E402
import kernel_cache  # noqa: E402
import kernel_source  # noqa: E402

SUITES = ["x86", "seccomp", "rseq"]
# run_param_test.sh's structures, and one of each of its kinds of disturbance.
STRUCTURES = ["s", "l", "b", "b -M", "m", "m -M", "i", "r"]
DISTURBANCES = ["", "-7 -1 -m 4 -y", "-8 -1 -m 4 -k", "-9 -1 -m 4 -s 1"]
VERDICT = re.compile(r"\[(?:OK|PASS|FAIL|BAD|WARN|SKIP)\]|(?:not )?ok \d+ \S+(?: # [A-Z]+)?")
SCRIPT = """
    seconds=$1; shift
    for command; do
      echo "== start"; timeout "$seconds" sh -c "$command" 2>&1; echo "\n== status $?"
    done"""
# These register an rseq area of their own, as their scripts have them do.
OWN_RSEQ = ("param_test", "syscall_errors_test", "check_optimized")
TIMED_OUT = "status 124"
# Each guest's options, and the programs that need it. The rest run in the usual one.
SPECIAL_GUESTS = {
    # QEMU 7.2 reads the stack of a far return in ring 3 as ring 0, and any kernel then oopses.
    ("--cpu", "smap=off"): ("sysret_ss_attrs_64", "test_syscall_vdso"),
    # Millions of system calls, for each of which PTI would empty QEMU's TLB twice.
    ("--pti", "off"): ("syscall_numbering", "basic_percpu_ops", "seccomp_bpf"),
}


def build(suites):
    kernel_cache.install_packages("gcc-multilib", "libcap-dev", "rsync")
    inputs = kernel_build.Inputs.read(kernel_source.chosen(), "stock")
    with kernel_build.workspace("stock", inputs) as space:
        space.update_tree(inputs)
        space.make("headers")
        outputs = [space.root / "selftests" / suite for suite in suites]
        for output in outputs:
            output.mkdir(parents=True, exist_ok=True)
            source = space.tree / "tools/testing/selftests" / output.name
            headers = f"KHDR_INCLUDES=-isystem {space.objects}/usr/include"
            make = ["make", "-s", "-C", source, f"OUTPUT={output}", headers]
            subprocess.run(make, stdout=subprocess.DEVNULL, check=True)
    files = [path for output in outputs for path in sorted(output.iterdir())]
    programs = [path for path in files if os.access(path, os.X_OK) and not path.suffix]
    return [path for path in programs if "benchmark" not in path.name]


def commands_of(programs):
    """Shell commands by their names."""
    commands = {}
    for path in programs:
        variants = [""]
        if path.name.startswith("param_test"):
            variants = [f"-r 200 -t 12 -T {s} {d}" for s in STRUCTURES for d in DISTURBANCES]
        tunables = "glibc.pthread.rseq=0" if path.name.startswith(OWN_RSEQ) else ""
        for arguments in variants:
            name = f"{path.name} {arguments}".strip()
            directory = shlex.quote(str(path.parent))
            commands[name] = f"cd {directory} && GLIBC_TUNABLES={tunables} exec ./{name}"
    return commands


def results(commands, kernel, seconds):
    guests = collections.defaultdict(dict)
    for name, command in commands.items():
        special = (machine for machine, names in SPECIAL_GUESTS.items() if name.startswith(names))
        guests[next(special, ())][name] = command
    found = {}
    for machine, its_commands in guests.items():
        found |= results_in_guest(its_commands, kernel, machine, seconds)
    return found


def results_in_guest(commands, kernel, machine, seconds):
    """Each command's verdicts, and last its exit status."""
    flavour = ["--stock"] if kernel == "stock" else []
    run = ["sh", "-c", SCRIPT, "sh", str(seconds), *commands.values()]
    names, found = iter(commands), {}
    with subprocess.Popen(
        [guest.VM, *flavour, *machine, "--", *run],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        errors="replace",
    ) as vm:
        for line in vm.stdout:
            if line == "== start\n":
                name, started = next(names), time.monotonic()
                found[name] = []
            elif line.startswith("== status "):
                found[name].append(line[3:].strip())
                took = time.monotonic() - started
                print(f"{kernel}: {name}: {found[name][-1]} after {took:.0f} s", flush=True)
            elif verdict := VERDICT.match(line):
                found[name].append(verdict[0])
    if vm.returncode:
        sys.exit(f"the {kernel} guest failed, after starting {list(found)[-1:]}")
    return found


def compare(options):
    """Linux's x86, seccomp and rseq selftests must give the same results with the patch."""
    commands = commands_of(build(options.suite or SUITES))
    stock, patched = (results(commands, kernel, options.timeout) for kernel in ("stock", "patched"))
    faults = []
    for name in commands:
        faults += difflib.unified_diff(
            stock[name], patched[name], f"stock: {name}", f"patched: {name}", lineterm=""
        )
        if TIMED_OUT in stock[name] + patched[name]:
            faults.append(f"{name} did not end in {options.timeout} s. Raise --timeout.")
    if 4 * sum(lines[-1] != "status 0" for lines in stock.values()) > len(commands):
        faults.append("over a quarter fail on the stock kernel too, so they show nothing")
    if faults:
        print(*faults, sep="\n")
        return 1
    verdicts = sum(len(lines) - 1 for lines in patched.values())
    statuses = collections.Counter(lines[-1] for lines in patched.values())
    print(f"{len(commands)} runs and their {verdicts} verdicts are the same on both kernels")
    print(", ".join(f"{count} with {status}" for status, count in statuses.most_common()))
    return 0
