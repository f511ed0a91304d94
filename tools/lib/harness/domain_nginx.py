# SPDX-License-Identifier: MIT
"""Loads Debian's nginx with wrk, free or in `privbox confine`, and prints its work as JSON."""

import argparse
import json
import os
import re
import signal
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from .common import HarnessError, built, environment, process_cpu_ns, run_main, unpacked
from .servers import LOOPBACK, PATIENCE_SECONDS, free_port, run_client

PAGE = b"<p>served from a domain</p>\n" * 20
CONFIGURATION = """daemon off; worker_processes 1; pid nginx.pid; events {{}}
http {{ access_log access.log; client_body_temp_path tmp; proxy_temp_path tmp;
  fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{ listen {address}; root .; }} }}
"""
# As root, nginx looks up the user of its workers.
USER_FILES = ("/etc/passwd", "/etc/group", "/etc/nsswitch.conf")
SIDES = ("free", "confined", "delegate", "dispatch")


def command_for(side: str, directory: Path) -> list[str]:
    program = unpacked("nginx") / "usr/sbin/nginx"
    nginx = [str(program), "-p", str(directory), "-c", "nginx.conf", "-e", "stderr"]
    if side == "free":
        return nginx
    way = [] if side == "confined" else [f"PRIVBOX_INTERCEPT={side}"]
    flags = ["--dir", str(directory), *(f"--read={file}" for file in (program, *USER_FILES))]
    return ["env", *way, str(built("bin/privbox")), "confine", "--network", *flags, "--", *nginx]


def load(url: str, seconds: int) -> int:
    report = run_client(["wrk", "-t1", "-c16", f"-d{seconds}s", "--timeout=60s", url])
    found = re.search(r"(\d+) requests in", report)
    if not found or re.search("Non-2xx|Socket errors", report):
        raise HarnessError(f"wrk saw errors:\n{report}")
    return int(found[1])


def check_page(url: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=PATIENCE_SECONDS) as reply:
        if reply.read() != PAGE:
            raise HarnessError("nginx served a wrong page")


def measure(side: str, directory: Path, seconds: int) -> dict[str, float]:
    """The worker's CPU time for a request: under --icount, its instructions."""
    address = f"{LOOPBACK}:{free_port()}"
    url = f"http://{address}/index.html"
    directory.chmod(0o755)
    (directory / "index.html").write_bytes(PAGE)
    (directory / "nginx.conf").write_text(CONFIGURATION.format(address=address))
    command = command_for(side, directory)
    variables = environment(OPENSSL_CONF=os.devnull)
    with subprocess.Popen(command, env=variables, start_new_session=True) as master:
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not (directory / "nginx.pid").exists():
                if master.poll() is not None or time.monotonic() > deadline:
                    raise HarnessError(f"nginx did not start ({side})")
                time.sleep(0.05)
            check_page(url)
            worker = int(run_client(["pgrep", "--parent", str(master.pid)]))
            before = process_cpu_ns(worker)
            requests = 0
            while requests == 0 and time.monotonic() < deadline:
                requests = load(url, seconds)
            spent = process_cpu_ns(worker) - before
            check_page(url)
            master.send_signal(signal.SIGQUIT)
            if status := master.wait(PATIENCE_SECONDS):
                raise HarnessError(f"nginx ended with status {status} ({side})")
        finally:
            if master.poll() is None:
                os.killpg(master.pid, signal.SIGKILL)
    return {"requests": requests, "cpu_ns": spent / max(requests, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="+", choices=SIDES)
    parser.add_argument("--seconds", type=int, default=1)
    options = parser.parse_args()
    results = {}
    for side in options.sides:
        with tempfile.TemporaryDirectory(prefix="privbox-nginx-") as scratch:
            results[side] = measure(side, Path(scratch), options.seconds)
    print(json.dumps(results))
    return 0


if __name__ == "__main__":
    run_main(main)
