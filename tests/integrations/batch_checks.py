# SPDX-License-Identifier: MIT
"""What both batching servers must do, with each back end."""

import contextlib
import os
import signal
import socket
import ssl
import tempfile
import time
from pathlib import Path

from harness.common import built
from harness.servers import PATIENCE_SECONDS, SERVERS
from harness.uring import offers_uring

ROUNDS = 50


def certificate_and_key():
    keys = built("servers/memcached/stock/t")
    return f"{keys}/server_crt.pem", f"{keys}/server_key.pem"


def with_tls(connection):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(connection)


def connect_locally(path):
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(str(path))
        on_failure.pop_all()
    return connection


def receive(connection, size):
    got = bytearray()
    while len(got) < size and (more := connection.recv(size - len(got))):
        got += more
    return bytes(got)


def receive_until(connection, mark):
    got = b""
    while mark not in got and (more := connection.recv(65536)):
        got += more
    return got


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError("it never happened")
        time.sleep(0.01)
    return result


class BatchChecks:
    """A mixin. `store` and `fetch` give a request and the reply that it must get."""

    name = ""
    back_end = ""

    def setUp(self):
        if self.back_end == "uring" and not offers_uring():
            self.skipTest("this machine has no io_uring")
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def make(self, *options, kind=None, batch=None):
        # Each back end has one mode, as in the servers' own suites.
        mode = "user" if self.back_end == "calls" else "off"
        kind = kind or SERVERS[self.name]
        return kind(mode, options, batch=batch or self.back_end, always_batch=True)

    def start(self, *options, **how):
        return self.enterContext(self.make(*options, **how))

    def assert_batched(self, stats, least=ROUNDS):
        self.assertEqual(stats["batch"], self.back_end)
        self.assertGreaterEqual(stats["batched_calls"], least)

    def assert_ends_batched(self, server, least=ROUNDS, how=signal.SIGTERM):
        server.stop(how)
        # Its children write lines too.
        [stats] = [line for line in server.stats() if line["pid"] == server.pid]
        self.assert_batched(stats, least)

    def exchange(self, connection, request, reply):
        connection.sendall(request)
        self.assertEqual(receive(connection, len(reply)), reply)

    def converse(self, connect):
        with connect() as connection:
            for number in range(ROUNDS):
                self.exchange(connection, *self.store(b"key", b"%d" % number))
                self.exchange(connection, *self.fetch(b"key", b"%d" % number))

    def check_daemon(self, *options):
        server = self.make(*options, f"{self.directory}/pid")
        self.addCleanup(server.__exit__)
        self.assertEqual(server.process.wait(PATIENCE_SECONDS), 0, server.log())
        path = self.directory / "pid"
        pid = int(eventually(lambda: path.exists() and path.read_text()))
        try:
            self.converse(server.connect)
        finally:
            os.kill(pid, signal.SIGTERM)
        [stats] = eventually(lambda: [line for line in server.stats() if line["pid"] == pid])
        self.assert_batched(stats)

    def test_a_slow_reader_loses_nothing_and_holds_nobody_up(self):
        server = self.start()
        values = {b"key%d" % number: b"%4d" % number * 1000 for number in range(10)}
        with server.connect() as slow, server.connect() as quick:
            for key, value in values.items():
                self.exchange(quick, *self.store(key, value))
            replies = []
            # One at a time, so that each reply is small enough to be held until there is no room.
            for key, value in 200 * list(values.items()):
                request, reply = self.fetch(key, value)
                slow.sendall(request)
                replies.append(reply)
                self.exchange(quick, request, reply)
            owed = b"".join(replies)
            self.assertTrue(receive(slow, len(owed)) == owed)
        self.assert_ends_batched(server, len(replies))
