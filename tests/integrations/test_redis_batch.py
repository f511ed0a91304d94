# SPDX-License-Identifier: MIT
"""Redis's promises and features, with each back end of the batching loop."""

import contextlib
import itertools
import os
import signal
import socket
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

from batch_checks import (
    ROUNDS,
    BatchChecks,
    certificate_and_key,
    connect_locally,
    eventually,
    receive,
    receive_until,
    with_tls,
)
from server_checks import IO_THREADS, REDIS

from harness.servers import LOOPBACK, PATIENCE_SECONDS, free_port

CLIENTS = 8
WRITES = 40


def only_for(*names):
    """Leaves the test out for the other servers, which do not have what it tests."""
    return lambda test: test if REDIS in names else None


def info(server):
    return server.ask(b"INFO\r\n", b"\r\n\r\n")


class RedisChecks(BatchChecks):
    name = REDIS

    def store(self, key, value):
        return b"SET %s %s\r\n" % (key, b'"%s"' % value), b"+OK\r\n"

    def fetch(self, key, value):
        return b"GET %s\r\n" % key, b"$%d\r\n%s\r\n" % (len(value), value)

    def kill_while_writing(self, server, after=b"", acknowledgement=b""):
        """Returns how far each client saw its counter acknowledged."""
        counts = [0] * CLIENTS

        def count(client):
            with contextlib.suppress(ConnectionError), server.connect() as connection:
                while True:
                    connection.sendall(b"INCR counter%d\r\n%s" % (client, after))
                    reply = b":%d\r\n%s" % (counts[client] + 1, acknowledgement)
                    if receive(connection, len(reply)) != reply:
                        return
                    counts[client] += 1

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = pool.map(count, range(CLIENTS))
            try:
                eventually(lambda: min(counts) >= WRITES)
                # A killed process writes no stats line, but its rings show which back end it has.
                with open(f"/proc/{server.pid}/maps") as maps:
                    self.assertEqual("io_uring" in maps.read(), self.back_end == "uring")
            finally:
                os.kill(server.pid, signal.SIGKILL)
            list(clients)
        server.process.wait()
        return counts

    def assert_has(self, server, counts):
        for client, count in enumerate(counts):
            stored = int(server.ask(b"INCRBY counter%d 0\r\n" % client)[1:])
            self.assertIn(stored, (count, count + 1))
        self.converse(server.connect)
        self.assert_ends_batched(server)

    def test_acknowledged_writes_survive_kill_with_appendfsync_always(self):
        options = ["--dir", str(self.directory), "--appendonly", "yes", "--appendfsync", "always"]
        counts = self.kill_while_writing(self.start(*options))
        self.assert_has(self.start(*options), counts)

    def test_writes_that_wait_acknowledged_are_on_the_replica(self):
        master = self.start("--repl-diskless-sync-delay", "0")
        replica = self.start("--replicaof", LOOPBACK, str(master.port))
        eventually(lambda: b"master_link_status:up" in info(replica))
        counts = self.kill_while_writing(master, b"WAIT 1 0\r\n", b":1\r\n")
        self.assertEqual(replica.ask(b"REPLICAOF NO ONE\r\n"), b"+OK\r\n")
        self.assert_has(replica, counts)

    def test_tls_is_passed_through_beside_a_plain_port(self):
        certificate, key = certificate_and_key()
        port = free_port()
        options = ["--tls-port", str(port), "--tls-auth-clients", "no"]
        server = self.start(*options, "--tls-cert-file", certificate, "--tls-key-file", key)
        self.converse(
            lambda: with_tls(socket.create_connection((LOOPBACK, port), PATIENCE_SECONDS))
        )
        self.converse(server.connect)
        self.assert_ends_batched(server)

    def test_unix_socket(self):
        path = self.directory / "socket"
        server = self.start("--unixsocket", str(path))
        self.converse(lambda: connect_locally(path))
        self.assert_ends_batched(server)

    @only_for("redis")
    def test_io_threads_leave_the_rest_batched(self):
        for reads in ("no", "yes"):
            server = self.start("--io-threads", "2", "--io-threads-do-reads", reads)
            server.load(5000)
            self.assertRegex(info(server), rb"io_threaded_writes_processed:[1-9]")
            self.assert_ends_batched(server)

    @only_for("redis-8.0", "valkey", "valkey-9.1")
    def test_io_threads_end_batching(self):
        server = self.start(*IO_THREADS)
        server.load(5000)
        self.assertRegex(info(server), rb"io_threaded_writes_processed:[1-9]")
        # Redis 8 moves a blocked client to the main thread, here with its next request on the way.
        with server.connect() as blocked:
            for _ in range(ROUNDS):
                blocked.sendall(b"BLPOP list 0\r\n")
                blocked.sendall(b"PING\r\n")
                server.ask(b"RPUSH list x\r\n")
                self.exchange(blocked, b"", b"*2\r\n$4\r\nlist\r\n$1\r\nx\r\n+PONG\r\n")
        self.assertEqual(server.stop()["batched_calls"], 0)

    @only_for("valkey-9.1")
    def test_io_threads_come_and_go_under_load(self):
        server = self.start("--io-threads-always-active", "yes")
        done = threading.Event()

        def count(client):
            with server.connect() as connection:
                for number in itertools.count(1):
                    self.exchange(connection, b"INCR counter%d\r\n" % client, b":%d\r\n" % number)
                    if done.is_set():
                        return

        def counter():
            return int(server.ask(b"INCRBY counter0 0\r\n")[1:])

        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = pool.map(count, range(CLIENTS))
            try:
                for threads in (1, 2, 1, 3, 2, 1):
                    reply = server.ask(b"CONFIG SET io-threads %d\r\n" % threads)
                    self.assertEqual(reply, b"+OK\r\n")
                    goal = counter() + WRITES
                    eventually(lambda goal=goal: counter() >= goal)
            finally:
                done.set()
            list(clients)
        self.assertRegex(info(server), rb"io_threaded_writes_processed:[1-9]")
        self.assert_ends_batched(server)

    def test_daemon(self):
        self.check_daemon("--daemonize", "yes", "--pidfile")

    def test_background_saves_under_load(self):
        server = self.start()
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(server.load, 20_000)
            while not load.done():
                self.assertIn(b"Background sav", server.ask(b"BGSAVE\r\n"))
            requests = load.result()
        eventually(lambda: "Background saving terminated with success" in server.log())
        self.assert_ends_batched(server, requests)

    def test_the_lua_debugger_takes_over_a_connection(self):
        server = self.start()
        for kind in (b"YES", b"SYNC"):
            with server.connect() as connection:
                self.exchange(connection, b"SCRIPT DEBUG %s\r\n" % kind, b"+OK\r\n")
                connection.sendall(b'EVAL "return 6*7" 0\r\n')
                self.assertIn(b"Stopped at 1", receive_until(connection, b"6*7\r\n"))
                connection.sendall(b"*1\r\n$8\r\ncontinue\r\n")
                self.assertIn(b":42\r\n", receive_until(connection, b":42\r\n"))
        self.converse(server.connect)
        self.assert_ends_batched(server)


class Calls(RedisChecks, unittest.TestCase):
    back_end = "calls"


class Uring(RedisChecks, unittest.TestCase):
    back_end = "uring"


if __name__ == "__main__":
    unittest.main()
