# SPDX-License-Identifier: MIT
"""The units of memcached's own suite, which runs memcached-debug."""

import re
import shutil
from pathlib import Path

from harness.servers import Server

from .units import Flaky, Unit

# What `make test_basic_tls` runs with SSL_TEST=1.
TLS = re.compile(r"binary|getset|ssl_.*")
PROTOCOL = """testapp binary binary-get binary-sasl ascii-auth bogus-commands cas flags flush-all
    getandtouch getset incrdecr malicious-commands metaget noreply quit touch udp
    unixsocket tls:getset""".split()
QUICK = {
    "ring 3": [
        *PROTOCOL,
        *"00-startup daemonize extstore misbehave restart shutdown stats".split(),
    ],
    "ring 0": "binary-get incrdecr noreply tls:ssl_ports".split(),
}
FULL = {"ring 0": [*PROTOCOL, "daemonize", "misbehave", "shutdown"]}
RENAMED: dict[str, str] = {}
# These start no server, or end it by SIGKILL or seccomp, so they have no counts.
WITHOUT_COUNTS = {"line-lengths", "daemonize", "misbehave"}
FLAKY_ON_STOCK: dict[str, Flaky] = {}


def passed_tests(output: str) -> list[str]:
    """TAP, by number: descriptions hold ports and times."""
    return re.findall(r"^ok (\d+)(?!\d| # skip| # SKIP)", output, re.M)


def units(server: type[Server]) -> list[Unit]:
    scripts = sorted(path.stem for path in server.tree().glob("t/*.t"))
    commands: dict[str, tuple[str, ...]] = {"testapp": ("./testapp",)} | {
        name: ("prove", "--verbose", f"t/{name}.t") for name in scripts
    }
    sasl = ("env", "RUN_SASL_TESTS=1", "SASL_CONF_PATH=/tmp/tree/t/sasl")
    commands["binary-sasl"] = (*sasl, *commands["binary-sasl"])
    with_tls = {
        f"tls:{name}": ("env", "SSL_TEST=1", *command)
        for name, command in commands.items()
        if name == "testapp" or TLS.fullmatch(name)
    }
    plain = {name: command for name, command in commands.items() if not name.startswith("ssl_")}
    return [Unit(name, command, passed_tests) for name, command in (plain | with_tls).items()]


def stage(server: type[Server], side: str, tree: Path, _: list[Unit]) -> None:
    source = server.tree(side)
    shutil.copytree(source / "t", tree / "t")
    shutil.copytree(source / "doc", tree / "doc")
    for program in ("memcached-debug", "testapp", "timedrun"):
        shutil.copy(source / program, tree)
    # Under emulation, translating a handler can outlast this test's wait for a datagram.
    udp = tree / "t/udp.t"
    udp.write_text(udp.read_text().replace("undef, undef, 1.5)", "undef, undef, 30)"))
