# SPDX-License-Identifier: MIT
"""In the guest: the kernel's counts for Debian's nginx and sqlite3 under `privbox run`, as JSON."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from .common import HarnessError, environment, read_stats, run_main, unpacked
from .guest_counts import Counts, open_system_call_counter
from .launcher import Command, boxed
from .servers import LOOPBACK, PATIENCE_SECONDS, free_port, run_client

PAGE = b"<p>served from a box</p>\n" * 20
NGINX = """daemon off; worker_processes 1; pid nginx.pid; events {{}}
http {{ access_log access.log; server {{ listen {address}; root .; }}
client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
uwsgi_temp_path tmp; scgi_temp_path tmp; }}
"""


@contextlib.contextmanager
def started(
    command: Command, directory: Path, batched: bool = False
) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(
        boxed(command, "kernel", everything=False, batched=batched),
        cwd=directory,
        env=environment(PRIVBOX_STATS=str(directory / "stats")),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def kernel_counts(pid: int) -> dict[str, int]:
    lines = Path(f"/proc/{pid}/privbox").read_text()
    return {name: int(value) for name, value in re.findall(r"^(\w+):\s+(\d+)$", lines, re.M)}


def count(pid: int, load: Callable[[], int]) -> Counts:
    """Of a process with one thread, after the same load has warmed it up."""
    load()
    counter = open_system_call_counter(pid)
    before = kernel_counts(pid)
    requests = load()
    after = kernel_counts(pid)
    calls = int.from_bytes(os.read(counter, 8), sys.byteorder)
    os.close(counter)
    gated, exits = (after.get(n, 0) - before.get(n, 0) for n in ("gate_calls", "side_exits"))
    return Counts(requests, calls, gated, exits)


def count_nginx(directory: Path, requests: int, batched: bool = False) -> Counts:
    address = f"{LOOPBACK}:{free_port()}"
    directory.chmod(0o755)
    (directory / "index.html").write_bytes(PAGE)
    (directory / "nginx.conf").write_text(NGINX.format(address=address))
    url = f"http://{address}/index.html"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def check_page() -> None:
        with direct.open(url, timeout=PATIENCE_SECONDS) as reply:
            if reply.read() != PAGE:
                raise HarnessError("nginx served a wrong page")

    def load() -> int:
        served = 0
        deadline = time.monotonic() + PATIENCE_SECONDS
        while served < requests:
            report = run_client(["wrk", "-t1", "-c16", "-d3s", "--timeout=60s", url])
            found = re.search(r"(\d+) requests in", report)
            if not found or re.search("Non-2xx|Socket errors", report):
                raise HarnessError(f"wrk saw errors:\n{report}")
            if time.monotonic() > deadline:
                raise HarnessError(f"nginx served only {served} requests")
            served += int(found[1])
        return served

    nginx = unpacked("nginx") / "usr/sbin/nginx"
    command: Command = [nginx, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with started(command, directory, batched) as master:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (directory / "nginx.pid").exists():
            if master.poll() is not None or time.monotonic() > deadline:
                raise HarnessError("nginx did not start")
            time.sleep(0.05)
        check_page()
        counts = count(int(run_client(["pgrep", "--parent", str(master.pid)])), load)
        check_page()
        master.send_signal(signal.SIGQUIT)
        if status := master.wait(PATIENCE_SECONDS):
            raise HarnessError(f"nginx ended with status {status}")
    return counts


def count_batched_nginx(directory: Path, requests: int) -> Counts:
    counts = count_nginx(directory, requests, batched=True)
    lines = read_stats(directory / "stats")
    if not any(line["mode"] == "kernel" and line["batched_calls"] for line in lines):
        raise HarnessError(f"nginx batched nothing in ring 0: {lines}")
    return counts


def count_sqlite(directory: Path, requests: int) -> Counts:
    with started(["sqlite3", "-batch", "-bail", "test.db"], directory) as shell:

        def ask(statements: str, expected: str) -> None:
            assert shell.stdin and shell.stdout
            print(statements, file=shell.stdin, flush=True)
            if (answer := shell.stdout.readline().strip()) != expected:
                raise HarnessError(f"sqlite3 answered {answer!r}, not {expected!r}")

        def load() -> int:
            inserts = "".join(f"insert into t values({n});\n" for n in range(requests))
            ask(f"{inserts}select sum(n) from t; delete from t;", str(sum(range(requests))))
            ask("select count(*) from t;", "0")
            return requests

        ask("create table t(n); select 1;", "1")
        counts = count(shell.pid, load)
        ask("pragma integrity_check;", "ok")
        shell.communicate(timeout=PATIENCE_SECONDS)
        if shell.returncode != 0:
            raise HarnessError(f"sqlite3 ended with status {shell.returncode}")
    return counts


def main() -> int:
    programs: dict[str, Callable[[Path, int], Counts]] = {
        "nginx": count_nginx,
        "batched-nginx": count_batched_nginx,
        "sqlite3": count_sqlite,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=programs)
    parser.add_argument("requests", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="privbox-unmodified-") as scratch:
        counts = programs[options.name](Path(scratch), options.requests)
    print(json.dumps(dataclasses.asdict(counts)))
    return 0


if __name__ == "__main__":
    run_main(main)
