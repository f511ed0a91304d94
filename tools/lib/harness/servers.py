# SPDX-License-Identifier: MIT
"""Starts the servers on loopback, and loads them with their usual clients."""

import abc
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from .common import ROOT, HarnessError, batch_variables, built, environment, read_stats

LOOPBACK = "127.0.0.1"
PATIENCE_SECONDS = 120  # an emulated guest on a busy host is slow
LOAD_SECONDS = 900


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def run_client(command: Sequence[str | Path]) -> str:
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=LOAD_SECONDS, check=False
        )
    except FileNotFoundError:
        raise HarnessError(f"{command[0]} is missing. tools/demo installs it.") from None
    except subprocess.TimeoutExpired:
        raise HarnessError(f"{command[0]} took more than {LOAD_SECONDS} s") from None
    if result.returncode != 0:
        raise HarnessError(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


class Server(abc.ABC):
    """A running server: the stock build if mode is None, else ours in that mode.

    `batch` is a value of PRIVBOX_BATCH. Whatever counts the box's calls needs "off".
    """

    name: str
    program: str
    client: str
    greeting: tuple[bytes, bytes]

    def __init__(
        self,
        mode: str | None,
        options: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        *,
        batch: str | None = None,
        always_batch: bool = False,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self.port = free_port()
        self._scratch = tempfile.TemporaryDirectory(prefix="privbox-server-")
        self.directory = Path(self._scratch.name)
        self._wrapped = bool(wrapper)
        executable = built(f"bin/{self.program}-{'privbox' if mode else 'stock'}")
        stats = str(self.directory / "stats")
        settings = {"PRIVBOX_MODE": mode, "PRIVBOX_STATS": stats} if mode else {}
        settings |= batch_variables(batch, always=always_batch) | dict(variables or {})
        self._started = time.monotonic()
        self.startup_seconds = 0.0
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, executable, *self.arguments(), *options],
                env=environment(**settings),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        try:
            self._await_first_reply()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self._scratch.cleanup()

    @classmethod
    def package(cls) -> str:
        return cls.name.partition("-")[0]

    @classmethod
    def tree(cls, side: str = "stock") -> Path:
        return built(f"servers/{cls.name}/{side}")

    @abc.abstractmethod
    def arguments(self) -> list[str]: ...

    @abc.abstractmethod
    def loop_threads(self) -> list[int]:
        """The threads that the boxed build runs in the box."""

    @abc.abstractmethod
    def load(self, requests: int) -> int:
        """Sends about that many requests, checks the outcome and returns the exact number."""

    @property
    def pid(self) -> int:
        if not self._wrapped:
            return self.process.pid
        wrapper = self.process.pid
        return int(subprocess.check_output(["pgrep", "--parent", str(wrapper)]))

    def log(self) -> str:
        return (self.directory / "log").read_text(errors="replace")

    def connect(self) -> socket.socket:
        return socket.create_connection((LOOPBACK, self.port), PATIENCE_SECONDS)

    def ask(self, request: bytes, ending: bytes = b"\r\n") -> bytes:
        """Returns the reply up to its ending, or up to the connection's end."""
        with self.connect() as connection:
            connection.sendall(request)
            reply = b""
            while not reply.endswith(ending) and (more := connection.recv(65536)):
                reply += more
            return reply

    def threads_named(self, prefix: str) -> list[int]:
        tasks = Path(f"/proc/{self.pid}/task").iterdir()
        return [int(t.name) for t in tasks if (t / "comm").read_text().startswith(prefix)]

    def peak_memory_bytes(self) -> int:
        return self._status_bytes("VmHWM")

    def memory_bytes(self) -> int:
        return self._status_bytes("VmRSS")

    def stop(self, how: int = signal.SIGTERM) -> dict[str, Any]:
        """Ends the server in good order, and returns its PRIVBOX_STATS line if it has one."""
        pid = self.pid
        os.kill(pid, how)
        if (status := self.process.wait(PATIENCE_SECONDS)) != 0:
            raise HarnessError(f"{self.program} ended with status {status}:\n{self.log()}")
        lines = self.stats()
        return lines[-1] if lines else {}

    def stats(self) -> list[dict[str, Any]]:
        return read_stats(self.directory / "stats")

    def _status_bytes(self, field: str) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(status.partition(f"\n{field}:")[2].split()[0])

    def _await_first_reply(self) -> None:
        request, expected = self.greeting
        while self.process.poll() is None and time.monotonic() < self._started + PATIENCE_SECONDS:
            try:
                if self.ask(request).startswith(expected):
                    self.startup_seconds = time.monotonic() - self._started
                    return
            except OSError:
                pass
            time.sleep(0.001)
        raise HarnessError(f"{self.program} did not start:\n{self.log()}")


def checked_memcaslap_requests(report: str) -> int:
    """memcaslap exits with 0 even after wrong data, so its report decides."""
    counts = {name: int(value) for name, value in re.findall(r"^(\w+): (\d+)$", report, re.M)}
    for name in ("verify_failed", "verify_misses", "get_misses"):
        if counts.get(name) != 0:
            raise HarnessError(f"memcaslap's {name} is {counts.get(name, 'missing')}:\n{report}")
    if not counts.get("cmd_get") or not counts.get("cmd_set"):
        raise HarnessError(f"memcaslap verified nothing:\n{report}")
    return counts["cmd_get"] + counts["cmd_set"]


class Memcached(Server):
    name = program = "memcached"
    client = "memcaslap, 16 connections, every get verified"
    greeting = (b"version\r\n", b"VERSION ")

    def arguments(self) -> list[str]:
        user = ["-u", "nobody"] if os.geteuid() == 0 else []
        return ["-l", LOOPBACK, "-p", str(self.port), "-U", "0", "-t", "2", "-m", "256", *user]

    def loop_threads(self) -> list[int]:
        return self.threads_named("mc-worker")

    def load(self, requests: int) -> int:
        # Each run reuses its keys, which is harmless: a connection gets only what it has set.
        server = f"--servers={LOOPBACK}:{self.port}"
        shape = ["--threads=1", "--concurrency=16", "--win_size=1k", "--verify=1.0"]
        report = run_client(["memcaslap", server, *shape, f"--execute_number={requests}"])
        return checked_memcaslap_requests(report)


class Redis(Server):
    name = "redis"
    program = "redis-server"
    client = "redis-benchmark -t ping,get,set,incr -c 50"
    greeting = (b"PING\r\n", b"+PONG")
    TESTS = 5  # ping is two: inline and multi-bulk

    def arguments(self) -> list[str]:
        return ["--bind", LOOPBACK, "--port", str(self.port), "--save", ""]

    def loop_threads(self) -> list[int]:
        return [self.pid, *self.threads_named("io_thd_")]

    def load(self, requests: int) -> int:
        each = requests // self.TESTS
        self.ask(b"FLUSHALL\r\n")
        client = self.tree() / f"src/{self.package()}-benchmark"
        address = ["-h", LOOPBACK, "-p", str(self.port)]
        run_client([client, *address, "-t", "ping,get,set,incr", "-c", "50", "-n", str(each), "-q"])
        # redis-benchmark fails on an error reply. The counter shows a lost or repeated command.
        counter = self.ask(b"INCRBY counter:__rand_int__ 0\r\n")
        if counter != b":%d\r\n" % each:
            raise HarnessError(f"after {each} increments the counter is {counter!r}")
        return each * self.TESTS


class Row(NamedTuple):
    name: str
    version: str
    family: str
    patch: str
    program: str
    built: str


def read_rows() -> list[Row]:
    lines = (ROOT / "integrations/servers.txt").read_text().splitlines()
    return [Row(*line.split()) for line in lines if line[:1].isalpha()]


ROWS = read_rows()
FAMILIES = {"memcached": Memcached, "redis": Redis}
SERVERS: dict[str, type[Server]] = {
    row.name: type(row.name, (FAMILIES[row.family],), {"name": row.name, "program": row.program})
    for row in ROWS
}
DEFAULT_SERVERS = [row.name for row in ROWS if row.built == "all"]
