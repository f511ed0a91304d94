# SPDX-License-Identifier: MIT
"""Throwaway TLS keys, and servers on loopback that hold them with the vault or without."""

import contextlib
import dataclasses
import enum
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from .common import ROOT, HarnessError, built, environment, unpacked
from .servers import LOOPBACK, PATIENCE_SECONDS, free_port, run_client

NGINX = ROOT / "integrations/nginx"
KEY_OPTIONS = {
    "RSA-2048": ["-newkey", "rsa:2048"],
    "P-256": ["-newkey", "ec", "-pkeyopt", "group:P-256"],
    "Ed25519": ["-newkey", "ed25519"],
}
TLS_VERSIONS = ("1.2", "1.3")
TCP_LISTEN = "0A"


class Keeping(enum.Enum):
    """Where a server has its key."""

    STOCK = "stock"
    VAULT = "vault"
    UNPROTECTED = "unprotected"


@dataclasses.dataclass(frozen=True)
class Identity:
    directory: Path

    @property
    def key(self) -> Path:
        return self.directory / "key.pem"

    @property
    def certificate(self) -> Path:
        return self.directory / "certificate.pem"

    def key_name(self, keeping: Keeping) -> str:
        return str(self.key) if keeping is Keeping.STOCK else f"privbox:{self.key}"


@contextlib.contextmanager
def new_identities(kinds: Sequence[str] = tuple(KEY_OPTIONS)) -> Iterator[Path]:
    """A directory with a subdirectory for each kind. Making keys is slow in a guest."""
    with tempfile.TemporaryDirectory(prefix="privbox-keys-") as scratch:
        for kind in kinds:
            identity = Identity(Path(scratch, kind))
            identity.directory.mkdir()
            request = ["openssl", "req", "-x509", "-noenc", *KEY_OPTIONS[kind]]
            names = ["-subj", f"/CN={kind}", "-addext", f"subjectAltName=IP:{LOOPBACK}"]
            run_client([*request, *names, "-keyout", identity.key, "-out", identity.certificate])
        yield Path(scratch)


def provider_variables(keeping: Keeping, directory: Path) -> dict[str, str]:
    if keeping is Keeping.STOCK:
        return {}
    settings = (NGINX / "openssl.cnf").read_text()
    if keeping is Keeping.UNPROTECTED:
        settings += "unprotected_for_development = yes\n"
    (directory / "openssl.cnf").write_text(settings)
    modules = built("lib/ossl-modules/privbox.so").parent
    return {"OPENSSL_CONF": str(directory / "openssl.cnf"), "OPENSSL_MODULES": str(modules)}


def make_stub(key: Path, stub: Path) -> None:
    run_client(["sh", "-c", '"$0" "$1" >"$2"', NGINX / "privbox-key-stub", key, stub])


class TlsServer:
    def __init__(self, identity: Identity, keeping: Keeping, directory: Path) -> None:
        self.identity, self.keeping, self.directory = identity, keeping, directory
        self.port = free_port()
        with (directory / "error.log").open("a") as log:
            self.process = subprocess.Popen(
                self.command(),
                env=environment(**provider_variables(keeping, directory)),
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def command(self) -> Sequence[str | Path]:
        """`openssl s_server`, which answers every request with a page about the connection."""
        key = self.identity.key_name(self.keeping)
        files: list[str | Path] = ["-cert", self.identity.certificate, "-key", key]
        return ["openssl", "s_server", "-www", "-accept", f"{LOOPBACK}:{self.port}", *files]

    def log(self) -> str:
        return (self.directory / "error.log").read_text(errors="replace")

    def is_ready(self) -> bool:
        sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
        return any(s[1].endswith(f":{self.port:04X}") and s[3] == TCP_LISTEN for s in sockets)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise HarnessError(f"the server ended or hangs:\n{self.log()}")
            time.sleep(0.1)

    def fetch(self, version: str, times: int = 1, curves: str = "") -> str:
        """With curl, which checks the certificate, and makes a full handshake each time."""
        protocol = [f"--tlsv{version}", "--tls-max", version, "--no-sessionid"]
        protocol += ["--curves", curves] if curves else []
        options = [
            "--silent",
            "--show-error",
            "--fail",
            "--noproxy",
            "*",
            "-H",
            "Connection: close",
        ]
        urls = [f"https://{LOOPBACK}:{self.port}/"] * times
        trust: list[str | Path] = ["--cacert", self.identity.certificate]
        return run_client(["curl", "-q", *options, *protocol, *trust, *urls])


class Nginx(TlsServer):
    """Debian's, with the configuration in integrations/nginx."""

    worker_count = 2

    def command(self) -> Sequence[str | Path]:
        self.install(self.identity)
        settings = (NGINX / "nginx.conf").read_text().replace(":8443", f":{self.port}")
        settings = settings.replace("processes 2", f"processes {self.worker_count}")
        (self.directory / "nginx.conf").write_text(settings)
        program = unpacked("nginx") / "usr/sbin/nginx"
        return [
            program,
            "-p",
            self.directory,
            "-c",
            "nginx.conf",
            "-e",
            "stderr",
            "-g",
            "daemon off;",
        ]

    def install(self, identity: Identity) -> None:
        self.identity = identity
        shutil.copy(identity.certificate, self.directory)
        if self.keeping is Keeping.STOCK:
            shutil.copy(identity.key, self.directory / "key.stub")
        else:
            make_stub(identity.key, self.directory / "key.stub")

    def workers(self) -> set[int]:
        listing = subprocess.run(
            ["pgrep", "--parent", str(self.process.pid)], capture_output=True, check=False
        )
        return set(map(int, listing.stdout.split()))

    def is_ready(self) -> bool:
        return super().is_ready() and len(self.workers()) == self.worker_count

    def reload(self) -> None:
        old = self.workers()
        self.process.send_signal(signal.SIGHUP)
        self.wait_until(lambda: self.is_ready() and not self.workers() & old)


class OneWorkerNginx(Nginx):
    worker_count = 1


class LeakyServer(TlsServer):
    def command(self) -> Sequence[str | Path]:
        key = self.identity.key_name(self.keeping)
        return [built("bin/example-leaky-server"), str(self.port), self.identity.certificate, key]


Kind = TypeVar("Kind", bound=TlsServer)


@contextlib.contextmanager
def serving(kind: type[Kind], identity: Identity, keeping: Keeping) -> Iterator[Kind]:
    with tempfile.TemporaryDirectory(prefix="privbox-tls-") as scratch:
        server = kind(identity, keeping, Path(scratch))
        try:
            server.wait_until(server.is_ready)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)
            server.process.wait()
