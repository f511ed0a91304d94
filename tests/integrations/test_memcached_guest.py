# SPDX-License-Identifier: MIT
"""Boxed memcached in ring 0."""

import subprocess
import sys
import unittest
from pathlib import Path

from server_checks import MEMCACHED

from harness.common import guest_command, module_command


class MemcachedGuestTest(unittest.TestCase):
    def test_demo(self):
        command = module_command("demo.box", MEMCACHED, "--requests=4000")
        output = subprocess.check_output(command, text=True)
        print(output)
        self.assertRegex(output, r"through the gate +0.00% +(99|100)\.\d\d%")
        self.assertRegex(output, r"ring crossings per request +[2-4]\.\d+ +0\.0[0-2]\d")

    def test_drop_privileges(self):
        script = Path(__file__).with_name("test_memcached.py")
        command = [
            "env",
            "TEST_MODE=kernel",
            f"TEST_SERVER={MEMCACHED}",
            sys.executable,
            "-B",
            script,
            "DropPrivilegesTest",
        ]
        subprocess.run(guest_command(command), check=True)


if __name__ == "__main__":
    unittest.main()
