# SPDX-License-Identifier: MIT
"""Boxed Redis: the gate, on the main thread and on I/O threads."""

import unittest

from server_checks import IO_THREADS, REDIS, HostChecks

from harness.demo.box import check_boxed


class RedisTest(HostChecks, unittest.TestCase):
    name = REDIS

    def test_io_threads_go_through_the_gate(self):
        counts = self.traced(*IO_THREADS)
        self.assertGreater(counts.system_calls, 2 * counts.requests)
        check_boxed(counts)

    def test_keeps_jemalloc(self):
        self.assertIn(b"mem_allocator:jemalloc", self.start().ask(b"INFO memory\r\n", b"\r\n\r\n"))


if __name__ == "__main__":
    unittest.main()
