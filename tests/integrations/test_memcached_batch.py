# SPDX-License-Identifier: MIT
"""memcached's features, with each back end of the batching loop."""

import signal
import socket
import struct
import unittest

from batch_checks import (
    ROUNDS,
    BatchChecks,
    certificate_and_key,
    connect_locally,
    receive_until,
    with_tls,
)

from harness.servers import LOOPBACK, PATIENCE_SECONDS, Memcached, free_port

# As root it would become nobody, who cannot reach the tests' files.
SAME_USER = ("-u", "root")


class MemcachedChecks(BatchChecks):
    name = "memcached"

    def store(self, key, value):
        return b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value), b"STORED\r\n"

    def fetch(self, key, value):
        return b"get %s\r\n" % key, b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)

    def test_tls_is_passed_through_beside_a_plain_port(self):
        certificate, key = certificate_and_key()
        plain = free_port()

        class Secure(Memcached):
            def connect(self):
                return with_tls(super().connect())

        options = ["-Z", "-o", f"ssl_chain_cert={certificate},ssl_key={key}"]
        server = self.start(*SAME_USER, *options, "-l", f"notls:{LOOPBACK}:{plain}", kind=Secure)
        self.converse(server.connect)
        self.converse(lambda: socket.create_connection((LOOPBACK, plain), PATIENCE_SECONDS))
        self.assert_ends_batched(server)

    def test_udp_is_passed_through(self):
        port = free_port()
        server = self.start("-U", str(port))
        self.converse(server.connect)
        request, reply = self.fetch(b"key", b"%d" % (ROUNDS - 1))
        with socket.socket(type=socket.SOCK_DGRAM) as client:
            client.settimeout(PATIENCE_SECONDS)
            for number in range(ROUNDS):
                header = struct.pack("!4H", number, 0, 1, 0)
                client.sendto(header + request, (LOOPBACK, port))
                self.assertEqual(client.recv(1500), header + reply)
        self.assert_ends_batched(server)

    def test_unix_socket(self):
        path = self.directory / "socket"

        class Local(Memcached):
            def arguments(self):
                return [*SAME_USER, "-s", str(path)]

            def connect(self):
                return connect_locally(path)

        server = self.start(kind=Local)
        self.converse(server.connect)
        self.assert_ends_batched(server)

    def test_daemon(self):
        self.check_daemon(*SAME_USER, "-d", "-P")

    def test_drop_privileges(self):
        # Under its filters, `auto` has to take calls.
        batch = "auto" if self.back_end == "calls" else "uring"
        for stop in (signal.SIGTERM, signal.SIGUSR1):
            server = self.start("-o", "drop_privileges", batch=batch)
            requests = server.load(2000)
            with server.connect():
                self.assert_ends_batched(server, requests, stop)

    def test_the_logger_takes_over_a_connection(self):
        server = self.start()
        with server.connect() as watcher:
            self.exchange(watcher, *self.store(b"key", b"value"))
            self.exchange(watcher, b"watch fetchers\r\n", b"OK\r\n")
            self.converse(server.connect)
            self.assertIn(b"key=key", receive_until(watcher, b"key=key"))
        self.assert_ends_batched(server)

    def test_the_crawler_borrows_a_connection(self):
        server = self.start("-o", "no_lru_maintainer")
        with server.connect() as connection:
            for number in range(ROUNDS):
                self.exchange(connection, *self.store(b"key%d" % number, b"value"))
            connection.sendall(b"lru_crawler metadump all\r\n")
            self.assertEqual(receive_until(connection, b"END\r\n").count(b"key=key"), ROUNDS)
            self.exchange(connection, *self.fetch(b"key0", b"value"))
        self.assert_ends_batched(server)


class Calls(MemcachedChecks, unittest.TestCase):
    back_end = "calls"


class Uring(MemcachedChecks, unittest.TestCase):
    back_end = "uring"


if __name__ == "__main__":
    unittest.main()
