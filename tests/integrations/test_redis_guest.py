# SPDX-License-Identifier: MIT
"""Boxed Redis in ring 0."""

import subprocess
import unittest

from server_checks import IO_THREADS, REDIS

from harness.common import module_command
from harness.demo.box import check_boxed
from harness.measure import counts_in_guest


class RedisGuestTest(unittest.TestCase):
    def test_demo(self):
        command = module_command("demo.box", REDIS, "--requests=5000")
        output = subprocess.check_output(command, text=True)
        print(output)
        self.assertRegex(output, r"through the gate +0.00% +(99|100)\.\d\d%")

    def test_io_threads_without_pti(self):
        check_boxed(counts_in_guest(REDIS, 2500, ["--pti", "off"], IO_THREADS)["boxed"])


if __name__ == "__main__":
    unittest.main()
