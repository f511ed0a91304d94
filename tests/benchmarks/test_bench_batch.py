# SPDX-License-Identifier: MIT
"""bench-batch runs every shape and refuses what is wrong. No test depends on how fast it is."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from drivers import projection
from drivers.batch import HEADLINE, SHAPES, compare, nginx_option, project
from harness.common import built
from harness.demo.batch import verdict
from harness.uring import offers_uring

BRIEFLY = ["--starts=1", "--rounds=2", "--slice_ms=10", "--warm_ms=20"]


class RunTest(unittest.TestCase):
    def test_every_shape_is_answered_rightly(self):
        options = ["--servers=memcached,redis,nginx", "--shapes=all", "--sides=default"]
        results = compare([*BRIEFLY, nginx_option(), *options])
        self.assertEqual(list(results), ["memcached", "redis", "nginx"])
        for shapes in results.values():
            self.assertEqual(list(shapes), list(SHAPES))
            for sides in shapes.values():
                self.assertEqual(sides["stock"]["gain"], 1)
                # nginx's master does nothing, so this needs its worker's time.
                self.assertGreater(sides["default"]["cpu_ns"], 0)
                self.assertGreater(sides["default"]["p99_ratio"], 0)

    def test_each_side_runs_its_back_end_whatever_the_caller_has_set(self):
        expected = {"calls": "calls", "boxed": "calls", "off": "off"}
        expected |= {"uring": "uring"} if offers_uring() else {}
        with mock.patch.dict(os.environ, PRIVBOX_GUARDS="no such level"):
            results = compare([*BRIEFLY, "--servers=redis", f"--sides={','.join(expected)}"])
        sides = results["redis"][HEADLINE]
        self.assertEqual({name: sides[name]["batch"] for name in expected}, expected)
        self.assertGreater(sides["boxed"]["gate_calls"], 0)
        self.assertEqual(sides["off"]["batched_calls"], 0)


class RefusalTest(unittest.TestCase):
    def setUp(self):
        self.directory = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def script(self, name, body):
        path = self.directory / name
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def assert_refused(self, status, message, *options):
        command = [built("bin/bench-batch"), *BRIEFLY, "--servers=redis", "--sides=", *options]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual((result.returncode, result.stdout), (status, ""), result.stderr)
        self.assertIn(message, result.stderr)

    def test_a_side_that_is_not_what_it_claims(self):
        redis = built("bin/redis-server-privbox")
        for claim, truth, message in (
            ("PRIVBOX_BATCH=calls", "PRIVBOX_BATCH=off", "its stats say batch off"),
            ("PRIVBOX_BATCH=uring", "PRIVBOX_BATCH=calls", "its stats say batch calls"),
            ("PRIVBOX_BATCH=off", "PRIVBOX_BATCH=calls", "its stats say batch calls"),
            ("PRIVBOX_BATCH=auto", "-u PRIVBOX_STATS", "its stats say batch off"),
            ("PRIVBOX_BATCH=off,PRIVBOX_MODE=user", "PRIVBOX_MODE=off", "no call went through"),
        ):
            with self.subTest(claim=claim):
                self.script(redis.name, f'exec env {truth} "{redis}" "$@"')
                side = f"--build=liar={self.directory},{claim}"
                self.assert_refused(1, f"side liar: {message}", side)

    def test_a_wrong_reply(self):
        redis = built("bin/redis-server-stock")
        self.script("redis-server-privbox", f'exec "{redis}" "$@" --rename-command INCR other')
        self.assert_refused(1, "side odd: wrong reply: -ERR", f"--build=odd={self.directory}")

    def test_a_wrong_page_behind_a_header_that_varies(self):
        real = nginx_option().partition("=")[2]
        nginx = self.script("nginx", f'cp 0.html 1.html; exec "{real}" "$@"')
        self.assert_refused(1, "side stock: wrong reply", "--servers=nginx", f"--nginx={nginx}")

    def test_bad_options(self):
        for option, message in (
            ("--sides=fast", "no side named 'fast'"),
            ("--sides=calls,calls", "two sides are named calls"),
            ("--shapes=", "at least one"),
            ("--rounds=0", "cannot use --rounds=0"),
            ("--preload=lib.so", "is not NAME=PATH"),
            (f"--preload=a={self.directory}/lib.so", "lib.so is missing"),
            (f"--build=a={self.directory},VALUE", "is not VARIABLE=VALUE"),
            (f'--build=a"b={self.directory}', "letters, digits"),
        ):
            with self.subTest(option=option):
                self.assert_refused(2, message, option)


class FiguresTest(unittest.TestCase):
    def test_boxed_is_projected_from_mode_user_and_the_counts_of_ring_0(self):
        gains = {"stock": 1, "again": 1, "uring": 1.25, "boxed": 1}
        measured = {name: {"gain": gain, "cpu_ns": 5000} for name, gain in gains.items()}
        counts = {"stock": (2, 2), "uring": (0.1, 0.1), "ring0": (2, 0)}
        counted = {name: {"system_calls": n, "crossings": c} for name, (n, c) in counts.items()}
        speedups = project(measured, counted, projection.Machine(200, 100), 1000)
        self.assertEqual(list(speedups), ["uring", "boxed"])
        self.assertAlmostEqual(speedups["uring"], 6600 / 4080)
        self.assertAlmostEqual(speedups["boxed"], 6600 / 4800)

    def test_the_demo_calls_a_loss_a_loss_and_noise_noise(self):
        for gain, pattern in (
            (1.15, r"15.0% ± 1.0% more .*\(measured\).$"),
            (0.9, r"10.0% ± 1.0% fewer .*\(measured\).$"),
            (1.01, "within the noise"),
        ):
            self.assertRegex(verdict("redis", {"gain": gain, "gain_error": 0.01}), pattern)


if __name__ == "__main__":
    unittest.main()
