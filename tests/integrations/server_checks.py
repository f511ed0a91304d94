# SPDX-License-Identifier: MIT
"""What both boxed servers must do, in mode user on this machine."""

import os
import signal

from harness.common import HarnessError, UnavailableError
from harness.demo.box import check_boxed
from harness.measure import system_calls_in_mode_user
from harness.servers import SERVERS

MODE = os.environ.get("TEST_MODE", "user")
# tools/check-release names each of the servers that are not built by default.
MEMCACHED = os.environ.get("TEST_SERVER", "memcached")
REDIS = os.environ.get("TEST_SERVER", "redis")
# What makes the threads take the sockets at once, whatever the load.
IO_THREADS = ["--io-threads", "2"] + {
    "redis": ["--io-threads-do-reads", "yes"],
    "valkey": ["--events-per-io-thread", "0"],
    "valkey-9.1": ["--io-threads-always-active", "yes"],
}.get(REDIS, [])


class ServerChecks:
    """A mixin. The guest tests run it again with TEST_MODE=kernel."""

    name = ""

    def start(self, *options, mode=MODE, **batching):
        return self.enterContext(SERVERS[self.name](mode, options, **batching))

    def assert_ends_boxed(self, server, how=signal.SIGTERM):
        stats = server.stop(how)
        self.assertEqual(stats["mode"], MODE)
        self.assertGreater(stats["gate_calls"], 0)
        return stats


class HostChecks(ServerChecks):
    def traced(self, *options, mode="user"):
        try:
            return system_calls_in_mode_user(self.name, 4000, options, mode)
        except UnavailableError as error:
            return self.skipTest(str(error))

    def test_system_calls_go_through_the_gate(self):
        counts = self.traced()
        self.assertGreater(counts.system_calls, counts.requests)
        check_boxed(counts)

    def test_no_call_goes_through_the_gate_in_mode_off(self):
        counts = self.traced(mode="off")
        self.assertGreater(counts.system_calls, counts.requests)
        self.assertEqual(counts.gate_calls, 0)

    def test_side_exits_are_rare_even_with_warm_up(self):
        server = self.start(batch="off")
        requests = server.load(200_000)
        stats = self.assert_ends_boxed(server)
        self.assertGreater(stats["gate_calls"], requests)
        self.assertLess(stats["side_exits"], requests / 100)

    def test_unknown_mode_is_an_error(self):
        with self.assertRaisesRegex(HarnessError, "PRIVBOX_MODE"):
            self.start(mode="fast")
