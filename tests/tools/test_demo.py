# SPDX-License-Identifier: MIT
"""The order in which tools/demo works, against stand-ins for all that it calls."""

import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness.common import ROOT

STAND_INS = """
install_packages() { echo "install $*"; }
start_kernel_build() { echo kernel; }
finish_kernel_build() { :; }
run_module() { echo "run $*"; }
"""


class DemoTest(unittest.TestCase):
    def run_demo(self, *arguments):
        tools = Path(self.enterContext(tempfile.TemporaryDirectory()), "tools")
        (tools / "lib").mkdir(parents=True)
        shutil.copy(ROOT / "tools/demo", tools)
        (tools / "lib/common.sh").write_text((ROOT / "tools/lib/common.sh").read_text() + STAND_INS)
        (tools / "build").write_text('#!/bin/sh\necho "build $*"\n')
        (tools / "build").chmod(0o755)
        command = [tools / "demo", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, result.stdout

    def test_this_kernel_comes_before_anything_for_the_guest(self):
        status, steps = self.run_demo()
        before, found, after = steps.partition("run harness.demo.batch memcached\n")
        self.assertEqual((status, bool(found)), (0, True))
        self.assertNotRegex(before, "guest|kernel")
        self.assertRegex(after, r"(?s)install .*guest.*kernel.*run harness.demo.box memcached\n$")

    def test_without_the_guest(self):
        status, steps = self.run_demo("redis", "--no-guest")
        self.assertEqual((status, steps.splitlines()[-1]), (0, "run harness.demo.batch redis"))

    def test_bad_arguments_install_nothing(self):
        for arguments in (["vault", "--no-guest"], ["nginx"], ["--fast"], ["redis", "vault"]):
            self.assertEqual(self.run_demo(*arguments), (2, ""), arguments)


if __name__ == "__main__":
    unittest.main()
