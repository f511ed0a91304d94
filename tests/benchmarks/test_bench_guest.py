# SPDX-License-Identifier: MIT
"""The benchmarks run and count rightly. No test depends on how fast they are."""

import json
import subprocess
import tempfile
import unittest
from pathlib import Path

from drivers.batch import HEADLINE, count_in_guest
from drivers.runs import reduce_servers, run, servers_command
from harness.common import built, environment, python_command


class BenchTest(unittest.TestCase):
    def setUp(self):
        self.output = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def test_from_measurement_to_projection(self):
        options = ["--quick", "--no-plots", f"--output={self.output}", "read_write", "sqlite"]
        subprocess.run(python_command("-m", "drivers.run", *options), check=True)
        results = json.loads((self.output / "results.json").read_text())
        emulated = results["emulated"]
        self.assertAlmostEqual(emulated["getppid"]["boxed"]["gate_calls"], 1, 2)
        self.assertAlmostEqual(emulated["filtered_getppid"]["boxed"]["gate_calls"], 1, 2)
        self.assertAlmostEqual(emulated["read_write/bytes:4"]["boxed"]["gate_calls"], 2, 2)
        self.assertLess(emulated["getppid"]["boxed"]["side_exits"], 0.01)
        self.assertIn("sqlite", results["projected"]["speedups"])

    def test_servers_answer_rightly_on_every_side(self):
        pattern = "^(memcached|redis|io_server/compute_us:1/bytes:(4|1024))/"
        report = run(servers_command("user", pattern, 2, 20), None, self.output / "raw.json")
        results = reduce_servers(report)
        self.assertEqual(len(results), 4)
        for sides in results.values():
            self.assertGreater(sides["boxed"]["cpu_ns"], 0)
            self.assertGreater(sides["stock"]["p999_us"], 0)

    def test_a_ring_and_a_box_both_save_the_crossings_that_regrouping_keeps(self):
        sides = count_in_guest(["redis"], [])["redis"][HEADLINE]
        for name in ("stock", "calls"):
            self.assertGreater(sides[name]["crossings"], 2)
        self.assertGreater(sides["ring0"]["system_calls"], 2)
        self.assertLess(sides["ring0"]["crossings"], 0.1)
        self.assertLess(sides["uring"]["crossings"], sides["stock"]["crossings"])

    def test_a_boxed_side_that_ran_natively_is_an_error(self):
        command = [built("bin/bench-calls"), "--benchmark_filter=getppid/boxed"]
        output = subprocess.check_output(command, env=environment(PRIVBOX_MODE="off"), text=True)
        self.assertIn("ran natively", output)


if __name__ == "__main__":
    unittest.main()
