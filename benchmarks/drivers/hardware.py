# SPDX-License-Identifier: MIT
"""Checks ring 0 and ring 2 on the host's CPU through KVM, and measures what a box gains there."""

import argparse
import json
import subprocess
from typing import Any

from harness.common import (
    BUILD,
    ROOT,
    HarnessError,
    built,
    environment,
    guest_command,
    json_output,
    print_table,
    run_main,
    say,
)
from harness.demo.box import describe_machine

from .batch import HEADLINE, Results, compare, with_error

REPORT = BUILD / "hardware-report.json"
TESTS = ("kernel_test", "vault_kernel_test", "library_tests", "differential_test")
# What bench-batch calls a side, what the report does, and what `privbox doctor` does.
SIDES = (("calls", "batched", "calls"), ("ring0", "batched in ring 0", "boxed_calls"))
FACTS = """grep -m5 -E '^(vendor_id|cpu family|model|stepping)' /proc/cpuinfo
    grep -m2 -E '^(microcode|flags)' /proc/cpuinfo; uname -r
    cd /sys/devices/system/cpu/vulnerabilities; grep . *"""


def transcript(command: list[str]) -> dict[str, Any]:
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        env=environment(),
        check=False,
    )
    lines = result.stdout.replace(f"{ROOT}/", "").splitlines()
    return {"status": result.returncode, "output": lines}


def run_tests(accelerator: str) -> dict[str, Any]:
    results = {}
    for pti in ("on", "off"):
        for name in TESTS:
            command = ["env", "PRIVBOX_MODE=kernel", str(built(f"bin/{name}")), "--gtest_brief=1"]
            label = f"{name}, PTI {pti}"
            results[label] = transcript(guest_command(command, accelerator, "--pti", pti))
            say(f"    {label}: {'FAILED' if results[label]['status'] else 'passed'}")
    return results


def print_gains(gains: Results, doctor: Any, label: str) -> None:
    projected = doctor["batch"]["projected_speedups"]
    rows = [("requests per second of CPU, over stock", label, "projected")]
    for server, shapes in gains.items():
        for side, title, known_as in SIDES:
            # The model is of memcached.
            projection = f"{projected[known_as]:.3f}" if server == "memcached" else "-"
            found = with_error(shapes[HEADLINE][side], "gain")
            rows.append((f"{server}, {title}", found, projection))
    print_table(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", action="store_true")
    emulate = parser.parse_args().emulate
    accelerator, label = ("--emulate", "emulated") if emulate else ("--kvm", "measured")
    host = describe_machine()
    like_host = [accelerator, "--pti", "on" if host.endswith("PTI on") else "off"]

    report: dict[str, Any] = {"label": label, "host": host}
    report["commit"] = transcript(["git", "-C", str(ROOT), "describe", "--always", "--dirty"])
    report["guest"] = transcript(guest_command(["sh", "-c", FACTS], *like_host))
    report["tests"] = run_tests(accelerator)
    failures = [name for name, result in report["tests"].items() if result["status"]]
    try:
        doctor = guest_command([built("bin/privbox"), "doctor", "--json"], *like_host)
        report["doctor"] = json_output(doctor)
        effort = ["--starts=1", "--rounds=2"] if emulate else ["--starts=5"]
        sides = "--sides=again," + ",".join(side for side, _, _ in SIDES)
        report["gains"] = compare(["--servers=memcached,redis", sides, *effort], like_host)
        print_gains(report["gains"], report["doctor"], label)
        if emulate:
            print("Time under emulation is no speed-up.")
    except HarnessError as error:
        failures.append(f"the measurement ({error})".replace(f"{ROOT}/", ""))
    report["failures"] = failures

    REPORT.write_text(json.dumps(report, indent=1) + "\n")
    print(f"Failed: {'; '.join(failures)}" if failures else "Every check passed.")
    print(f"Please read {REPORT}, and attach it to an issue.")
    return 1 if failures else 0


if __name__ == "__main__":
    run_main(main)
