# SPDX-License-Identifier: MIT
"""Boxed memcached: the gate, memory, and the seccomp filters, which its own suite relaxes."""

import contextlib
import signal
import tempfile
import time
import unittest

from batch_checks import certificate_and_key, eventually, with_tls
from server_checks import MEMCACHED, MODE, HostChecks, ServerChecks

from harness.measure import footprint
from harness.servers import SERVERS

SET = b"set key 0 0 5\r\nvalue\r\n"


class MemcachedTest(HostChecks, unittest.TestCase):
    name = MEMCACHED

    def test_adds_at_most_16_mib(self):
        sides = footprint(self.name, 1)
        self.assertLess(sides["boxed"]["memory_mib"] - sides["stock"]["memory_mib"], 16)


class DropPrivilegesTest(ServerChecks, unittest.TestCase):
    name = MEMCACHED

    def start_filtered(self, *options):
        return self.start("-o", "drop_privileges", *options)

    def assert_filtered(self, server):
        for thread in server.loop_threads():
            with open(f"/proc/{server.pid}/task/{thread}/status") as status:
                self.assertIn("Seccomp:\t2\n", status.read())

    def test_serves(self):
        server = self.start_filtered()
        self.assertEqual(len(server.loop_threads()), 2)
        self.assert_filtered(server)
        requests = server.load(2000)
        for command in (b"stats", b"stats conns", b"stats settings", b"lru_crawler metadump all"):
            self.assertTrue(server.ask(command + b"\r\n", b"END\r\n").endswith(b"END\r\n"))
        self.assertGreater(self.assert_ends_boxed(server)["gate_calls"], requests)

    def test_daemon_stays_boxed(self):
        server = SERVERS[self.name](MODE, ["-d", "-A", "-o", "drop_privileges"])
        self.addCleanup(server.__exit__)
        self.assertEqual(server.process.wait(120), 0, server.log())
        for _ in range(1200):
            with contextlib.suppress(ConnectionError):
                server.ask(b"shutdown\r\n")
            if daemon := [line for line in server.stats() if line["gate_calls"] > 0]:
                return self.assertEqual(daemon[0]["mode"], MODE)
            time.sleep(0.1)
        return self.fail("the daemon reported no gate calls")

    def test_stops_gracefully(self):
        server = self.start_filtered()
        self.assertEqual(server.ask(SET), b"STORED\r\n")
        self.assert_ends_boxed(server, signal.SIGUSR1)

    def test_shutdown_command(self):
        server = self.start_filtered("-A")
        server.ask(b"shutdown\r\n")
        self.assertEqual(server.process.wait(60), 0, server.log())
        self.assertEqual(server.stats()[0]["mode"], MODE)

    def test_worker_starts_a_thread(self):
        server = self.start_filtered()
        self.assertEqual(server.ask(b"lru_crawler disable\r\n"), b"OK\r\n")
        # memcached answers before the thread has ended.
        eventually(lambda: b"STAT lru_crawler no" in server.ask(b"stats settings\r\n", b"END\r\n"))
        self.assertEqual(server.ask(b"lru_crawler enable\r\n"), b"OK\r\n", server.log())
        self.assert_ends_boxed(server)

    def test_restarts_from_a_memory_file(self):
        directory = self.enterContext(tempfile.TemporaryDirectory())
        options = ["-u", "root", "-m", "64", "-e", f"{directory}/memory"]
        server = self.start_filtered(*options)
        self.assertEqual(server.ask(SET), b"STORED\r\n")
        self.assert_ends_boxed(server, signal.SIGUSR1)
        time.sleep(1.1)  # memcached refuses a file that was saved in the same second
        self.assertIn(b"value", self.start_filtered(*options).ask(b"get key\r\n", b"END\r\n"))

    def test_tls(self):
        certificate, key = certificate_and_key()
        # As root it would become nobody, who may not be able to read the build directory.
        files = f"ssl_chain_cert={certificate},ssl_key={key}"

        class Secure(SERVERS[self.name]):
            def connect(self):
                return with_tls(super().connect())

        with Secure(MODE, ["-u", "root", "-Z", "-o", f"drop_privileges,{files}"]) as server:
            self.assert_filtered(server)
            self.assertEqual(server.ask(SET), b"STORED\r\n")
            self.assertIn(b"\r\nvalue\r\n", server.ask(b"get key\r\n", b"END\r\n"))
            self.assert_ends_boxed(server)


if __name__ == "__main__":
    unittest.main()
