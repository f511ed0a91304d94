# SPDX-License-Identifier: MIT
"""Shows zlib in a domain, and a shell and nginx in `privbox confine`."""

import argparse
import shlex
import subprocess
import tempfile

from harness.common import (
    HarnessError,
    built,
    guest_command,
    json_output,
    module_command,
    run_main,
    unpacked,
)

SCRIPT = "echo inside > note; cat note; cat /etc/passwd; cat /etc/passwd"


def show() -> None:
    print("\nzlib in a domain (examples/domain.cpp)\n", flush=True)
    if subprocess.run([built("bin/example-domain")], check=False).returncode != 0:
        raise HarnessError("the example failed")

    words = ["confine", "--dir", ".", "--", "sh", "-c", SCRIPT]
    print(f"\n$ privbox {shlex.join(words)}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="privbox-demo-") as scratch:
        result = subprocess.run(
            [str(built("bin/privbox")), *words],
            cwd=scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
    print(result.stdout)
    if not result.stdout.startswith("inside\n") or result.stdout.count("Permission denied") != 2:
        raise HarnessError("the shell was not confined")

    served = json_output(module_command("domain_nginx", "free", "delegate", "dispatch"))
    print("Debian's nginx under wrk: its worker's instructions for a request (emulated)\n")
    for side, work in served.items():
        name = side if side == "free" else f"confined, by {side}"
        ratio = work["cpu_ns"] / served["free"]["cpu_ns"]
        print(f"{name:22} {work['cpu_ns']:8,.0f} {ratio:7.3f}   {work['requests']:,} requests")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--here", action="store_true", help="this is the guest")
    if parser.parse_args().here:
        show()
        return 0
    unpacked("nginx")
    command = guest_command(module_command("demo.domain", "--here"), "--icount")
    return subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode


if __name__ == "__main__":
    run_main(main)
