# SPDX-License-Identifier: MIT
"""memcached's features, with each back end of the batching loop."""

import re
import signal
import socket
import struct
import unittest

from batch_checks import (
    ROUNDS,
    BatchChecks,
    certificate_and_key,
    connect_locally,
    eventually,
    receive_until,
    with_tls,
)
from server_checks import MEMCACHED

from harness.servers import LOOPBACK, PATIENCE_SECONDS, SERVERS, free_port

# As root it would become nobody, who cannot reach the tests' files.
SAME_USER = ("-u", "root")
CROWD = 600


class MemcachedChecks(BatchChecks):
    name = MEMCACHED

    def store(self, key, value):
        return b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value), b"STORED\r\n"

    def fetch(self, key, value):
        return b"get %s\r\n" % key, b"VALUE %s 0 %d\r\n%s\r\nEND\r\n" % (key, len(value), value)

    def test_tls_is_passed_through_beside_a_plain_port(self):
        certificate, key = certificate_and_key()
        plain = free_port()

        class Secure(SERVERS[self.name]):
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

        class Local(SERVERS[self.name]):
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

    def test_values_come_back_from_extstore(self):
        options = f"ext_page_size=8,ext_wbuf_size=2,ext_path={self.directory}/store:64m"
        options += ",ext_item_size=512,ext_item_age=1,ext_recache_rate=0,ext_max_sleep=10000"
        server = self.start(*SAME_USER, "-o", options)
        values = {b"key%d" % number: b"%4d" % number * 250 for number in range(CROWD)}

        def stat(name):
            return int(re.search(rb"%s (\d+)" % name, server.ask(b"stats\r\n", b"END\r\n"))[1])

        # More at once than a wait returns, each with a second request behind the one that waits.
        crowd = [self.enterContext(server.connect()) for _ in values]
        for connection, item in zip(crowd, values.items(), strict=True):
            self.exchange(connection, *self.store(*item))
        eventually(lambda: stat(b"extstore_objects_written") == CROWD)
        for _ in range(2):
            for connection, item in zip(crowd, values.items(), strict=True):
                connection.sendall(self.fetch(*item)[0])
        for connection, item in zip(crowd, values.items(), strict=True):
            self.exchange(connection, b"", 2 * self.fetch(*item)[1])
        self.assertEqual(stat(b"get_extstore"), 2 * CROWD)
        self.assert_ends_batched(server)


class Calls(MemcachedChecks, unittest.TestCase):
    back_end = "calls"


class Uring(MemcachedChecks, unittest.TestCase):
    back_end = "uring"


if __name__ == "__main__":
    unittest.main()
