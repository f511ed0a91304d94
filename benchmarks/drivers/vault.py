# SPDX-License-Identifier: MIT
"""Compares a privcall with other ways to guard a secret, and counts nginx's handshakes.

docs/performance.md has the method.
"""

import argparse
import json
import socket
import ssl
from pathlib import Path
from typing import Any

from harness.common import (
    HarnessError,
    built,
    check_instruction_clock,
    guest_command,
    json_output,
    print_table,
    process_cpu_ns,
    python_command,
    run_main,
    say,
    unpacked,
)
from harness.servers import LOOPBACK, PATIENCE_SECONDS
from harness.vault_servers import (
    KEY_OPTIONS,
    TLS_VERSIONS,
    Identity,
    Keeping,
    OneWorkerNginx,
    new_identities,
    serving,
)

from . import runs

COUNTING = ["--icount", "--pti", "on"]
PRIVCALL_CYCLES = 382  # LOTRx86's figure for the ring crossings, on an Intel CPU
BLINDING_PERIOD = 32  # OpenSSL renews an RSA key's blinding after so many signatures
WAYS = {
    "plain": "plain call",
    "pku": "PKU switch",
    "privcall": "privcall",
    "mprotect": "mprotect pair",
    "process": "another process",
}


def shake_hands(server: OneWorkerNginx, version: str, times: int) -> None:
    trust = ssl.create_default_context(cafile=server.identity.certificate)
    trust.minimum_version = trust.maximum_version = ssl.TLSVersion[
        f"TLSv{version.replace('.', '_')}"
    ]
    # Left to itself nginx picks P-384, whose cost would hide the vault's.
    trust.set_ecdh_curve("prime256v1")
    for _ in range(times):
        with (
            socket.create_connection((LOOPBACK, server.port), PATIENCE_SECONDS) as plain,
            trust.wrap_socket(plain, server_hostname=LOOPBACK) as connection,
        ):
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            if f"over TLSv{version}".encode() not in connection.makefile("rb").read():
                raise HarnessError(f"nginx gave a wrong reply:\n{server.log()}")


def count_handshakes(keys: Path, times: int) -> dict[str, dict[str, float]]:
    """The worker's CPU time for one connection. Under --icount a nanosecond is an instruction."""
    counts: dict[str, dict[str, float]] = {}
    for kind in KEY_OPTIONS:
        for keeping in (Keeping.STOCK, Keeping.VAULT):
            with serving(OneWorkerNginx, Identity(keys / kind), keeping) as server:
                worker = server.workers().pop()
                for version in TLS_VERSIONS:
                    shake_hands(server, version, 3)
                    before = process_cpu_ns(worker)
                    shake_hands(server, version, times)
                    spent = process_cpu_ns(worker) - before
                    counts.setdefault(f"{kind}, TLS {version}", {})[keeping.value] = spent / times
    return counts


def time_calls(
    vm_options: list[str] | None, seconds: float, raw: Path
) -> tuple[dict[str, float], float]:
    """The fastest repetition of each benchmark in ns, and the clock rate in GHz."""
    command = [str(built("bin/bench-vault")), f"--benchmark_min_time={seconds}"]
    command.append(f"--benchmark_repetitions={3 if vm_options else 15}")
    report = runs.run(command, vm_options, raw)
    times: dict[str, float] = {}
    for entry in report["benchmarks"]:
        if entry["run_type"] == "iteration":
            times[entry["name"]] = min(times.get(entry["name"], float("inf")), entry["real_time"])
    return times, report["context"]["mhz_per_cpu"] / 1000


def collect(output: Path, quick: bool, use_guest: bool) -> dict[str, Any]:
    say("    measured: vault")
    measured, ghz = time_calls(None, 0.005 if quick else 0.02, output / "measured-vault.json")
    results: dict[str, Any] = {"measured_ns": measured, "ghz": ghz}
    if not use_guest:
        return results
    say("    emulated: vault")
    counted, _ = time_calls(COUNTING, 0.002, output / "emulated-vault.json")
    check_instruction_clock(counted["known_loop"])
    if "privcall" not in counted:
        raise HarnessError(f"the guest has no vault: {counted}")
    results["instructions"] = counted
    say("    emulated: nginx's handshakes")
    unpacked("nginx")
    with new_identities() as keys:
        times = BLINDING_PERIOD * (1 if quick else 2)
        command = python_command("-m", "drivers.vault", str(keys), str(times))
        results["handshakes"] = json_output(guest_command(command, *COUNTING))
    return results


def print_calls(results: dict[str, Any]) -> None:
    measured, counted, ghz = results["measured_ns"], results.get("instructions", {}), results["ghz"]
    rows = [["Checking a 16-byte password", "instructions (emulated)", "cycles (measured)"]]
    for way, label in WAYS.items():
        cycles = f"{measured[way] * ghz:,.0f}" if way in measured else "-"
        rows.append([label, f"{counted[way]:,.0f}" if way in counted else "-", cycles])
    print()
    print_table(rows)
    if counted:
        each = counted["privcall"] + PRIVCALL_CYCLES
        print(
            f"An empty privcall takes {counted['empty_privcall']:,.0f} instructions.\n"
            f"emulated:  {1 - counted['privcall'] / counted['mprotect']:.1%} less than mprotect\n"
            f"projected: {1 - each / (measured['mprotect'] * ghz):.1%} less than mprotect here, at "
            f"{each:,.0f} cycles: one an instruction, and {PRIVCALL_CYCLES} for the crossings"
        )


def print_handshakes(handshakes: dict[str, dict[str, float]]) -> None:
    rows = [["nginx, instructions per handshake", "stock", "vault", "emulated", "projected"]]
    for name, sides in handshakes.items():
        stock, vault = sides["stock"], sides["vault"]
        more = [f"{(vault + extra) / stock - 1:+.2%}" for extra in (0, PRIVCALL_CYCLES)]
        rows.append([name, f"{stock:,.0f}", f"{vault:,.0f}", *more])
    print()
    print_table(rows)
    print(f"The projection adds {PRIVCALL_CYCLES} cycles for a handshake's one privcall.")


def print_report(results: dict[str, Any]) -> None:
    print_calls(results)
    if "handshakes" in results:
        print_handshakes(results["handshakes"])


def main() -> int:
    parser = argparse.ArgumentParser(description="In the guest: prints the handshakes' counts.")
    parser.add_argument("keys", type=Path)
    parser.add_argument("times", type=int)
    options = parser.parse_args()
    print(json.dumps(count_handshakes(options.keys, options.times)))
    return 0


if __name__ == "__main__":
    run_main(main)
