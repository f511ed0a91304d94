# SPDX-License-Identifier: MIT
"""Debian's haproxy, lighttpd, nginx and PostgreSQL, unmodified, each with a checked load."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from harness.common import HAPROXY_LIBRARIES, IS_DEBIAN_12, HarnessError, environment, unpacked
from harness.launcher import Command, output_of
from harness.servers import LOOPBACK, PATIENCE_SECONDS, free_port

PAGE = b"A line of the page.\n" * 30 + b"The end.\n"
REQUESTS_PER_CONNECTION = 100
POSTGRESQL = 15 if IS_DEBIAN_12 else 17


@dataclasses.dataclass
class Daemon:
    pid: int
    load: Callable[[int], None]  # makes about so many requests

    def pss_bytes(self) -> int:
        """Of the process and its children."""
        children = Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()
        rollups = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in [self.pid, *children])
        return sum(1024 * int(text.partition("\nPss:")[2].split()[0]) for text in rollups)


Running = contextlib.AbstractContextManager[Daemon]


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="privbox-daemon-") as name:
        Path(name, "page").write_bytes(PAGE)
        yield Path(name)


def is_listening(port: int) -> bool:
    """Without a connection, so that the first request is the load's."""
    sockets = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == "0A" for fields in sockets)


@contextlib.contextmanager
def started(
    command: Command, directory: Path, is_up: Callable[[], bool], stop: int
) -> Iterator[int]:
    """Stops the server in good order, so that its processes write their statistics."""
    log = directory / "log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise HarnessError(f"{command} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        time.sleep(0.5)  # it listens before its workers are ready
        yield process.pid
        process.send_signal(stop)
        if status := process.wait(PATIENCE_SECONDS):
            raise HarnessError(f"{command} ended with status {status}:\n{log.read_text()}")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def get_pages(port: int, requests: int) -> None:
    while requests > 0:
        with contextlib.ExitStack() as stack:
            connections = [
                stack.enter_context(socket.create_connection((LOOPBACK, port), PATIENCE_SECONDS))
                for _ in range(min(requests, 16))
            ]
            for _ in range(min(REQUESTS_PER_CONNECTION, requests // len(connections))):
                for connection in connections:
                    connection.sendall(b"GET /page HTTP/1.1\r\nHost: bench\r\n\r\n")
                for connection in connections:
                    read_page(connection)
                requests -= len(connections)


def read_page(connection: socket.socket) -> None:
    reply = b""
    while not reply.endswith(PAGE):
        reply += (more := connection.recv(4096))
        if not more or not reply.startswith(b"HTTP/1.1 200"):
            raise HarnessError(f"a wrong reply: {reply!r}")


@contextlib.contextmanager
def serving_pages(command: Command, directory: Path, port: int, stop: int) -> Iterator[Daemon]:
    with started(command, directory, lambda: is_listening(port), stop) as pid:
        yield Daemon(pid, lambda requests: get_pages(port, requests))


@contextlib.contextmanager
def nginx(wrapper: Command, workers: int = 1, port: int = 0) -> Iterator[Daemon]:
    port = port or free_port()
    program = unpacked("nginx") / "usr/sbin/nginx"
    user = "user root;" if os.geteuid() == 0 else ""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    with scratch() as directory:
        (directory / "nginx.conf").write_text(
            f"{user} daemon off; worker_processes {workers}; pid nginx.pid; events {{}}\n"
            f"http {{ {' '.join(f'{kind}_temp_path tmp;' for kind in kinds)} access_log off;\n"
            f"  server {{ listen {LOOPBACK}:{port} reuseport; root .; }} }}\n"
        )
        command = [*wrapper, program, "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
        with serving_pages(command, directory, port, signal.SIGQUIT) as daemon:
            yield daemon


@contextlib.contextmanager
def lighttpd(wrapper: Command) -> Iterator[Daemon]:
    port, tree = free_port(), unpacked("lighttpd")
    with scratch() as directory:
        (directory / "conf").write_text(
            f'server.document-root = "{directory}"\nserver.upload-dirs = ("{directory}")\n'
            f'server.bind = "{LOOPBACK}"\nserver.port = {port}\n'
        )
        program: Command = [
            tree / "usr/sbin/lighttpd",
            "-D",
            "-f",
            "conf",
            "-m",
            tree / "usr/lib/lighttpd",
        ]
        with serving_pages([*wrapper, *program], directory, port, signal.SIGINT) as daemon:
            yield daemon


@contextlib.contextmanager
def haproxy(wrapper: Command) -> Iterator[Daemon]:
    """In front of a native nginx."""
    behind = free_port()
    folders = [str(unpacked(name) / "usr/lib/x86_64-linux-gnu") for name in HAPROXY_LIBRARIES]
    program: Command = [unpacked("haproxy") / "usr/sbin/haproxy", "-db", "-f", "conf"]
    command: Command = ["env", f"LD_LIBRARY_PATH={':'.join(folders)}", *wrapper, *program]
    with nginx([], port=behind), scratch() as directory:
        port = free_port()
        (directory / "conf").write_text(
            "global\n  maxconn 200\n  nbthread 2\n"
            f"listen pages\n  mode http\n  bind {LOOPBACK}:{port}\n"
            "  timeout connect 60s\n  timeout client 60s\n  timeout server 60s\n"
            f"  server nginx {LOOPBACK}:{behind}\n"
        )
        with serving_pages(command, directory, port, signal.SIGUSR1) as daemon:
            yield daemon


@contextlib.contextmanager
def postgresql(wrapper: Command) -> Iterator[Daemon]:
    """Each load is one connection, and a request is a select by an index."""
    programs = unpacked(f"postgresql-{POSTGRESQL}") / f"usr/lib/postgresql/{POSTGRESQL}/bin"
    # It refuses to run as root, and another user may be unable to read the build.
    not_root = ["unshare", "--user", "--map-user=65534"] if os.geteuid() == 0 else []
    with scratch() as directory:
        data = directory / "data"
        output_of([*not_root, programs / "initdb", "--no-sync", "--no-locale", "-U", "bench", data])
        (directory / "select").write_text("select relname from pg_class where oid = 1259;\n")
        client: Command = [
            programs / "pgbench",
            "-h",
            directory,
            "-U",
            "bench",
            "-n",
            "-f",
            "select",
        ]

        def load(requests: int) -> None:
            output_of([*client, "-t", str(requests), "postgres"], directory)

        def is_up() -> bool:
            return "ready to accept connections" in (directory / "log").read_text()

        server: Command = [programs / "postgres", "-D", data, "-k", directory, "-h", "", "-F"]
        with started([*not_root, *wrapper, *server], directory, is_up, signal.SIGINT) as pid:
            yield Daemon(pid, load)


DAEMONS: dict[str, Callable[[Command], Running]] = {
    "haproxy": haproxy,
    "lighttpd": lighttpd,
    "nginx": nginx,
    "PostgreSQL": postgresql,
}
