# SPDX-License-Identifier: MIT
"""Boxed Redis in ring 0."""

import subprocess
import unittest

from harness.common import module_command
from harness.demo.box import check_boxed
from harness.measure import counts_in_guest


class RedisGuestTest(unittest.TestCase):
    def test_demo(self):
        command = module_command("demo.box", "redis", "--requests=5000")
        output = subprocess.check_output(command, text=True)
        print(output)
        self.assertRegex(output, r"through the gate +0.00% +(99|100)\.\d\d%")

    def test_io_threads_without_pti(self):
        options = ["--io-threads", "2", "--io-threads-do-reads", "yes"]
        check_boxed(counts_in_guest("redis", 2500, ["--pti", "off"], options)["boxed"])


if __name__ == "__main__":
    unittest.main()
