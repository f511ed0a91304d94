# SPDX-License-Identifier: MIT
"""Which back end a C program gets, by its settings and its seccomp filter."""

import errno
import signal
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import ROOT, built, environment, read_stats
from harness.launcher import output_of
from harness.uring import offers_uring

FILTERS = ("kill", "enosys", "eperm")


def run(*arguments, **variables):
    settings = environment(**{f"PRIVBOX_{name.upper()}": v for name, v in variables.items()})
    command = [built("bin/batch_subject"), *arguments]
    return subprocess.run(command, env=settings, capture_output=True, text=True, check=False)


class Checks(unittest.TestCase):
    def batched(self, back_end, *arguments, **variables):
        """The number of calls that the back end batched, on which the stats line agrees."""
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "stats"
        result = run(*arguments, stats=str(path), **variables)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        [stats] = read_stats(path)
        self.assertEqual(result.stdout, f"{back_end} {stats['batched_calls']}\n")
        self.assertEqual((stats["batch"], stats["mode"], stats["gate_calls"]), (back_end, "off", 0))
        return stats["batched_calls"]

    def assert_needs_two_ready_sockets(self, back_end):
        self.assertGreater(self.batched(back_end, batch=back_end), 0)
        self.assertEqual(self.batched(back_end, "one", batch=back_end), 0)
        self.assertGreater(self.batched(back_end, "one", batch=back_end, batch_least="1"), 0)


class Calls(Checks):
    def test_one_ready_socket_batches_nothing(self):
        self.assert_needs_two_ready_sockets("calls")

    def test_auto_takes_calls_under_a_filter(self):
        for kind in (*FILTERS, "harmless"):
            with self.subTest(kind):
                self.assertGreater(self.batched("calls", kind), 0)

    def test_auto_survives_a_filter_that_it_was_told_to_expect(self):
        self.assertGreater(self.batched("calls", "expect", "start", "kill"), 0)

    def test_demanded_uring_is_an_error_under_a_filter(self):
        for kind in FILTERS:
            with self.subTest(kind):
                result = run(kind, batch="uring")
                self.assertEqual((result.returncode, result.stdout), (3, f"{-errno.EPERM}\n"))
                self.assertIn("PRIVBOX_BATCH=uring: a seccomp filter forbids", result.stderr)

    def test_off(self):
        self.assertEqual(self.batched("off", batch="off"), 0)
        self.assertEqual(self.batched("off", mode="off"), 0)
        self.assertGreater(self.batched("calls", mode="off", batch="calls"), 0)

    def test_bad_settings_are_refused(self):
        for name, value in (("batch", "fast"), ("batch", "URING"), ("batch_least", "0")):
            result = run(**{name: value})
            self.assertEqual((result.returncode, result.stdout), (2, ""))
            self.assertIn(f'cannot use PRIVBOX_{name.upper()}="{value}"', result.stderr)

    def test_a_program_that_does_not_batch_needs_no_liburing(self):
        program = Path(self.enterContext(tempfile.TemporaryDirectory())) / "program"
        command = ["cc", f"-I{ROOT}/include", ROOT / "tests/library/c_program.c", "-o", program]
        libraries = ["-lZydis", "-lZycore", "-lboost_context", "-lstdc++", "-lm"]
        output_of([*command, built("lib/libprivbox_c.a"), *libraries])
        self.assertNotIn(b"liburing", output_of(["readelf", "-d", built("bin/c_program")]))
        self.assertIn(b"liburing", output_of(["readelf", "-d", built("bin/batch_subject")]))


@unittest.skipUnless(offers_uring(), "this machine has no io_uring")
class Uring(Checks):
    def test_one_ready_socket_batches_nothing(self):
        self.assert_needs_two_ready_sockets("uring")

    def test_auto_takes_it_only_with_no_filter(self):
        is_free = "Seccomp:\t0" in Path("/proc/self/status").read_text()
        self.assertGreater(self.batched("uring" if is_free else "calls"), 0)

    def test_it_can_be_demanded_under_a_filter_that_allows_it(self):
        self.assertGreater(self.batched("uring", "harmless", batch="uring"), 0)

    def test_the_ring_is_really_entered(self):
        self.assertEqual(run("start", "kill", batch="uring").returncode, -signal.SIGSYS)

    def test_calls_take_over_from_a_ring_that_is_refused_later(self):
        self.assertGreater(self.batched("calls", "start", "eperm"), 0)


if __name__ == "__main__":
    unittest.main()
